"""Opens token files in place: checks their ids, hashes them, and finds where their documents end."""

import array
import functools
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pretrain.config.data import HOW_TO_BRANCH
from pretrain.console import log
from pretrain.data.cache import VERSION, Cache, digest, reading
from pretrain.data.readers.opening import BadRecord, TextFile
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.data.tokens.columns import WINDOW, Column, ColumnWriter, checksums_of
from pretrain.data.tokens.formats import GPT2_SEPARATOR, read_layout
from pretrain.data.tokens.stream import Bounds, TokenFile, bounds_at
from pretrain.errors import UserError
from pretrain.files import sync

READ_WHOLE = 2**28  # a source of up to this many bytes is checked and hashed whole; a larger one, by samples
_SEARCHED_FILES = 16
_SEARCHED_WINDOWS = 8  # in each
LARGEST_GUESSED_VOCABULARY = 2**20


def open_token_file(
    path: Path, dtype: str | None, tokenizer: Tokenizer, vocab_size: int, cache: Cache, whole: bool
) -> TokenFile:
    file = unwatched_token_file(path, dtype, tokenizer, vocab_size, cache, whole)
    file.tokens.watch(whole, functools.partial(file.check, vocab_size=vocab_size))
    if file.index is not None:
        file.index.watch(whole)
    return replace(file, content_hash=file.tokens.content_hash)


def unwatched_token_file(
    path: Path, dtype: str | None, tokenizer: Tokenizer, vocab_size: int, cache: Cache, whole: bool
) -> TokenFile:
    layout = read_layout(path, dtype)
    tokens = layout.tokens
    table = path.with_suffix(".csv.gz")
    file = TokenFile(str(path), tokens, None, lambda: layout.documents, "", index=layout.index)
    if path.suffix == ".npy" and table.exists():
        ends = functools.cache(lambda: _olmo_ends(table, tokens, cache))
        if whole:
            ends()  # which checks the file's length
        return replace(
            file,
            bounds=lambda low, high: bounds_at(ends())(low, high),
            count_documents=lambda: ends().size,
            ends_by="table",
        )
    if layout.bounds is not None:
        return replace(file, bounds=layout.bounds, ends_by="index")
    marks = {tokenizer.eos_id, None if layout.opener is None else tokenizer.bos_id} - {None}
    if layout.opener is not None and not marks:
        marks = {next((mark for mark in (layout.opener, GPT2_SEPARATOR) if mark < vocab_size), None)}
        marks -= {None}  # a smaller vocabulary has a separator of its own
    if not marks:
        return file
    bounds = functools.partial(_separators, tokens, marks, layout.opener is None)
    count = functools.partial(_count_documents, tokens, bounds) if whole else file.count_documents
    return replace(file, bounds=bounds, count_documents=count, ends_by="separator")


def check_document_ends(files: list[TokenFile], key: str, has_old_rules: bool) -> None:
    """A separator that was assumed, or mistyped, would leave document masks with nothing to do."""
    if not files or any(file.ends_by != "separator" for file in files):
        return
    for file in files[:_SEARCHED_FILES]:
        size = file.tokens.size
        for low in range(1, size, max(WINDOW, size // _SEARCHED_WINDOWS)):
            assert file.bounds
            if any(at < size for at in file.bounds(low, min(low + WINDOW, size))):
                return
    problem = f"data.mask_documents finds no end of a document within {files[0].name} of {key}"
    if not has_old_rules:
        raise UserError(
            f"{problem}. Set data.separator to the id that parts them, or data.mask_documents=false."
        )
    log.warning("%s, so it masks nothing there. %s", problem, HOW_TO_BRANCH)


def largest_id(paths: Sequence[Path], dtype: str | None) -> int:
    columns = [read_layout(path, dtype).tokens for path in paths]
    advice = "Set data.tokenizer to the one that wrote them, or model.vocab_size to its number of ids."
    if sum(column.size * column.dtype.itemsize for column in columns) > READ_WHOLE:
        raise UserError(
            f"{paths[0]}: these token files are too large to search for their largest id. {advice}"
        )
    largest = max((int(ids.max()) for column in columns for _, ids in column.scan(True)), default=0)
    if largest >= LARGEST_GUESSED_VOCABULARY:
        raise UserError(
            f"{paths[0]}: these files hold id {largest:,}; data.token_dtype may be wrong. {advice}"
        )
    return largest


def _separators(tokens: Column, marks: set[int | None], closing: bool, low: int, high: int) -> list[int]:
    ids = tokens.read(low, high)
    is_mark = functools.reduce(np.logical_or, (ids == mark for mark in marks))
    return (np.flatnonzero(is_mark) + low + closing).tolist()


def _count_documents(tokens: Column, bounds: Bounds) -> int:
    windows = (bounds(low, min(low + WINDOW, tokens.size)) for low in range(0, tokens.size, WINDOW))
    return sum(map(len, windows)) or min(1, tokens.size)


def _olmo_ends(table: Path, tokens: Column, cache: Cache) -> Column:
    """Dolma's table of documents cannot be searched in place, so its ends are copied to the cache."""

    def convert(entry: Path) -> None:
        ends = array.array("Q")
        with reading(table), TextFile(table, str(table)) as file:
            for line in filter(str.strip, file.lines()):
                if not (span := re.match(r"\d+,(\d{1,18}),", line)) or (ends and int(span[1]) < ends[-1]):
                    raise BadRecord("this is not a row of Dolma's index: start,end,id,file,position")
                ends.append(int(span[1]))
        entry.mkdir()
        with ColumnWriter(entry / "ends") as writer:
            writer.write(np.asarray(ends, "<u8"))
            writer.finish()
        for path in entry.iterdir():
            sync(path)

    path = cache.once(f"bounds/{digest(VERSION, cache.content_hash(table))}", convert) / "ends"
    discard = functools.partial(shutil.rmtree, path.parent, ignore_errors=True)
    with reading(path):
        ends = Column(path, np.dtype("<u8"), path.stat().st_size // 8, 0, checksums_of(path), discard)
    if (last := ends[ends.size - 1] if ends.size else 0) != tokens.size:
        discard()  # in case it is the copy that is cut
        raise UserError(
            f"{table} lists {last:,} tokens, but {tokens.path} has {tokens.size:,} of type "
            f"{tokens.dtype.name}. One of them is cut short, or data.token_dtype must name another width."
        )
    return ends
