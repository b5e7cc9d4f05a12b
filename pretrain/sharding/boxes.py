"""Boxes: rectangular slices of a tensor, in its global coordinates."""

import math
from typing import NamedTuple

from pretrain.arch.specs import Shape


class Box(NamedTuple):
    start: Shape
    stop: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def shape(self) -> Shape:
        return tuple(stop - start for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def intersect(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        stop = tuple(map(min, self.stop, other.stop))
        return Box(start, stop) if all(map(int.__lt__, start, stop)) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index that picks this box out of a tensor that holds `outer`."""
        return tuple(
            slice(start - origin, stop - origin)
            for start, stop, origin in zip(self.start, self.stop, outer.start, strict=True)
        )

    def narrow(self, axis: int, span: range) -> "Box":
        """This box, with `span` in place of its extent along one axis."""
        return Box(
            (*self.start[:axis], span.start, *self.start[axis + 1 :]),
            (*self.stop[:axis], span.stop, *self.stop[axis + 1 :]),
        )

    def flat_slice(self, first: int, last: int, axis: int = 0) -> "list[Box]":
        """Elements `first` up to `last` in row-major order: a row's end, whole rows, and a row's start."""
        if first >= last:
            return []
        row_size = math.prod(self.shape[axis + 1 :])
        origin = self.start[axis]
        row, column = divmod(first, row_size)
        rows = (last - first) // row_size if column == 0 else 0
        if rows:
            end = first + rows * row_size
            boxes = [self.narrow(axis, range(origin + row, origin + row + rows))]
        else:
            end = min(last, (row + 1) * row_size)
            one_row = self.narrow(axis, range(origin + row, origin + row + 1))
            boxes = one_row.flat_slice(column, column + end - first, axis + 1)
        return boxes + self.flat_slice(end, last, axis)


class Move(NamedTuple):
    """One box of a tensor, on its way from one rank to another."""

    name: str
    box: Box
    source: int
    target: int


def share(total: int, parts: int, index: int) -> range:
    """Part `index` of `total` things split as evenly as can be. The larger parts come first."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))
