"""The experts' matmuls, as one grouped `Linear`.

The next counts[e] rows belong to expert e. Joined weights lie end to end, as [parts × experts, out, in], and
their outputs side by side, as [rows, parts × out].

Any rows after the last expert's are padding. They are not read, and their results may be anything.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.gradients import Function, gradient_sum
from pretrain.kernels.ops.embedding import embedding_backward_, plain_embedding
from pretrain.kernels.ops.linear import Linear, Operands, deferred_queue, matmul_into_, project
from pretrain.kernels.registry import Call, no_result, op, primitive
from pretrain.kernels.samples import Samples, samples

# The reference, differentiated by autograd


def plain_grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    sizes = counts.tolist()
    *groups, padding = x.split([*sizes, len(x) - sum(sizes)])
    outputs = [F.linear(*pair) for pair in zip(groups, weight, strict=True)]
    return torch.cat([*outputs, x.new_zeros(len(padding), weight.shape[1])])


# The primitives


def _grouped_output(x: Tensor, weight: Tensor, counts: Tensor, backward: bool, *bias: object) -> Tensor:
    parts = weight.shape[0] // counts.shape[0]
    return x.new_empty(x.shape[0], weight.shape[2] if backward else parts * weight.shape[1])


def groups(weight: Tensor, counts: Tensor) -> Iterator[tuple[Tensor, slice, slice]]:
    """Each matrix, with its rows and its columns of the output."""
    edges = [0, *itertools.accumulate(counts.tolist())]
    height = weight.shape[1]
    for index, matrix in enumerate(weight):
        part, expert = divmod(index, len(counts))
        yield matrix, slice(edges[expert], edges[expert + 1]), slice(part * height, (part + 1) * height)


@primitive(fake=_grouped_output)
def grouped_matmul(
    x: Tensor, weight: Tensor, counts: Tensor, backward: bool, bias: Tensor | None = None
) -> Tensor:
    """Each expert's rows @ weight[e].T + bias[e], or, with `backward`, their gradients @ weight[e]."""
    out = _grouped_output(x, weight, counts, backward)
    if (filled := sum(counts.tolist())) < len(x):
        out[filled:] = 0  # stale memory may hold denormals, on which a CPU's activation is slow
    for index, (matrix, rows, columns) in enumerate(groups(weight, counts)):
        if backward:
            matmul_into_(out[rows], x[rows, columns], matrix, columns.start > 0)
        else:
            if bias is not None:
                out[rows, columns] = bias[index % len(counts), columns]
            matmul_into_(out[rows, columns], x[rows], matrix.T, bias is not None)
    return out


@primitive("grad_weight", fake=no_result)
def grouped_weight_gradient_(grad_weight: Tensor, grad: Tensor, x: Tensor, counts: Tensor) -> None:
    """grad_weight[e] += grad[rows of e].T @ x[rows of e]"""
    for total, rows, columns in groups(grad_weight, counts):
        matmul_into_(total, grad[rows, columns].T, x[rows], True)


# The ops


class GroupedLinear(Linear):
    """The next counts[e] rows of x meet expert e's matrices. The weight is [parts × experts, out, in]."""

    def __init__(self, counts: Tensor, bias: Tensor | None = None) -> None:
        self.counts = counts
        self.bias = bias

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        return grouped_matmul(x, weight, self.counts, False, self.bias), (x,)

    def input_gradient(
        self, grad: Tensor, weight: Tensor, kept: Operands, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        return grouped_matmul(grad, weight, self.counts, True), (grad, *kept)

    def weight_gradient_(self, total: Tensor, operands: Operands) -> None:
        grad, x = operands
        grouped_weight_gradient_(total, grad, x, self.counts)


def _experts_of(rows: Tensor, counts: Tensor) -> Tensor:
    return torch.searchsorted(counts.cumsum(0), torch.arange(len(rows), device=rows.device), right=True)


class _BiasGradient(Function):
    """Hands on a matmul that has added the bias itself."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, bias: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(bias, counts)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        bias, counts = ctx.saved_tensors
        if not ctx.needs_input_grad[1]:
            return grad, None, None
        total, grad_bias = gradient_sum(None, bias)
        embedding_backward_(total, grad, _experts_of(grad, counts))
        return grad, grad_bias, None


GroupedKind = Callable[[Tensor, Tensor | None], GroupedLinear]  # takes the counts and the bias


def _project_grouped(
    x: Tensor, weights: Sequence[Tensor], counts: Tensor, bias: Tensor | None, kind: GroupedKind
) -> Tensor:
    if bias is None:
        return project(kind(counts, None), x, weights)
    if torch.compiler.is_compiling():  # which cannot trace a function that hands its input on
        return project(kind(counts, None), x, weights) + plain_embedding(_experts_of(x, counts), bias)
    return _BiasGradient.apply(project(kind(counts, bias.detach()), x, weights), bias, counts)


def _plain_grouped(
    x: Tensor,
    weights: Sequence[Tensor],
    counts: Tensor,
    bias: Tensor | None = None,
    kind: GroupedKind = GroupedLinear,
) -> Tensor:
    if bias is not None:
        return _plain_grouped(x, weights, counts, None, kind) + plain_embedding(_experts_of(x, counts), bias)
    # The reference reads the counts, which traced, fake and meta tensors do not have.
    unreadable = torch.compiler.is_compiling() or counts.is_meta or type(counts) is not Tensor
    if unreadable or deferred_queue() is not None or kind is not GroupedLinear:
        return _project_grouped(x, weights, counts, None, kind)
    return torch.cat([plain_grouped_linear(x, weight, counts) for weight in weights], -1)


@op(_plain_grouped)
def joined_grouped_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    counts: Tensor,
    bias: Tensor | None = None,
    kind: GroupedKind = GroupedLinear,
) -> Tensor:
    """`grouped_linear` for weights of one shape, apart or end to end, whose outputs come side by side.

    `bias` is [experts, all the outputs].
    """
    return _project_grouped(x, weights, counts, bias, kind)


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """The next counts[e] rows of x [rows, in] meet weight[e] [out, in]."""
    return joined_grouped_linear(x, [weight], counts)


# Sample calls, on which a backend's kernels are checked


@samples("grouped_matmul", "grouped_weight_gradient_")
def _grouped_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    width = make.width
    x = make.strided(make.rows, make.width)
    counts = torch.tensor([rows // 3, 0, rows - rows // 3], device=make.device)
    # TMA takes joined weights only in whole tiles.
    for parts, outputs in enumerate((width // 2 + 16, width) if make.aligned else 2 * [width // 2 + 4], 1):
        experts = make.values(3 * parts, outputs, width)
        grad = make.values(rows, parts * outputs)
        yield "grouped_matmul", x, experts, counts, False
        yield "grouped_matmul", grad, experts, counts, True
        yield "grouped_weight_gradient_", make.sums(*experts.shape), grad, x, counts


@samples("grouped_matmul", options=True)
def _with_bias(make: Samples) -> Iterator[Call]:
    for x, weight, counts, backward in make.calls("grouped_matmul"):
        if not backward:
            bias = make.values(3, len(weight) // 3 * weight.shape[1])
            yield "grouped_matmul", x, weight, counts, backward, bias
