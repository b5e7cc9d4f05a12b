"""Safetensors files, written as a stream and checked a chunk at a time.

The safetensors library writes only whole dictionaries of tensors from memory, and cannot check a part
of one. Here the header's metadata lists, for each entry, the checksum and stored size of every chunk.
"""

import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from pretrain.checkpoint.compress import compress
from pretrain.checkpoint.damage import checksum, reading
from pretrain.sharding.boxes import Shape

CHUNK_BYTES = 2**20  # part of the format
MOST_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
WRITE_BACK_BYTES = 2**24

BFLOAT16 = np.dtype("<u2")  # numpy has none, so these are its bits: the upper half of a float32
DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": BFLOAT16,
}
UINT64 = np.dtype("<u8")
_CODES = {dtype: code for code, dtype in DTYPES.items()} | {UINT64: "U64"}

Extent = Annotated[int, Field(ge=0, lt=2**62, strict=True)]


class TensorEntry(NamedTuple):
    key: str
    shape: Shape
    dtype: np.dtype
    windows: Iterable[np.ndarray]  # flat, in row-major order; all but the last hold whole chunks


class FileRecord(BaseModel):
    name: str
    size: Extent
    checksum: str  # of a shard's header, which vouches for the rest; of all of any other file


class Stored(BaseModel):
    """An entry of a header."""

    dtype: str
    shape: tuple[Extent, ...]
    data_offsets: tuple[Extent, Extent]


class Header(NamedTuple):
    path: Path
    entries: dict[str, Any]
    metadata: dict[str, Any]
    data_start: int

    def locate(self, key: str) -> tuple[Stored, range]:
        """An entry, and its bytes in the file."""
        with reading(self.path) as size:
            if key not in self.entries:
                raise ValueError(f"it has no {key}")
            stored = Stored.model_validate(self.entries[key])
            start, stop = (self.data_start + offset for offset in stored.data_offsets)
            if stop > size:
                raise ValueError(f"it ends before {key} does")
            return stored, range(start, stop)


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype("<u4") << 16).view("<f4")


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Rounds float32 to the nearest, and ties to even."""
    bits = values.view("<u4")
    return np.where(np.isnan(values), 0x7FC0, (bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(BFLOAT16)


def write_shard(path: Path, entries: Sequence[TensorEntry], compressed: bool) -> FileRecord:
    """Write and flush a file. The header goes in last, into room left for the longest that it could be."""

    def header(chunks: list[list[tuple[str, int]]]) -> bytes:
        table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for entry, entry_chunks in zip(entries, chunks, strict=True):
            size = sum(length for _, length in entry_chunks)
            dtype, shape = ("U8", (size,)) if compressed else (_CODES[entry.dtype], entry.shape)
            table[entry.key] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, offset + size)}
            table["__metadata__"][entry.key] = " ".join(
                f"{digest}:{length}" for digest, length in entry_chunks
            )
            offset += size
        return json.dumps(table, separators=(",", ":")).encode()

    counts = [-(-math.prod(entry.shape) * entry.dtype.itemsize // CHUNK_BYTES) for entry in entries]
    room = len(header([[(checksum(b""), 2 * CHUNK_BYTES)] * count for count in counts]))
    room += -(8 + room) % 64
    written: list[list[tuple[str, int]]] = [[] for _ in entries]
    with path.open("wb") as file:
        flushed = size = file.seek(8 + room)
        for entry, record in zip(entries, written, strict=True):
            step = CHUNK_BYTES // entry.dtype.itemsize
            for window in entry.windows:
                for first in range(0, window.size, step):
                    values = window[first : first + step]
                    data = compress(values) if compressed else values.view(np.uint8).data
                    record.append((checksum(data), len(data)))
                    size += file.write(data)
                    if size - flushed >= WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
                        # On Linux this sets the disk to work now, instead of at the final flush.
                        os.posix_fadvise(file.fileno(), flushed, size - flushed, os.POSIX_FADV_DONTNEED)
                        flushed = size
        text = header(written).ljust(room)
        file.seek(0)
        file.write(room.to_bytes(8, "little") + text)
        file.flush()
        os.fsync(file.fileno())
    return FileRecord(name=path.name, size=size, checksum=checksum(text))


def read_header(path: Path, expected_checksum: str | None = None) -> Header:
    with reading(path) as size, path.open("rb", buffering=0) as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, MOST_HEADER_BYTES):
            raise ValueError("it does not start with a safetensors header")
        text = file.read(length)
        if expected_checksum not in (None, checksum(text)):
            raise ValueError("its header does not match its checksum")
        entries = json.loads(text)
        if not isinstance(entries, dict) or not isinstance(entries.get("__metadata__") or {}, dict):
            raise ValueError("its header is not a table of tensors")
        return Header(path, entries, entries.pop("__metadata__", None) or {}, 8 + length)
