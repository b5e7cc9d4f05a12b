"""Arrays in files, read in place. A file that is damaged, cut or overwritten is noticed as it is read.

They are not mapped: a map shows an overwritten file as if nothing had happened, and a cut one ends in SIGBUS.
"""

import functools
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from pretrain.console import log
from pretrain.data.cache import reading
from pretrain.errors import Failure, UserError, retried

OPEN_FILES = 128
WINDOW = 2**22  # values, in a scan
BLOCK = 2**13  # bytes under one checksum
CHECKSUM = np.dtype("<u4")
_SAMPLE = 4096  # bytes


class DamagedCache(Failure):
    """A file of the cache does not hold what was written to it."""


class _OpenFile:
    """Closes once it has left the cache of open files, and no thread reads it."""

    descriptor = -1

    def __init__(self, column: "Column") -> None:
        self.descriptor = os.open(column.path, os.O_RDONLY)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)

    def stamp(self) -> tuple[int, int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns


_opened = functools.lru_cache(maxsize=OPEN_FILES)(_OpenFile)


@dataclass(eq=False)
class Column:
    """The file is opened on use, so that any number of them can exist."""

    path: Path
    dtype: np.dtype
    size: int
    offset: int = 0
    checksums: Path | None = None  # a CRC-32 for each BLOCK
    discard: Callable[[], None] | None = None  # in the cache: sees that the next start makes the file again

    def __post_init__(self) -> None:
        self._watched: tuple[bool, str] | None = None
        self._stamp = (0, 0, 0)
        blocks = -(-self.size * self.dtype.itemsize // BLOCK)
        self._sums = (
            Column(self.checksums, CHECKSUM, blocks, discard=self.discard) if self.checksums else None
        )

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        """For searches, which keep coming back to the same few blocks."""
        block, place = divmod(index, BLOCK // self.dtype.itemsize)
        return int(_block(self, block)[place])

    @retried
    def read(self, low: int, high: int) -> np.ndarray:
        values = self._read(low, high)
        if self._watched:
            with reading(self.path):
                if _opened(self).stamp() != self._stamp:
                    self._compare(*self._watched)
                    return self._read(low, high)
        return values

    def scan(self, whole: bool) -> Iterator[tuple[int, np.ndarray]]:
        """(position, values): all of them, or the start, the middle and the end."""
        length = WINDOW if whole else _SAMPLE // self.dtype.itemsize
        samples = sorted({0, self.size // 2, max(0, self.size - length)}) if self.size else []
        for position in range(0, self.size, length) if whole else samples:
            yield position, self._read(position, position + length)

    def watch(self, whole: bool, check: Callable[[np.ndarray, int], None] | None = None) -> Self:
        """Hashes the file. From now on, a read notices if it has been written to."""
        with reading(self.path):
            self._stamp = _opened(self).stamp()
        self._watched = whole, self._hash(whole, check)
        return self

    def watched(self) -> list[Any]:
        """What `watch` found, as JSON."""
        return [self._stamp, self._watched]

    def watch_as(self, watched: list[Any]) -> Self:
        """`watch` without a look at the file, from what another process found."""
        self._stamp, self._watched = map(tuple, watched)
        return self

    @property
    def content_hash(self) -> str:
        assert self._watched
        return self._watched[1]

    @property
    def is_hashed_whole(self) -> bool:
        return bool(self._watched and self._watched[0])

    def _hash(self, whole: bool, check: Callable[[np.ndarray, int], None] | None = None) -> str:
        hasher = xxhash.xxh3_128(f"{self.dtype.name} {self.size}".encode())
        for position, values in self.scan(whole):
            if check:
                check(values, position)
            hasher.update(values.view(np.uint8).data)
        return hasher.hexdigest()

    def _compare(self, whole: bool, content_hash: str) -> None:
        """A file that was only touched, as against a purge of scratch space, must not end a run."""
        _opened.cache_clear()  # the name may now be another file's
        stamp = _opened(self).stamp()
        if stamp[0] != self._stamp[0] or self._hash(whole) != content_hash:
            raise self._failure("has changed")
        if not whole and stamp[1] != self._stamp[1]:
            log.warning("%s was written to while in use. It looks the same, by three samples.", self.path)
        self._stamp = stamp

    def _read(self, low: int, high: int) -> np.ndarray:
        width = self.dtype.itemsize
        start = low * width
        stop = min(high, self.size) * width
        if start >= stop:
            return np.empty(0, self.dtype)
        if self._sums is None:
            return np.frombuffer(self._bytes(start, stop), self.dtype)
        first = start // BLOCK
        last = -(-stop // BLOCK)
        data = memoryview(self._bytes(first * BLOCK, min(last * BLOCK, self.size * width)))
        for block, expected in enumerate(self._sums.read(first, last).tolist()):
            if zlib.crc32(data[block * BLOCK : (block + 1) * BLOCK]) != expected:
                raise self._failure(f"has been damaged near byte {(first + block) * BLOCK:,}")
        return np.frombuffer(data[start - first * BLOCK : stop - first * BLOCK], self.dtype)

    def _bytes(self, start: int, stop: int) -> bytes:
        with reading(self.path):
            file = _opened(self)
            try:
                data = os.pread(file.descriptor, stop - start, self.offset + start)
            except OSError:
                _opened.cache_clear()  # a stale handle stays so
                raise
        if len(data) < stop - start:
            raise self._failure("has become shorter")
        return data

    def _failure(self, what: str) -> Failure:
        if self.discard is None:
            return UserError(f"{self.path} {what} while in use. Restore it, and resume.")
        self.discard()
        return DamagedCache(f"{self.path} {what}. Start or resume again, and it will be made anew.")


@functools.lru_cache(maxsize=2048)
def _block(column: Column, index: int) -> np.ndarray:
    length = BLOCK // column.dtype.itemsize
    return column.read(index * length, (index + 1) * length)


def checksums_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc")


class ColumnWriter:
    """Writes an array and its checksums from byte `size` on, where `tail` is the open block's checksum.

    It neither appends nor empties the file, so writers of the same content cannot harm each other.
    """

    def __init__(self, path: Path, size: int = 0, tail: int = 0) -> None:
        self.size = size
        self.tail = tail
        self.files = [
            os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT, 0o666), "wb")
            for file in (path, checksums_of(path))
        ]
        self.files[0].seek(size)
        self.files[1].seek(size // BLOCK * CHECKSUM.itemsize)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self.files[0], self.files[1]:
            pass

    def write(self, values: np.ndarray) -> None:
        data = values.reshape(-1).view(np.uint8).data
        self.files[0].write(data)
        while data:
            part = data[: BLOCK - self.size % BLOCK]
            self.size, self.tail, data = self.size + len(part), zlib.crc32(part, self.tail), data[len(part) :]
            if not self.size % BLOCK:
                self._end_block()

    def finish(self) -> None:
        if self.size % BLOCK:
            self._end_block()
        for file in self.files:
            file.truncate()

    def _end_block(self) -> None:
        self.files[1].write(self.tail.to_bytes(CHECKSUM.itemsize, "little"))
        self.tail = 0
