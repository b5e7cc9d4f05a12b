"""One file's tokens in the cache: KEY.tokens, KEY.ends (of documents), their checksums, and KEY.json.

The record in KEY.json is replaced atomically, and counts only what has reached the disk. A killed
preparation therefore leaves a shorter shard, marked incomplete, from which the next one resumes.

The key fixes every byte and its place, so processes that a lock fails to keep apart only repeat each other.
"""

import contextlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.data.cache import VERSION, write_record
from pretrain.data.prepare.pieces import IdPiece, TextPiece
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.data.tokens.columns import BLOCK, CHECKSUM, Column, ColumnWriter, DamagedCache, checksums_of
from pretrain.data.tokens.stream import TokenFile, bounds_at
from pretrain.errors import UserError
from pretrain.files import DamagedFile, read_versioned

COMMIT_SECONDS = 2.0
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_BATCH = 2**18 * _CORES  # characters
_BATCHES_AT_ONCE = 2  # one is tokenized while the other is converted and written, and the next is read
_COUNT = np.dtype("<i8")
_RUN = 512  # tokens
# Suffixes of a loss mask, a byte for each token. Under `data.version` 1, samples cut its documents.
MASK = ".mask"
MASK_V1 = ".scored"

Arrays = dict[str, np.ndarray]  # by suffix


@dataclass
class Record:
    dtype: str
    complete: bool = False
    pieces: int = 0
    tokens: int = 0
    documents: int = 0
    skipped: int = 0
    first_skipped: str | None = None
    notes: list[list[Any]] = field(default_factory=list)  # a file's place in the shard, and its Note
    unscored: int = 0  # tokens that KEY.mask keeps out of the loss
    tails: dict[str, int] | None = None  # while it is incomplete: each array's checksum of its open block
    surplus: int = 0


