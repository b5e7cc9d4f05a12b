"""Finds files that hold the same data: compressed, in another format, or byte for byte."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pretrain.data.cache import Cache, digest, reading, stamp
from pretrain.data.readers import Documents, ReadOptions, format_of
from pretrain.data.readers.opening import COMPRESSED, TextFile
from pretrain.data.sources.selection import Selection
from pretrain.errors import UserError

_COMPARED = 2**16  # bytes
_COMPARED_TEXT = 2**12  # characters; more than the notice that many documents open with
_BLOCK = 4096  # bytes
_MANY_FILES = 256  # beyond this, a small file is a document, and repeated documents are not looked for
_OPENED_PER_FORMAT = 64


def without_copies(paths: list[Path], selection: Selection) -> list[Path]:
    paths = _without_compressed_copies(paths, selection)
    sizes = {path: stamp(path)[1] for path in paths}
    smallest = _COMPARED if len(paths) > _MANY_FILES else 1
    candidates = [path for path in paths if sizes[path] >= smallest]
    copies = {path for group in identical_files(candidates, selection.cache) for path in group[1:]}
    paths = selection.reject(paths, "a copy of a file that is read", copies.__contains__)
    if pair := same_text_in_two_formats(paths, paths, selection.options):
        selection.refuse(
            f"{pair[1]} starts with the same text as {pair[0]}, so it seems to be a copy in another format",
            f"Give a glob of one format, such as {_glob_like(pair[0], paths)}.",
        )
    if pair := start_of_another([path for path in paths if sizes[path] >= smallest]):
        selection.refuse(
            f"{pair[1]} begins with all of {pair[0]}, so it seems to join files that are read too",
            "Give either the parts or the whole, as a glob or a list.",
        )
    return paths


def _stem(path: Path) -> str:
    """a.jsonl and a.jsonl.gz in one folder are compared by more than their start."""
    return COMPRESSED.sub("", str(path))


def _suffixes(path: Path) -> str:
    """The format's, and the compression's."""
    inner = COMPRESSED.sub("", path.name)
    return Path(inner).suffix + path.name.removeprefix(inner)


def _glob_like(path: Path, paths: Sequence[Path]) -> Path:
    """It takes this format from all the folders."""
    folders = {other.parent for other in paths if _suffixes(other) == _suffixes(path)}
    base = Path(os.path.commonpath(list(folders)))
    return base / f"{'**/' if len(folders) > 1 else ''}*{_suffixes(path)}"


def start_of_another(paths: Sequence[Path]) -> tuple[Path, Path] | None:
    """A file, and a longer one that has its first and its last block in the same places, as `cat` gives."""
    by_start = defaultdict(list)
    for path in paths:
        if stamp(path)[1] >= _BLOCK and format_of(path.name):
            by_start[hash(_block(path, 0))].append(path)
    for group in by_start.values():
        *shorter, longest = sorted(group, key=lambda path: stamp(path)[1])
        for path in shorter:
            last = stamp(path)[1] - _BLOCK
            if stamp(path)[1] < stamp(longest)[1] and _block(path, last) == _block(longest, last):
                return path, longest
    return None


def _block(path: Path, position: int) -> bytes:
    with reading(path), path.open("rb", buffering=0) as file:
        file.seek(position)
        return file.read(_BLOCK)


def identical_files(paths: Sequence[Path], cache: Cache) -> list[list[Path]]:
    """Groups of two or more. A file is read whole only if another has its size, start and end."""
    groups = [list(paths)]
    for feature in (lambda path: stamp(path)[1], _start_and_end, cache.content_hash):
        by_feature = defaultdict(list)
        for index, group in enumerate(groups):
            for path in group:
                by_feature[index, feature(path)].append(path)
        groups = [group for group in by_feature.values() if len(group) > 1]
    return groups


def _start_and_end(path: Path) -> int:
    return hash((_block(path, 0), _block(path, max(0, stamp(path)[1] - _BLOCK))))


def same_text_in_two_formats(
    first: Sequence[Path], second: Sequence[Path], options: ReadOptions
) -> tuple[Path, Path] | None:
    """A file of each list. Only the first few of each format are opened."""
    firsts = _by_format(first)
    seconds = _by_format(second)
    for one, other in itertools.product(firsts, seconds):
        if one == other:
            continue
        known = {_opening_text(path, options): path for path in firsts[one]}
        for path in seconds[other]:
            if (text := _opening_text(path, options)) and text in known and _stem(known[text]) != _stem(path):
                return known[text], path
    return None


def _by_format(paths: Sequence[Path]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        suffix = _suffixes(path).lower()
        if len(groups[suffix]) < _OPENED_PER_FORMAT:
            groups[suffix].append(path)
    return {suffix: some for suffix, some in groups.items() if format_of(str(some[0]))}


def _opening_text(path: Path, options: ReadOptions) -> str:
    file_options = options.of(str(path))
    quoting = file_options.quoting is not False  # which saves a pass over a TSV file
    return _read_opening_text(stamp(path), replace(file_options, rules=(), detected={}, quoting=quoting))


@functools.lru_cache(maxsize=1024)
def _read_opening_text(stamped: tuple[str, int, int, int], options: ReadOptions) -> str:
    """Without white space, in which formats differ. What is wrong with a file is told when it is prepared."""
    text = ""
    with suppress(UserError):
        for part, _ in Documents(Path(stamped[0]), stamped[0], options):
            text += "".join(part[: 4 * _COMPARED_TEXT].split())
            if len(text) >= _COMPARED_TEXT:
                break
    return text[:_COMPARED_TEXT]


def _without_compressed_copies(paths: list[Path], selection: Selection) -> list[Path]:
    """Of a.jsonl and a.jsonl.gz that start alike, the longer once unpacked, or else the first."""

    def start(path: Path) -> bytes:
        with TextFile(path, str(path)) as file:
            return file.read_bytes(_COMPARED)

    def size(path: Path) -> int:
        if not COMPRESSED.search(path.name):
            return path.stat().st_size
        return int(
            selection.cache.remember(f"sizes/{digest(stamp(path))}.json", lambda: _unpacked_size(path))
        )

    kept: dict[str, Path] = {}
    copies: set[Path] = set()
    cut: set[Path] = set()
    for path in paths:
        if (other := kept.setdefault(name := COMPRESSED.sub("", str(path)), path)) != path:
            shorter, longer = sorted((start(other), start(path)), key=len)
            if shorter and longer.startswith(shorter):
                kept[name], copy = sorted((other, path), key=size, reverse=True)
                (copies if size(copy) == size(kept[name]) else cut).add(copy)
    paths = selection.drop(paths, "a shorter copy of a file that is read", cut.__contains__)
    return selection.drop(paths, "a compressed copy of a file that is read", copies.__contains__)


def _unpacked_size(path: Path) -> int:
    """As far as the file is whole."""
    size = 0
    with suppress(UserError), TextFile(path, str(path)) as file:
        while block := file.read_bytes(_COMPARED):
            size += len(block)
    return size
