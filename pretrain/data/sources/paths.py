"""From what the user wrote (files, folders, globs, lists, prefixes, hub names, URLs) to a list of files."""

import difflib
import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pretrain.config.data import Paths
from pretrain.config.section import as_list
from pretrain.config.urls import check_url
from pretrain.data.cache import Cache, digest, reading
from pretrain.data.readers import PLAIN, format_of, suffix_of
from pretrain.data.readers.opening import TextFile
from pretrain.data.sources import hub
from pretrain.data.sources.buckets import local_copy
from pretrain.data.sources.builtin import builtin_file
from pretrain.data.sources.folders import choose, is_index, walk
from pretrain.data.sources.selection import Selection
from pretrain.data.sources.side_arrays import TOKEN_SUFFIXES, holds_tokens
from pretrain.data.sources.splits import keep_own_split
from pretrain.errors import UserError


@dataclass(frozen=True)
class DataFile:
    name: str  # a path, a hub URL or a built-in name
    path: Path | None  # None on the hub
    card_keys: Mapping[str, Any] = field(default_factory=dict, compare=False)  # how its data set reads it

    @property
    def holds_tokens(self) -> bool:
        return self.path is not None and holds_tokens(self.path)

    def local(self) -> Path:
        return self.path or hub.download(self.name)

    def content_hash(self, cache: Cache) -> str:
        return cache.content_hash(self.path) if self.path else digest(self.name)  # the URL names a commit


def absolute(entry: str, folder: Path | None = None) -> str:
    """The same entry, written so that it means the same from any working folder."""
    if entry.startswith(("hf:", "builtin:")) or "://" in entry:
        return entry
    if entry.startswith("@"):
        return f"@{Path(os.path.expanduser(entry[1:])).absolute()}"  # noqa: PTH111
    given = Path(os.path.expanduser(entry))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    return f"hf:{entry}" if folder is None and _is_hub_name(entry) else str((folder or Path.cwd()) / given)


def _is_hub_name(entry: str) -> bool:
    """OWNER/NAME, where no folder here is called OWNER and NAME is not a file's."""
    address = hub.ADDRESS.fullmatch(f"hf:{entry}")
    if not address or "/" not in address["repository"] or entry.startswith("."):
        return False
    return not (
        os.path.lexists(entry.split("/")[0]) or format_of(entry) or suffix_of(entry) in TOKEN_SUFFIXES
    )


def find_files(paths: Paths, selection: Selection) -> list[DataFile]:
    """`selection` learns what folders, globs and lists leave out."""
    key = selection.key
    if not paths:
        raise UserError(f"{key} is not set. Give a file, a folder or a glob, such as {key}=corpus/.")
    return [file for entry in as_list(paths) for file in _expand(absolute(entry), key, selection)]


def _expand(entry: str, place: str, selection: Selection) -> list[DataFile]:
    """`place` is for messages."""
    if entry.startswith("builtin:"):
        return [DataFile(entry, builtin_file(entry, selection.cache))]
    if entry.startswith("hf:"):
        return _on_the_hub(entry, selection)
    if "://" in entry:
        return _in_a_bucket(entry, place, selection)
    if entry.startswith("@"):
        return _in_a_list(Path(entry[1:]), selection)
    with reading(entry):
        return [DataFile(str(path), path) for path in _local(Path(entry), place, selection)]


def _in_a_bucket(url: str, place: str, selection: Selection) -> list[DataFile]:
    check_url(place, url)
    try:
        base, folder, pattern = local_copy(url, selection.cache)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    paths = _local(folder / pattern, place, selection)
    return [DataFile(f"{base}/{path.relative_to(folder).as_posix()}", path) for path in paths]


def _on_the_hub(address: str, selection: Selection) -> list[DataFile]:
    split = selection.options.split
    cache = selection.cache
    if selection.options.has_old_rules:
        urls = hub.list_files(address, split, cache)
        if any(format_of(url) is PLAIN for url in urls) and not selection.options.split_on:
            selection.refuse(f"each text file of {address} is one document, where the hub has one a line", "")
        return [DataFile(url, None) for url in urls]
    listing = hub.describe(address, split, cache)
    if listing.other_options:
        path = hub.converted(address, split, listing, cache)
        return [DataFile(str(path), path)]
    return [DataFile(url, None, listing.reading_keys) for url in listing.urls]


def _in_a_list(listing: Path, selection: Selection) -> list[DataFile]:
    """`ls` and `find` write such lists, with a folder's indexes and held-out files."""
    files = [file for entry, place in _listed(listing) for file in _expand(entry, place, selection)]
    paths = [file.path for file in files if file.path]
    if paths:
        base = Path(os.path.commonpath([path.parent for path in paths]))
        paths = selection.reject(paths, "an index", is_index)
        paths = keep_own_split(paths, base, selection)
    kept = {None, *paths}
    return [file for file in files if file.path in kept]


def _listed(listing: Path) -> list[tuple[str, str]]:
    """Entries, each with its place. A relative one starts at the list's folder, or else the working one."""
    entries = []
    with reading(listing), TextFile(listing, str(listing)) as file:
        for line in file.lines():
            entry = line.strip().strip('"')
            place = f"{listing}, line {file.line}"
            if entry.startswith("@"):
                raise UserError(f"{place}: a list cannot name another list. Give both: [@a.txt,@b.txt].")
            if entry and not entry.startswith("#"):
                first = entry.removeprefix("./").split("/")[0]
                from_here = os.path.lexists(first) and not os.path.lexists(listing.parent / first)
                entries.append((absolute(entry, Path.cwd() if from_here else listing.parent), place))
    if not entries:
        raise UserError(f"{listing} lists no files. Write one path on each line.")
    return entries


def _local(path: Path, key: str, selection: Selection) -> list[Path]:
    if path.suffix == ".idx" and path.exists():
        path = path.with_suffix(".bin")
    if path.is_file():
        return [path]
    if path.is_dir():
        return choose(walk(path, selection), path, path, selection)
    if Path(f"{path}.bin").is_file():
        return [Path(f"{path}.bin")]
    if path.exists():
        raise UserError(f"{key}: {path} is a pipe or a device. Save the data to a file, and give that.")
    base = next(parent for parent in path.parents if parent.is_dir())  # its name is never a pattern
    pattern = str(path.relative_to(base))
    if any(character in pattern for character in "*?["):
        # Twice, since glob passes over a folder that fails to answer.
        names = {name for _ in range(2) for name in glob.glob(pattern, root_dir=base, recursive=True)}  # noqa: PTH207
        matches = sorted(base / name for name in names)
        files = [
            file for match in matches for file in (walk(match, selection) if match.is_dir() else [match])
        ]
        return choose(list(dict.fromkeys(files)), path, base, selection)
    near = difflib.get_close_matches(path.name, [other.name for other in path.parent.glob("*")], n=1)
    raise UserError(
        f"{key}: {path} does not exist." + (f" Did you mean {path.parent / near[0]}?" if near else "")
    )
