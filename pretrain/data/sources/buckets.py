"""Data in an object store. It is copied into the cache, where the rules for local folders apply to it."""

import re
from pathlib import Path, PurePosixPath

from pretrain.data.cache import Cache
from pretrain.data.sources.side_arrays import TOKEN_SUFFIXES
from pretrain.data.stores import Folder, Listing
from pretrain.errors import UserError


def local_copy(url: str, cache: Cache) -> tuple[str, Path, str]:
    """A folder's URL, its local copy, and what `url` names within it: a file, a prefix, a glob, or all."""
    from fsspec.utils import glob_translate

    url = url.rstrip("/")
    if wildcard := re.search(r"[*?[]", url):
        base = url[: wildcard.start()].rpartition("/")[0]
        pattern = url[len(base) + 1 :]
        folder = Folder(base)
        objects = folder.objects()
        matcher = re.compile(glob_translate(pattern))
        named = [name for name in objects if any(map(matcher.match, _with_parents(name)))]
    elif objects := Folder(url).objects():
        return url, Folder(url).cached(objects, cache), ""
    else:
        base, _, pattern = url.rpartition("/")
        objects = Folder(base).objects(deep=False) if not base.endswith(":/") else {}
        named = [name for name in (pattern, f"{pattern}.bin") if name in objects]
    if not named:
        raise UserError(f"There is nothing at {url}.")
    return base, Folder(base).cached(_with_side_files(named, objects), cache), pattern


def _with_parents(name: str) -> list[str]:
    return [name, *map(str, PurePosixPath(name).parents[:-1])]


def _with_side_files(named: list[str], objects: Listing) -> Listing:
    """A token file may need an index, a table of documents or a loss mask that lies beside it."""
    paths = list(map(PurePosixPath, named))
    stems = {path.with_suffix("") for path in paths if path.suffix.lower() in {*TOKEN_SUFFIXES, ".idx"}}
    folders = {stem.parent for stem in stems}
    chunk_indexes = {path.with_name("index.json") for path in paths}

    def is_needed(path: PurePosixPath) -> bool:
        is_mask = path.parent in folders and bool(re.search("mask|label", path.name, re.IGNORECASE))
        is_index = path.with_suffix("") in stems or path.with_suffix("").with_suffix("") in stems
        return is_mask or is_index or path in chunk_indexes

    wanted = set(named)
    return {
        name: details for name, details in objects.items() if name in wanted or is_needed(PurePosixPath(name))
    }