class CorpusShard:
    """Tokens of text, with KEY.surplus: for each piece, its end and `TokenFile.surplus` up to there."""

    def __init__(self, stem: Path, tokenizer: Tokenizer) -> None:
        self.path = stem.with_suffix(".json")
        self.tokenizer = tokenizer
        self.reload()

    def _largest_id(self) -> int:
        return max(self.tokenizer.vocab_size - 1, self.tokenizer.eos_id or 0)

    def _arrays(self) -> dict[str, tuple[np.dtype, int]]:
        """Suffix -> type and length, by the record."""
        record = self.record
        return {
            ".tokens": (np.dtype(record.dtype), record.tokens),
            ".ends": (_COUNT, record.documents),
            ".surplus": (_COUNT, 2 * record.pieces),
        }

    def reload(self) -> None:
        """Starts from nothing where the record is damaged, or the files' sizes contradict it."""
        with contextlib.suppress(FileNotFoundError, DamagedFile, TypeError):
            self.record = record = Record(**read_versioned(self.path, VERSION) or {})
            if (record.complete or record.tails) and all(map(self._fits, self._columns().values())):
                return
        self.restart()

    def restart(self) -> None:
        self.record = Record("<u2" if self._largest_id() < 2**16 else "<u4")

    def _fits(self, column: Column) -> bool:
        size = column.size * column.dtype.itemsize
        blocks = -(-size // BLOCK) if self.record.complete else size // BLOCK
        wanted = {column.path: size} | (
            {column.checksums: blocks * CHECKSUM.itemsize} if column.checksums else {}
        )
        extra = [path.stat().st_size - size for path, size in wanted.items()]
        return not any(extra) if self.record.complete else min(extra) >= 0

    def _columns(self, discard: Callable[[], None] = lambda: None) -> dict[str, Column]:
        """The first release wrote neither checksums nor KEY.surplus."""
        checked = not self.record.complete or checksums_of(self.path.with_suffix(".tokens")).exists()
        return {
            suffix: Column(path, dtype, size, 0, checksums_of(path) if checked else None, discard)
            for suffix, (dtype, size) in self._arrays().items()
            for path in [self.path.with_suffix(suffix)]
            if checked or suffix != ".surplus"
        }

    def damage(self, whole: bool) -> Path | None:
        """The file of a complete shard that is damaged, by all of its blocks or by a few."""
        columns = self._columns()
        tokens = columns[".tokens"]
        for column in columns.values() if whole else [tokens]:
            try:
                deque(column.scan(whole), maxlen=0)
            except DamagedCache:
                return column.path
        return None if tokens.checksums else self._implausible(tokens, columns[".ends"], whole)

    def _implausible(self, tokens: Column, ends: Column, whole: bool) -> Path | None:
        """With no checksums: a separator ends each document, and text makes no long runs of zeros."""
        for _, some in ends.scan(whole):
            if some[0] < 1 or some[-1] > tokens.size or (np.diff(some) < 1).any():
                return ends.path
            sample = some[:: -(-len(some) // (4096 if whole else 2))].tolist()
            if any(tokens[end - 1] != self.tokenizer.eos_id for end in [*sample, int(some[-1])]):
                return tokens.path
        runs = (ids[: len(ids) // _RUN * _RUN].reshape(-1, _RUN) for _, ids in tokens.scan(whole))
        return None if all(run.any(axis=1).all() for run in runs) else tokens.path

    def discard(self) -> None:
        discarding(self.path)()

    def open(self, name: str, content_hash: str) -> TokenFile:
        columns = self._columns(self.discard)
        for column in columns.values():
            if column.checksums is None:
                column.watch(whole=False)
        return token_file(name, content_hash, columns)

    def write(self, pieces: Iterable[Any], on_batch: Callable[[], None]) -> None:
        """Writes the pieces that are not there yet. The caller then completes the record, and commits."""
        record = self.record
        committed = time.monotonic()
        self.commit()
        with contextlib.ExitStack() as stack:
            writers = {
                suffix: stack.enter_context(
                    ColumnWriter(
                        self.path.with_suffix(suffix),
                        size * dtype.itemsize,
                        (record.tails or {}).get(suffix, 0),
                    )
                )
                for suffix, (dtype, size) in self._arrays().items()
            }
            files = [file for writer in writers.values() for file in writer.files]
            for count, arrays in self._encoded(itertools.islice(pieces, record.pieces, None)):
                arrays[".ends"] += record.tokens
                if ".surplus" in arrays:
                    arrays[".surplus"] += record.tokens, record.surplus
                    record.surplus = int(arrays[".surplus"][-1, 1])
                for suffix, writer in writers.items():
                    writer.write(arrays[suffix])
                record.pieces += count
                record.tokens += len(arrays[".tokens"])
                record.documents += len(arrays[".ends"])
                if MASK in arrays:
                    record.unscored += len(arrays[MASK]) - int(np.count_nonzero(arrays[MASK]))
                if time.monotonic() - committed >= COMMIT_SECONDS:
                    _flush(*files)
                    record.tails = {suffix: writer.tail for suffix, writer in writers.items()}
                    self.commit()
                    committed = time.monotonic()
                on_batch()
            for writer in writers.values():
                writer.finish()
            _flush(*files)

    def commit(self) -> None:
        if self.record.complete:
            self.record.tails = None
        write_record(self.path, asdict(self.record))

    def _encoded(self, pieces: Iterator[Any]) -> Iterator[tuple[int, Arrays]]:
        with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
            running: deque[Future] = deque()
            for batch in _batches(pieces):
                running.append(pool.submit(lambda some: (len(some), self._encode(some)), batch))
                if len(running) > _BATCHES_AT_ONCE:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _encode(self, batch: list[Any]) -> Arrays:
        """The ids, with each document's start and end tokens. Positions count from the batch's start."""
        bos_id = self.tokenizer.bos_id
        eos_id = self.tokenizer.eos_id
        encoded = self.tokenizer.encode_batch([piece.text for piece in batch])
        tokens = np.empty(sum(map(len, encoded)) + 2 * len(batch), self.record.dtype)
        size = 0
        ends = []
        edges = []
        for piece, ids in zip(batch, encoded, strict=True):
            if piece.opens and bos_id is not None:
                tokens[size] = bos_id
                size += 1
            ids = ids[piece.context :]
            tokens[size : size + len(ids)] = ids
            size += len(ids)
            if piece.closes:
                tokens[size] = eos_id
                size += 1
                ends.append(size)
            edges.append(size)
        rendered = np.append(0, _token_bytes(self.tokenizer).take(tokens[:size], mode="clip").cumsum())[edges]
        real = np.cumsum([len(piece.text[piece.repeated :].encode()) for piece in batch])
        surplus = np.stack([edges, real - rendered], axis=1).astype(_COUNT)
        return {".tokens": tokens[:size], ".ends": np.array(ends, _COUNT), ".surplus": surplus}


class IdShard(CorpusShard):
    """Documents that come as ids. The file with the suffix `mask` flags the tokens that count in the loss."""

    def __init__(self, stem: Path, tokenizer: Tokenizer, vocab_size: int, mask: str | None) -> None:
        self.vocab_size = vocab_size
        self.mask = mask
        super().__init__(stem, tokenizer)

    def _largest_id(self) -> int:
        return self.vocab_size - 1

    def _arrays(self) -> dict[str, tuple[np.dtype, int]]:
        arrays = super()._arrays()
        del arrays[".surplus"]
        if self.mask and not self._masks_nothing:
            arrays[self.mask] = np.dtype(bool), self.record.tokens
        return arrays

    @property
    def _masks_nothing(self) -> bool:
        """Any record may bring a mask, so this is known only at the end."""
        return self.mask == MASK and self.record.complete and not self.record.unscored

    def commit(self) -> None:
        super().commit()
        if self._masks_nothing:
            path = self.path.with_suffix(MASK)
            path.unlink(missing_ok=True)
            checksums_of(path).unlink(missing_ok=True)

    def _encode(self, batch: list[IdPiece]) -> Arrays:
        if (largest := max(int(piece.ids.max()) for piece in batch)) > np.iinfo(self.record.dtype).max:
            raise UserError(
                f"The data has id {largest}, but the vocabulary has {self.vocab_size} ids. Raise "
                "model.vocab_size, or, where imported weights fix it, leave out the documents with this id."
            )
        arrays = {
            ".tokens": np.concatenate([piece.ids.astype(self.record.dtype) for piece in batch]),
            ".ends": np.cumsum([len(piece.ids) for piece in batch]).astype(_COUNT),
        }
        if self.mask:
            masks = [np.ones(len(ids), bool) if scored is None else scored for ids, scored in batch]
            arrays[self.mask] = np.concatenate(masks)
        return arrays


def discarding(record: Path) -> Callable[[], None]:
    def discard() -> None:
        with contextlib.suppress(OSError):
            record.unlink()

    return discard


def token_file(name: str, content_hash: str, columns: dict[str, Column]) -> TokenFile:
    ends = columns[".ends"]
    return TokenFile(
        name,
        columns[".tokens"],
        bounds_at(ends),
        lambda: ends.size,
        content_hash,
        columns.get(MASK, columns.get(MASK_V1)),
        columns.get(".surplus"),
        columns=columns,
        keeps_documents_whole=MASK in columns,
    )


_SIZES: dict[str, np.ndarray] = {}


def _token_bytes(tokenizer: Tokenizer) -> np.ndarray:
    """With a last entry of 0, for ids beyond the tokenizer's. It is slow to make, so it is kept."""
    if tokenizer.fingerprint not in _SIZES:
        _SIZES[tokenizer.fingerprint] = np.append(tokenizer.token_bytes(), 0)
    return _SIZES[tokenizer.fingerprint]


def _flush(*files: Any) -> None:
    for file in files:
        file.flush()
        os.fsync(file.fileno())


def _batches(pieces: Iterator[TextPiece | IdPiece]) -> Iterator[list[Any]]:
    batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 64  # a short text costs more than its length
        if size >= _BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
