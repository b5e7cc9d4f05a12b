"""Pruned matrices as SpInfer's bitmaps (Fan et al., EuroSys 2025): 1 + 16 × density bits a weight.

A matrix is cut into groups of 64 × 64, and those into tiles of 8 × 8, both in row-major order. It has three
entries: a 64-bit mask for each tile, the kept values in that order, and where each group's values start.
A stack of experts has them for each expert.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pretrain.checkpoint.damage import reading
from pretrain.checkpoint.shard import BFLOAT16, UINT64, TensorEntry, to_bfloat16
from pretrain.sharding.boxes import Box, Shape

TILE = 8
GROUP = 64


def matrices_of(shape: Shape) -> list[Box]:
    return [
        Box((*index, 0, 0), (*(entry + 1 for entry in index), *shape[-2:]))
        for index in np.ndindex(shape[:-2])
    ]


def _tiles(size: int) -> int:
    return -(-size // TILE)


def _order(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """For a grid of tiles: each stored tile's row-major number, and the first stored tile of each group."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    groups = row // TILE * _tiles(columns) + column // TILE
    return np.argsort(groups, kind="stable"), np.append(0, np.bincount(groups).cumsum())


def _offsets(masks: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    return np.append(0, np.bitwise_count(masks).cumsum(dtype=np.int64))[firsts]


def entries(key: str, matrix: np.ndarray) -> Iterator[TensorEntry]:
    """Of a float32 matrix. Each is made as it is written, so that only one is in memory."""
    rows, columns = map(_tiles, matrix.shape)

    def encoded(part: str) -> Iterator[np.ndarray]:
        order, firsts = _order(rows, columns)
        padded = np.pad(matrix, [(0, -size % TILE) for size in matrix.shape])
        tiles = padded.reshape(rows, TILE, columns, TILE).swapaxes(1, 2).reshape(-1, TILE**2)[order]
        if part == "values":
            yield to_bfloat16(tiles[tiles != 0])
        else:
            masks = np.packbits(tiles != 0, bitorder="little").view(UINT64)
            yield masks if part == "masks" else _offsets(masks, firsts).astype(UINT64)

    for part, size, dtype in (
        ("masks", rows * columns, UINT64),
        ("offsets", _tiles(rows) * _tiles(columns) + 1, UINT64),
        ("values", int(np.count_nonzero(matrix)), BFLOAT16),
    ):
        yield TensorEntry(f"{key}.{part}", (size,), dtype, encoded(part))


class BitmapBlock(NamedTuple):
    """Stands in for a StoredBlock. It decodes only the groups that hold the rows that are asked for."""

    path: Path
    box: Box  # one matrix
    key: str
    read: Callable[[str, np.dtype, int, int], np.ndarray]  # an entry's elements, from a start to a stop

    def copy_to(self, targets: Sequence[tuple[Box, np.ndarray]]) -> None:
        overlaps = [
            (part, out[part.within(box)]) for box, out in targets if (part := box.intersect(self.box))
        ]
        if overlaps:
            first = min(part.start[-2] for part, _ in overlaps) // GROUP
            last = -(-max(part.stop[-2] for part, _ in overlaps) // GROUP)
            rows = self._decode(first, last)
            top = first * GROUP
            for part, out in overlaps:
                out[...] = rows[part.start[-2] - top : part.stop[-2] - top, part.start[-1] : part.stop[-1]]

    def _decode(self, first: int, last: int) -> np.ndarray:
        """The rows of groups from `first` up to `last`, padded to whole tiles."""
        height, columns = map(_tiles, self.box.shape[-2:])
        rows = min(height, last * TILE) - first * TILE
        across = _tiles(columns)
        order, firsts = _order(rows, columns)
        start = first * TILE * columns
        masks = self.read(f"{self.key}.masks", UINT64, start, start + rows * columns)
        offsets = self.read(f"{self.key}.offsets", UINT64, first * across, last * across + 1)
        with reading(self.path):
            if not np.array_equal(offsets - offsets[0], _offsets(masks, firsts)):
                raise ValueError(f"the masks and offsets of {self.key} disagree")
        kept = np.unpackbits(masks.view(np.uint8), bitorder="little").view(bool).reshape(-1, TILE**2)
        tiles = np.zeros(kept.shape, np.float32)
        tiles[kept] = self.read(f"{self.key}.values", BFLOAT16, int(offsets[0]), int(offsets[-1]))
        grid = tiles[np.argsort(order)].reshape(rows, columns, TILE, TILE)
        return grid.swapaxes(1, 2).reshape(rows * TILE, columns * TILE)
