"""Sorts tokens by expert, and sums the experts' results back.

slots [tokens, k] names each sorted row at most once; -1 is a dropped choice. A row that it does not name is
padding, and may hold anything. `gates` is fp32.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.gradients import Function
from pretrain.kernels.precision import upcast
from pretrain.kernels.registry import Call, op, primitive
from pretrain.kernels.samples import Samples, samples

# The reference, differentiated by autograd


def scatter_rows(choices: Tensor, slots: Tensor, rows: int) -> Tensor:
    """[tokens, k, features] -> [rows, features]. Dropped choices land in a spare first row."""
    spread = choices.new_zeros(rows + 1, choices.shape[-1])
    return spread.index_put((slots + 1,), choices)[1:].clone()


def gather_rows(y: Tensor, slots: Tensor) -> Tensor:
    """[rows, features] -> [tokens, k, features], with zeros for dropped choices."""
    return F.embedding(slots + 1, F.pad(y, (0, 0, 1, 0)))


def plain_permute(x: Tensor, slots: Tensor, rows: int) -> Tensor:
    return scatter_rows(x[:, None].expand(-1, slots.shape[1], -1), slots, rows)


def plain_combine(y: Tensor, slots: Tensor, gates: Tensor | None) -> Tensor:
    choices = upcast(gather_rows(y, slots))
    return (choices if gates is None else choices * gates[..., None]).sum(1).to(y.dtype)


# The primitives


@primitive()
def permute_forward(x: Tensor, slots: Tensor, rows: int) -> Tensor:
    return plain_permute(x, slots, rows)


@primitive()
def combine_forward(y: Tensor, slots: Tensor, gates: Tensor | None) -> Tensor:
    """With `gates` None, a plain sum: the gradient of `permute`."""
    return plain_combine(y, slots, gates)


@primitive()
def combine_backward(grad: Tensor, y: Tensor, slots: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """Gradients to y and to the gates."""
    grad_y = scatter_rows((grad[:, None] * gates[..., None]).to(y.dtype), slots, y.shape[0])
    return grad_y, (upcast(gather_rows(y, slots)) * grad[:, None]).sum(-1).to(gates.dtype)


# The ops


class _Permute(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(slots)
        return permute_forward(x, slots, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (slots,) = ctx.saved_tensors
        return combine_forward(grad, slots, None), None, None


@op(plain_permute)
def permute(x: Tensor, slots: Tensor, rows: int) -> Tensor:
    """Row slots[t, k] of the result is x[t]. No row is named twice; -1 is a dropped choice."""
    return _Permute.apply(x, slots, rows)


class _Combine(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, slots: Tensor, gates: Tensor) -> Tensor:
        ctx.save_for_backward(y, slots, gates)
        return combine_forward(y, slots, gates)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_y, grad_gates = combine_backward(grad, *ctx.saved_tensors)
        return grad_y, None, grad_gates


@op(plain_combine)
def combine(y: Tensor, slots: Tensor, gates: Tensor) -> Tensor:
    """Row t of the result is the sum over k of gates[t, k] * y[slots[t, k]]."""
    return _Combine.apply(y, slots, gates)


# Sample calls, on which a backend's kernels are checked


@samples("permute_forward", "combine_forward", "combine_backward")
def _routing_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    dropped = rows // 4
    slots = (torch.randperm(2 * rows, generator=make.generator) - dropped).clamp_min(-1)
    slots = slots.view(rows, 2).to(make.device)
    x = make.strided(rows, make.width)
    y = make.strided(2 * rows - dropped, make.width)
    gates = make.sums(rows, 2)
    yield "permute_forward", x, slots, len(y)
    yield "combine_forward", y, slots, gates
    yield "combine_forward", y, slots, None
    yield "combine_backward", x, y, slots, gates
