"""Initial weights and dropout as functions of the seed and of global coordinates, never of the layout."""

import hashlib
import itertools
from collections.abc import Callable, Iterable

import numpy as np
import torch

from pretrain.arch.specs import TensorSpec
from pretrain.sharding.boxes import Box

TILE_ROWS = 64


def hashed_key(*names: object, bits: int = 128) -> int:
    return int.from_bytes(hashlib.sha256(repr(names).encode()).digest()[: bits // 8], "little") >> 1


def initial_values(
    spec: TensorSpec, box: Box, seed: int, std: float, iterate: Callable[..., Iterable[None]] = map
) -> np.ndarray:
    """Each tile of rows has a Philox stream of its own, so a rank draws only the tiles that it holds.

    `each` is `map`, or that of a pool of threads: numpy draws without the interpreter's lock.
    """
    if callable(spec.initial):
        key = hashed_key(
            seed, spec.module or spec.name
        )  # one build of a plugin's module makes all its tensors
        whole = spec.initial(np.random.Generator(np.random.Philox(key=key)), spec.shape)
        return np.array(whole[box.within(Box.whole(spec.shape))], np.float32)
    if spec.is_vector or not std:
        usual = spec.kind == "norm" and not spec.zero_centered
        return np.full(box.shape, usual if spec.initial is None else spec.initial, np.float32)
    key = hashed_key(seed, spec.name)
    width = spec.shape[-1]
    (top, left) = box.start[-2:]
    (bottom, right) = box.stop[-2:]
    experts = range(box.start[0], box.stop[0]) if len(spec.shape) == 3 else range(1)
    values = np.empty((len(experts), bottom - top, right - left), np.float32)

    def draw(place: tuple[int, int]) -> None:
        expert, tile_top = place
        stream = np.random.Generator(np.random.Philox(key=key, counter=[0, 0, tile_top, expert]))
        start = max(top, tile_top)
        stop = min(bottom, tile_top + TILE_ROWS)
        tile = stream.standard_normal((stop - tile_top, width), np.float32)
        local = values[expert - experts.start, start - top : stop - top]
        np.multiply(tile[start - tile_top :, left:right], np.float32(std), out=local)

    list(iterate(draw, itertools.product(experts, range(top - top % TILE_ROWS, bottom, TILE_ROWS))))
    return values.reshape(box.shape)


def dropout_sites(layer: int, branches: int, device: torch.device) -> torch.Tensor:
    """[branches] int64: what sets each branch's mask apart from the others'."""
    return torch.tensor(
        [hashed_key("dropout", layer, branch, bits=64) for branch in range(branches)], device=device
    )


def dropout_keys(seed: int, step: int, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """[rows, positions] int64. The mixing is SplitMix64's."""
    keys = (rows.astype(np.uint64)[:, None] << np.uint64(32)) + positions.astype(np.uint64)
    keys = keys * np.uint64(0x9E3779B97F4A7C15) + np.uint64(hashed_key(seed, "dropout", step, bits=64))
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(multiplier)
    return (keys ^ (keys >> np.uint64(31))).view(np.int64)
