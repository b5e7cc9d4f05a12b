"""A row for each document of a token file, kept in the cache: its start, its length and its hash."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from pretrain.data.cache import Cache, digest, read_record, stamp, write_record
from pretrain.data.provenance import document_ends
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.data.tokens.columns import WINDOW
from pretrain.data.tokens.stream import TokenFile
from pretrain.files import sync

ROW = np.dtype([("start", "<i8"), ("length", "<i8"), ("hash", "<u8")])
ROWS_AT_ONCE = 2**20
ID = np.dtype("<u4")  # so that files of different widths give the same hashes


def hash_of(ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(ids.astype(ID).data)


def identity(file: TokenFile, tokenizer: Tokenizer) -> list[object]:
    """A token file's hash leaves out the file beside it that has its documents' ends."""
    index = None if file.index is None else stamp(file.index.path)
    table = stamp(file.tokens.path.with_suffix(".csv.gz")) if file.ends_by == "table" else None
    return [file.content_hash, file.tokens.path.name, file.tokens.size, tokenizer.fingerprint, index, table]


class DocumentTable:
    def __init__(self, file: TokenFile, tokenizer: Tokenizer, cache: Cache) -> None:
        self.file = file
        self._tokenizer = tokenizer
        self._folder = cache.once(f"stats/{digest(identity(file, tokenizer))}", self._write)
        totals = read_record(self._folder / "totals.json") or {}
        self.documents: int = totals["documents"]
        self.text_bytes: float = totals["text_bytes"]

    def rows(self) -> Iterator[np.ndarray]:
        with (self._folder / "rows").open("rb") as table:
            while len(rows := np.fromfile(table, ROW, ROWS_AT_ONCE)):
                yield rows

    def _write(self, folder: Path) -> None:
        folder.mkdir()
        tokens = self.file.tokens
        token_bytes = np.append(self._tokenizer.token_bytes(), 0)  # 0 for ids beyond the tokenizer's
        text_bytes = self.file.surplus_before(tokens.size) if self.file.surplus and tokens.size else 0
        documents = 0
        start = 0
        low = 0  # `window` holds the tokens from here up to `high`
        high = 0
        window = np.empty(0, ID)
        with (folder / "rows").open("wb") as table:
            for ends in document_ends(self.file):
                rows = []
                for end in ends.tolist():
                    hasher = xxhash.xxh3_64()
                    while end > high:  # the document goes on in the next window
                        hasher.update(window[max(start - low, 0) :].data)
                        low = high
                        high = min(low + WINDOW, tokens.size)
                        window = tokens.read(low, high).astype(ID)
                        text_bytes += int(token_bytes.take(window, mode="clip").sum())
                    hasher.update(window[max(start - low, 0) : end - low].data)
                    rows.append((start, end - start, hasher.intdigest()))
                    start = end
                np.array(rows, ROW).tofile(table)
                documents += len(rows)
        sync(folder / "rows")
        write_record(folder / "totals.json", {"documents": documents, "text_bytes": text_bytes})
