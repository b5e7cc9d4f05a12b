"""The experts' three matmuls in fp8, with the formats and scales of fp8.py.

A rank's stack of weights is cast as one matrix, and the rows of all its experts as another. Padding rows take
no part in a scale.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from pretrain.kernels.ops.fp8 import GRADIENTS, INPUTS, Fp8Linear, widened
from pretrain.kernels.ops.grouped_linear import GroupedLinear, groups
from pretrain.kernels.ops.linear import Operands
from pretrain.kernels.registry import PLAIN, Call, no_result, primitive
from pretrain.kernels.samples import Samples, samples

# The primitives. They are those of grouped_linear.py, on fp8 factors whose product is multiplied by `scale`.


@primitive("out", fake=no_result)
def scaled_grouped_matmul_(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    counts: Tensor,
    backward: bool,
    bias: Tensor | None = None,
) -> None:
    """`out` is contiguous. Its padding rows are left alone."""
    rows = int(counts.sum())
    product = PLAIN["grouped_matmul"](widened(x[:rows]), widened(weight), counts, backward).mul_(scale)
    out[:rows] = product if bias is None else product + bias.repeat_interleave(counts, 0)


@primitive("grad_weight", fake=no_result, slack=250)  # an H100 keeps about 14 bits of a short fp8 sum
def scaled_grouped_weight_gradient_(
    grad_weight: Tensor, grad: Tensor, x: Tensor, scale: Tensor, counts: Tensor
) -> None:
    """All of `grad` and `x` is finite, padding too, or else `scale` is NaN."""
    grad = widened(grad.T)
    x = widened(x.T)
    for total, rows, columns in groups(grad_weight, counts):
        total += (grad[columns, rows] @ x[:, rows].T) * scale


# The op


class Fp8GroupedLinear(GroupedLinear):
    """`fp8` makes the casts, keeps the weight's, and counts what underflows.

    Each factor is a view of the cast in which the summed axis is contiguous, as fp8 tensor cores need.
    """

    def __init__(self, fp8: Fp8Linear, counts: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(counts, bias)
        self._fp8 = fp8
        self._rows = counts.sum()

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        plain, transposed, scale = self._fp8.cast(x, INPUTS, self._rows)
        matrix, _, weight_scale = self._fp8.cast_weight(weight.flatten(0, 1))
        out = x.new_empty(len(x), len(weight) // len(self.counts) * weight.shape[1])
        factors = plain[: len(x), : x.shape[1]], _as_stack(matrix, weight)
        scaled_grouped_matmul_(out, *factors, scale * weight_scale, self.counts, False, self.bias)
        return out, (transposed[: x.shape[1]], scale)

    def input_gradient(
        self, grad: Tensor, weight: Tensor, kept: Operands, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        plain, transposed, scale = self._fp8.cast(grad, GRADIENTS, self._rows)
        _, matrix, weight_scale = self._fp8.cast_weight(weight.flatten(0, 1))
        out = grad.new_empty(len(grad), weight.shape[2])
        factors = plain[: len(grad), : grad.shape[1]], _as_stack(matrix.T, weight)
        scaled_grouped_matmul_(out, *factors, scale * weight_scale, self.counts, True)
        return out, (transposed[: grad.shape[1]], scale, *kept)

    def weight_gradient_(self, total: Tensor, operands: Operands) -> None:
        grad, grad_scale, x, scale = operands
        scaled_grouped_weight_gradient_(total, grad.T, x.T, grad_scale * scale, self.counts)


def _as_stack(cast: Tensor, weight: Tensor) -> Tensor:
    """A padded [matrices × out, in] cast, as [matrices, out, in]."""
    matrices, outputs, inputs = weight.shape
    return cast[: matrices * outputs, :inputs].unflatten(0, (matrices, outputs))


# Sample calls, on which a backend's kernels are checked


@samples("scaled_grouped_matmul_", "scaled_grouped_weight_gradient_")
def _scaled_grouped_samples(make: Samples) -> Iterator[Call]:
    """Two joined weights of three experts, of which one is idle. The last rows are padding."""
    rows = make.rows
    width = make.width
    outputs = width // 2 + (16 if make.aligned else 4)
    counts = torch.tensor([rows // 20, 0, rows - rows // 20 - rows // 50], device=make.device)
    weight = make.values(6, outputs, width)
    unused = torch.zeros(2, dtype=torch.float64, device=make.device)
    x, x_transposed, x_scale = PLAIN["quantize"](make.values(rows, width), None, False, unused)
    grad, grad_transposed, grad_scale = PLAIN["quantize"](make.values(rows, 2 * outputs), None, True, unused)
    matrix, transposed, scale = PLAIN["quantize"](weight.flatten(0, 1), None, False, unused)

    forward = x[:rows, :width], _as_stack(matrix, weight), x_scale * scale, counts, False
    backward = grad[:rows, : 2 * outputs], _as_stack(transposed.T, weight), grad_scale * scale, counts, True
    factors = grad_transposed[: 2 * outputs].T, x_transposed[:width].T
    yield "scaled_grouped_matmul_", make.values(rows, 2 * outputs), *forward
    yield "scaled_grouped_matmul_", make.values(rows, 2 * outputs), *forward, make.values(3, 2 * outputs)
    yield "scaled_grouped_matmul_", make.values(rows, width), *backward
    yield "scaled_grouped_weight_gradient_", make.sums(*weight.shape), *factors, grad_scale * x_scale, counts
