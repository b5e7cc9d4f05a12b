"""Adds a branch to the residual stream, with dropout. With `keys` None, nothing is dropped."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain.kernels.gradients import Function
from pretrain.kernels.precision import new_tensor, upcast
from pretrain.kernels.registry import Call, op, primitive
from pretrain.kernels.samples import Samples, samples


class Dropout(NamedTuple):
    rate: float
    keys: Tensor  # [tokens] int64, already hashed; the mask is a function of (key, column)


# The reference, differentiated by autograd


def _mix(x: Tensor) -> Tensor:
    """A 32-bit integer hash. The constants are from Chris Wellons' hash-prospector."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)


def dropout_threshold(rate: float) -> int:
    """An element is kept if the top 24 bits of its hash are at least this."""
    return int(rate * 2**24)


def dropout_mask(dropout: Dropout, width: int) -> Tensor:
    low = dropout.keys[:, None] & 0xFFFFFFFF
    high = (dropout.keys[:, None] >> 32) & 0xFFFFFFFF
    columns = torch.arange(width, device=dropout.keys.device)
    return _mix(_mix(low ^ columns) ^ high) >> 8 >= dropout_threshold(dropout.rate)


def dropped(x: Tensor, dropout: Dropout | None) -> Tensor:
    if dropout is None:
        return upcast(x)
    return torch.where(dropout_mask(dropout, x.shape[-1]), upcast(x) / (1 - dropout.rate), 0)


def plain_dropout_add(residual: Tensor, branch: Tensor, dropout: Dropout | None) -> Tensor:
    return (residual + dropped(branch, dropout)).to(residual.dtype)


# The primitives


@primitive()
def dropout_add_forward(branch: Tensor, residual: Tensor | None, rate: float, keys: Tensor | None) -> Tensor:
    kept = dropped(branch, None if keys is None else Dropout(rate, keys))
    return new_tensor(kept if residual is None else residual + kept, branch.dtype)


# The ops


class _DropoutAdd(Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, branch: Tensor, rate: float, keys: Tensor) -> Tensor:
        ctx.save_for_backward(keys)
        ctx.rate = rate
        return dropout_add_forward(branch, residual, rate, keys)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, dropout_add_forward(grad, None, ctx.rate, *ctx.saved_tensors), None, None


@op(plain_dropout_add)
def dropout_add(residual: Tensor, branch: Tensor, dropout: Dropout | None) -> Tensor:
    return residual + branch if dropout is None else _DropoutAdd.apply(residual, branch, *dropout)


# Sample calls, on which a backend's kernels are checked


@samples("dropout_add_forward")
def _dropout_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    width = make.width
    keys = make.integers(-(2**63), 2**63 - 1, rows)
    yield "dropout_add_forward", make.strided(rows, width), make.values(rows, width), 0.3, keys
    yield "dropout_add_forward", make.values(width, rows).T, None, 0.3, keys
