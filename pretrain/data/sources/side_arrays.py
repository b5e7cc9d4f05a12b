"""Tells token files from the arrays that lie beside a corpus: lengths, offsets, labels, embeddings."""

import re
from pathlib import Path

from pretrain.data.cache import stamp
from pretrain.data.readers.chunks import is_litdata
from pretrain.data.sources.selection import Selection, some
from pretrain.data.tokens.formats import read_layout
from pretrain.errors import UserError

TOKEN_SUFFIXES = {".bin", ".npy", ".ds"}
_SIDE_NAME = re.compile(
    r"(^|[-_.])(idx|idxs|index|indices|offsets?|(doc|seq)?(lengths?|lens)|positions|sizes|counts|starts|ends|bound(s|aries)|masks?"
    r"|labels?|perm(utation)?|scores|weights|embeddings?|hashes|(doc|document|position|segment|type)_?ids)[-_.\d]",
    re.IGNORECASE,
)
_BYTES_PER_TOKEN = 12  # of a text file, at most; records have other fields as well
_LARGEST_ID = 2**21


def holds_tokens(path: Path) -> bool:
    return path.suffix.lower() in TOKEN_SUFFIXES and not is_litdata(str(path))


def without_side_arrays(paths: list[Path], selection: Selection) -> list[Path]:
    """Refuses an array that may or may not be the corpus."""
    if not any(map(holds_tokens, paths)):
        return paths
    paths = selection.reject(paths, "an array that is not of tokens", _is_side_array)
    arrays = list(filter(holds_tokens, paths))
    texts = [path for path in paths if not holds_tokens(path)]

    if arrays and texts and not any(map(_is_from_a_trainer, arrays)) and not _may_be_tokens_of(texts, arrays):
        selection.refuse(
            f"{some(arrays)} beside {some(texts)} does not look like the tokens of that text",
            f"Say which is the data with a glob, such as {_glob_of(texts[0])} or {_glob_of(arrays[0])}.",
        )
    binaries = [path for path in arrays if path.suffix == ".bin"]
    strays = [path for path in arrays if path.suffix == ".npy" and not _is_from_a_trainer(path)]
    if binaries and strays:
        selection.refuse(
            f"{some(strays)} beside {some(binaries)} may not hold tokens",
            f"Say which is the data with a glob, such as {_glob_of(binaries[0])}, or with a list of globs.",
        )
    return paths


def _glob_of(path: Path) -> Path:
    return path.with_name(f"*{path.suffix}")


def _is_side_array(path: Path) -> bool:
    return holds_tokens(path) and bool(_SIDE_NAME.search(path.name)) and not _is_from_a_trainer(path)


def _is_from_a_trainer(path: Path) -> bool:
    """Whether its suffix, index or header belongs to a format that holds nothing but tokens."""
    if path.suffix == ".ds" or path.with_suffix(".idx").exists() or path.with_suffix(".csv.gz").exists():
        return True
    try:
        return path.suffix == ".bin" and read_layout(path, None).tokens.offset > 0
    except UserError:
        return False


def _may_be_tokens_of(texts: list[Path], arrays: list[Path]) -> bool:
    try:
        columns = [read_layout(path, None).tokens for path in arrays]
    except UserError:
        return False
    if sum(column.size for column in columns) * _BYTES_PER_TOKEN < sum(stamp(path)[1] for path in texts):
        return False
    samples = (ids for column in columns for _, ids in column.scan(whole=False))
    return all(ids.min() >= 0 and ids.max() < _LARGEST_ID for ids in samples)
