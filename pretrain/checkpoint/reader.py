"""Any box of any tensor, from whichever blocks it was stored in. Every command reads through this."""

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from pretrain.arch.method import model_at_step
from pretrain.checkpoint.bitmaps import BitmapBlock, matrices_of
from pretrain.checkpoint.compress import decompress
from pretrain.checkpoint.damage import checksum, reading
from pretrain.checkpoint.manifest import REPLICA, box_key, parse_key, read_manifest, tokenizer_dir
from pretrain.checkpoint.shard import BFLOAT16, CHUNK_BYTES, Header, from_bfloat16, read_header, to_bfloat16
from pretrain.config import Config
from pretrain.sharding.boxes import Box, Shape

T = TypeVar("T")
Target = tuple[Box, np.ndarray]  # a box, and the array of its shape to read it into

WINDOW_BYTES = 16 * CHUNK_BYTES
MOST_THREADS = 4


class StoredBlock(NamedTuple):
    """A box as it lies in a file: in row-major order, cut into chunks."""

    path: Path
    box: Box
    dtype: np.dtype
    offsets: Sequence[int]  # where each chunk starts in the file, and where the last one ends
    checksums: Sequence[str] | None = None
    compressed: bool = False

    def copy_to(self, targets: Sequence[Target]) -> None:
        """Read and check each chunk that a target needs, once."""
        step = CHUNK_BYTES // self.dtype.itemsize
        size = self.box.size
        needed: set[int] = set()
        for box, _ in targets:
            if overlap := box.intersect(self.box):
                first = self._index(overlap.start)
                last = self._index([end - 1 for end in overlap.stop])
                needed.update(range(first // step, last // step + 1))
        scratch = np.empty(2 * CHUNK_BYTES, np.uint8)
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            for chunk in sorted(needed):
                first = chunk * step
                last = min(size, (chunk + 1) * step)
                copies = []
                start = 0
                for part in self.box.flat_slice(first, last):
                    for box, out in targets:
                        if overlap := part.intersect(box):
                            copies.append((start, part, overlap.within(part), out[overlap.within(box)]))
                    start += part.size
                if copies:
                    values = self._read(file.fileno(), chunk, last - first, scratch)
                    for start, part, index, out in copies:
                        out[...] = values[start : start + part.size].reshape(part.shape)[index]

    def _index(self, point: Sequence[int]) -> int:
        index = 0
        for coordinate, start, stop in zip(point, *self.box, strict=True):
            index = index * (stop - start) + coordinate - start
        return index

    def _read(self, descriptor: int, chunk: int, count: int, scratch: np.ndarray) -> np.ndarray:
        start, stop = self.offsets[chunk : chunk + 2]
        data = scratch[: stop - start]
        if os.preadv(descriptor, [data.data], start) != stop - start:
            raise ValueError(f"it ends before byte {stop:,}")
        if self.checksums and checksum(data.data) != self.checksums[chunk]:
            raise ValueError(f"bytes {start:,} to {stop:,} do not match their checksum")
        values = decompress(data.data, self.dtype, count) if self.compressed else data.view(self.dtype)
        return from_bfloat16(values) if self.dtype == BFLOAT16 else values


class Reader(ABC):
    """A stored model, with its tensors under our names."""

    path: Path
    config: Config
    tokenizer: str | None  # a folder or hub name
    inherited: dict[str, Any]
    shapes: dict[str, Shape]
    step: int = 0

    @property
    def trained_config(self) -> Config:
        """With the model as it was at this step, with no schedule."""
        return self.config.model_copy(update={"model": model_at_step(self.config.model, self.step)})

    @abstractmethod
    def blocks(self, name: str, box: Box) -> Sequence[StoredBlock]:
        """Blocks that together cover the box."""

    def fill(self, name: str, targets: Sequence[Target]) -> None:
        blocks = {(block.path, block.box): block for box, _ in targets for block in self.blocks(name, box)}
        for block in blocks.values():
            block.copy_to(targets)

    def read_flat(self, name: str, box: Box, first: int, out: np.ndarray) -> np.ndarray:
        """Fill `out` with a box's elements in row-major order, from the `first` on."""
        targets = []
        used = 0
        for part in box.flat_slice(first, first + out.size):
            targets.append((part, out[used : used + part.size].reshape(part.shape)))
            used += part.size
        self.fill(name, targets)
        return out

    def stream(self, name: str, box: Box, dtype: np.dtype) -> Iterator[np.ndarray]:
        """A box's elements, a window at a time. Each window overwrites the one before."""
        if dtype == BFLOAT16:
            yield from map(to_bfloat16, self.stream(name, box, np.dtype("<f4")))
            return
        window = np.empty(min(WINDOW_BYTES // dtype.itemsize, box.size), dtype)
        for first in range(0, box.size, window.size):
            yield self.read_flat(name, box, first, window[: box.size - first])


class CheckpointReader(Reader):
    """With `rank`, boxes come from that rank's own file where `reshard` put replicas there."""

    def __init__(self, path: Path, rank: int | None = None) -> None:
        self.path = path
        self.rank = rank
        self.manifest = manifest = read_manifest(path)
        self.config = manifest.config
        self.inherited = manifest.inherited
        self.step = manifest.step
        self.tokenizer = str(tokenizer_dir(path).absolute())
        self.dtype = np.dtype(manifest.dtype)
        self.shapes = {name: tensor.shape for name, tensor in manifest.tensors.items()}
        self._headers: dict[int, Header] = {}

    def whole(self) -> Self:
        """This reader, once no file is found missing or cut short."""
        self.manifest.check_files(self.path)
        return self

    def blocks(self, name: str, box: Box) -> list[StoredBlock]:
        if (bitmaps := self.manifest.bitmaps) and name in bitmaps.tensors:
            path = self.path / bitmaps.file.name
            matrices = matrices_of(self.shapes[name])
            return [
                cast(StoredBlock, BitmapBlock(path, matrix, box_key(name, matrix), self._read_bitmaps))
                for matrix in matrices
                if matrix.intersect(box)
            ]
        if self.rank is not None and self.rank < len(self.manifest.reads_from):
            folder = self.manifest.reads_from[self.rank]
            key = REPLICA + box_key(name, box)
            if key in self._header(folder).entries:
                return [self._block(folder, key)]
        saved = self.manifest.tensors[name].overlapping(box)
        return [self._block(rank, box_key(name, stored)) for rank, stored in saved]

    def check_replicas(self) -> None:
        """Check the headers and entries that reading every tensor does not reach."""
        for rank in range(self.manifest.world_size):
            for key in self._header(rank).entries:
                if key.startswith(REPLICA):
                    block = self._block(rank, key)
                    block.copy_to([(block.box, np.empty(block.box.shape, block.dtype))])

    def _header(self, rank: int) -> Header:
        if rank not in self._headers:
            shard = self.manifest.shards[rank]
            self._headers[rank] = read_header(self.path / shard.name, shard.checksum)
        return self._headers[rank]

    def _block(self, rank: int, key: str) -> StoredBlock:
        header = self._header(rank)
        with reading(header.path):
            _, box = parse_key(key)
        return _checked_block(header, key, box, self.dtype, self.manifest.compressed)

    @cached_property
    def _bitmaps_header(self) -> Header:
        assert self.manifest.bitmaps
        return read_header(self.path / self.manifest.bitmaps.file.name, self.manifest.bitmaps.file.checksum)

    def _read_bitmaps(self, key: str, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
        header = self._bitmaps_header
        size = len(header.locate(key)[1]) // dtype.itemsize
        with reading(header.path):
            if not start <= stop <= size:
                raise ValueError(f"{key} is too short")
        out = np.empty(stop - start, np.float32 if dtype == BFLOAT16 else dtype)
        _checked_block(header, key, Box.whole((size,)), dtype, False).copy_to([(Box((start,), (stop,)), out)])
        return out


def _checked_block(header: Header, key: str, box: Box, dtype: np.dtype, compressed: bool) -> StoredBlock:
    _, span = header.locate(key)
    with reading(header.path):
        chunks = [chunk.split(":") for chunk in str(header.metadata.get(key, "")).split()]
        sizes = [int(size) for _, size in chunks]
        nbytes = box.size * dtype.itemsize
        stored = len(span) if compressed else nbytes
        if (len(sizes), sum(sizes), len(span)) != (math.ceil(nbytes / CHUNK_BYTES), stored, stored):
            raise ValueError(f"the chunks of {key} do not add up")
    offsets = list(itertools.accumulate(sizes, initial=span.start))
    return StoredBlock(header.path, box, dtype, offsets, [digest for digest, _ in chunks], compressed)


def counted(windows: Iterable[np.ndarray], advance: Callable[[float], None]) -> Iterator[np.ndarray]:
    for window in windows:
        yield window
        advance(window.size)


def in_threads(work: Callable[[Any], T], jobs: Iterable[Any], threads: int | None = None) -> list[T]:
    """Reading, hashing, copying and zstd all release the GIL."""
    pool = ThreadPoolExecutor(min(threads or os.cpu_count() or 1, MOST_THREADS))
    try:
        return list(pool.map(work, jobs))
    finally:
        pool.shutdown(cancel_futures=True)
