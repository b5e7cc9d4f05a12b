"""Views of transformers' tensors, for a `Place`. None of them copies."""

from collections.abc import Callable

import numpy as np

View = Callable[[np.ndarray], np.ndarray]


def rows(start: int, count: int) -> View:
    return lambda theirs: theirs[start : start + count]


def part_of_each_head(heads: int, start: int, count: int) -> View:
    return lambda theirs: theirs.reshape(heads, -1, *theirs.shape[1:])[:, start : start + count]


def span_of_each_group(groups: int, start: int, count: int) -> View:
    """`start` and `count` are in elements."""
    return lambda theirs: theirs.reshape(groups, -1)[:, start : start + count]


def unpaired(size: int, start: int = 0, stop: int | None = None) -> View:
    """Their RoPE turns rows 2i and 2i + 1 of each `size`, and ours rows i and i + size / 2."""
    return lambda theirs: theirs[start:stop].reshape(-1, size // 2, 2, *theirs.shape[1:]).swapaxes(1, 2)
