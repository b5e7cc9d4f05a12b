"""The one linear in fp8: e4m3 inputs and weights, e5m2 gradients, and no scale kept between steps.

A tensor has one scale, a power of two. Scaling then changes only exponents, so a value rounds the same
whatever else its tensor holds, unless it underflows.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.gradients import Function, returnable
from pretrain.kernels.ops.linear import Linear, Operands, matmul
from pretrain.kernels.ops.swiglu import joined_swiglu, swiglu_backward, swiglu_forward
from pretrain.kernels.precision import upcast
from pretrain.kernels.registry import PLAIN, Call, no_result, primitive
from pretrain.kernels.samples import Samples, samples

MULTIPLE = 16  # of each side of an fp8 matmul; a shard, or a count of tokens, is padded with zeros
# `maxima` has MAXIMA partial ones, and block b of the elements goes to b % MAXIMA.
MAXIMA = 512
BLOCK = 2048
SMALLEST = 1e-30  # stands in for the largest of a tensor of zeros
Cast = tuple[Tensor, Tensor, Tensor]  # the tensor, its transpose, and their scale
ROLES = INPUTS, WEIGHTS, GRADIENTS = range(3)


# The primitives


def fp8_dtype(gradient: bool) -> torch.dtype:
    """Gradients need range, and the others precision."""
    return torch.float8_e5m2 if gradient else torch.float8_e4m3fn


def empty_casts(
    x: Tensor, maxima: Tensor | None, gradient: bool, counts: Tensor, rows: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    height, width = (-(-side // MULTIPLE) * MULTIPLE for side in x.shape)
    plain, transposed = (
        x.new_empty(shape, dtype=fp8_dtype(gradient)) for shape in ((height, width), (width, height))
    )
    return plain, transposed, x.new_empty((), dtype=torch.float32)


@primitive("counts", fake=empty_casts, slack=0)  # a cast has one right answer
def quantize(
    x: Tensor, maxima: Tensor | None, gradient: bool, counts: Tensor, rows: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """x / scale in fp8, its transpose, and the scale, which is NaN unless all of x is finite.

    `maxima` spares a pass over x. `counts` gains the values that underflowed to 0, and all values.
    Only the first `rows` count, if that is given: the others become zeros.
    """
    dtype = fp8_dtype(gradient)
    wide = x.float()
    if rows is not None:
        wide = wide.where(torch.arange(len(x), device=x.device)[:, None] < rows, 0)
    largest = F.pad(
        (wide.abs() if maxima is None else maxima.float()).flatten(), (0, 1), value=SMALLEST
    ).max()
    # Floats order as their bits do, so this is floor(log2(top / largest)), with no rounding.
    top = torch.full_like(largest, torch.finfo(dtype).max)
    exponent = (top.view(torch.int32) - largest.view(torch.int32)) >> 23
    boost, scale = (((127 + sign * exponent) << 23).view(torch.float32) for sign in (1, -1))
    plain = F.pad(wide * boost, (0, -x.shape[1] % MULTIPLE, 0, -x.shape[0] % MULTIPLE)).to(dtype)
    bits = plain.view(torch.uint8)
    counts[0] += torch.count_nonzero(wide) - torch.count_nonzero(bits & 0x7F)
    counts[1] += x.numel() if rows is None else rows * x.shape[1]
    return plain, bits.T.contiguous().view(dtype), scale.where(largest.isfinite(), torch.nan)


def widened(x: Tensor) -> Tensor:
    """Through a table of all 256 values, which is many times faster than torch's own conversion on a CPU."""
    if x.itemsize > 1:
        return x
    table = torch.arange(256, dtype=torch.uint8, device=x.device).view(x.dtype).float()
    return table.index_select(0, x.view(torch.uint8).flatten().int()).view(x.shape)


@primitive("out", fake=no_result)
def scaled_matmul_(out: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, fast: bool) -> None:
    """out = a_scale · b_scale · a @ b.T, all contiguous. With `fast`, the sums may keep fewer bits."""
    out.copy_(matmul(widened(a), widened(b).T, None, 1.0, 0.0).mul_(a_scale).mul_(b_scale))


@primitive("total", fake=no_result)
def add_into_(total: Tensor, x: Tensor) -> None:
    """`torch._scaled_mm` cannot add to its output, so a weight's gradient joins its fp32 sum here."""
    total.add_(x)


def _maxima(magnitudes: Tensor) -> Tensor:
    flat = upcast(magnitudes).nan_to_num(torch.inf, torch.inf).flatten()
    rounds = F.pad(flat, (0, MAXIMA * BLOCK - len(flat) % (MAXIMA * BLOCK))).view(-1, MAXIMA, BLOCK)
    return rounds.amax((0, 2))


@primitive()
def swiglu_forward_with_maxima(joined: Tensor) -> tuple[Tensor, Tensor]:
    hidden = swiglu_forward(joined)
    return hidden, _maxima(hidden.abs())


@primitive()
def swiglu_backward_with_maxima(grad: Tensor, joined: Tensor) -> tuple[Tensor, Tensor]:
    grad_joined = swiglu_backward(grad, joined)
    return grad_joined, _maxima(torch.maximum(*grad_joined.abs().tensor_split(2, -1)))


# The ops


class Fp8Linear(Linear):
    """Keeps only fp8 copies for backward.

    Its weight's cast lies in `casts` under `key`, until the bucket lets go of the weights. `counts`
    [roles, 2] gains the values that underflow, and all values.
    """

    def __init__(self, casts: dict[object, Cast], key: object, counts: Tensor) -> None:
        self._casts = casts
        self._key = key
        self._counts = counts.unbind()
        self._known: tuple[Tensor, int, Tensor] | None = None

    def expect(self, tensor: Tensor, maxima: Tensor) -> Tensor:
        """These maxima serve the next cast, if that is of this tensor, and nothing has written to it."""
        self._known = tensor, tensor._version, maxima
        return tensor

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        (plain, transposed, scale) = self.cast(x, INPUTS)
        (matrix, _, weight_scale) = self.cast_weight(weight)
        out = x.new_empty(x.shape[0], weight.shape[0]) if out is None else out
        _multiply_(out, plain, matrix, scale, weight_scale, fast=True)
        return returnable(out if bias is None else out.add_(bias)), (transposed, scale)

    def keep(self, x: Tensor) -> Operands:
        return self.cast(x, INPUTS)[1:]

    def input_gradient(
        self, grad: Tensor, weight: Tensor, kept: Operands, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        (plain, transposed, scale) = self.cast(grad, GRADIENTS)
        (_, matrix, weight_scale) = self.cast_weight(weight)
        out = grad.new_empty(grad.shape[0], weight.shape[1]) if out is None else out
        _multiply_(out, plain, matrix, scale, weight_scale)
        return out, (transposed, scale, *kept)

    def weight_gradient_(self, total: Tensor, operands: Operands) -> None:
        grad, grad_scale, x, scale = operands
        product = total.new_empty(total.shape, dtype=torch.bfloat16)
        _multiply_(product, grad, x, grad_scale, scale)
        add_into_(total, product)

    def cast(self, x: Tensor, role: int, rows: Tensor | None = None) -> Cast:
        if torch.compiler.is_compiling():  # a compiled backward may change nothing outside it
            return quantize(x, None, role == GRADIENTS, x.new_zeros(2, dtype=torch.float64), rows)
        maxima = None
        if self._known and role != WEIGHTS:
            (tensor, version, maxima) = self._known
            self._known = None
            maxima = maxima if (x is tensor or x._base is tensor) and x._version == version else None
        return quantize(x, maxima, role == GRADIENTS, self._counts[role], rows)

    def cast_weight(self, weight: Tensor) -> Cast:
        if torch.compiler.is_compiling():
            return self.cast(weight, WEIGHTS)
        if self._key not in self._casts:
            self._casts[self._key] = self.cast(weight, WEIGHTS)
        return self._casts[self._key]


def _multiply_(
    out: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, fast: bool = False
) -> None:
    """out = a @ b.T, less any padding."""
    if out.shape == (a.shape[0], b.shape[0]):
        return scaled_matmul_(out, a, b, a_scale, b_scale, fast)
    padded = out.new_empty(a.shape[0], b.shape[0])
    scaled_matmul_(padded, a, b, a_scale, b_scale, fast)
    out.copy_(padded[: out.shape[0], : out.shape[1]])


class _SwiGluBetween(Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, before: Fp8Linear, after: Fp8Linear) -> Tensor:
        ctx.save_for_backward(joined)
        ctx.before = before
        return after.expect(*swiglu_forward_with_maxima(joined))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.before.expect(*swiglu_backward_with_maxima(grad, *ctx.saved_tensors)), None, None


def swiglu_between(before: Fp8Linear, after: Fp8Linear, joined: Tensor) -> Tensor:
    """SwiGLU between two fp8 linears. It finds its results' maxima, which spares each of them a pass."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return joined_swiglu(joined)
    return _SwiGluBetween.apply(joined, before, after)


# Sample calls, on which a backend's kernels are checked


@samples("quantize", "scaled_matmul_", "add_into_")
def _fp8_samples(make: Samples) -> Iterator[Call]:
    """The values span so many powers of two that some underflow."""
    rows = make.rows
    width = make.width
    x = make.strided(rows, width) * 2.0 ** make.integers(-40, 3, rows, width).to(make.dtype)
    maxima = torch.nn.functional.pad(x.abs().float().flatten(), (0, MAXIMA)).topk(MAXIMA).values
    counts = torch.ones(2, dtype=torch.float64, device=make.device)
    for gradient in False, True:
        yield "quantize", x, None, gradient, counts.clone()
        yield "quantize", x, maxima.flip(0), gradient, counts.clone()
        yield "quantize", x, None, gradient, counts.clone(), torch.tensor(rows // 2, device=make.device)
        a, _, a_scale = PLAIN["quantize"](make.values(rows, width), None, gradient, counts.clone())
        b, _, b_scale = PLAIN["quantize"](make.values(48, width), None, False, counts.clone())
        yield "scaled_matmul_", make.values(len(a), 48), a, b, a_scale, b_scale, not gradient
    yield "add_into_", make.sums(rows, width), x


@samples("swiglu_forward_with_maxima", "swiglu_backward_with_maxima")
def _swiglu_samples(make: Samples) -> Iterator[Call]:
    for name in "swiglu_forward", "swiglu_backward":
        for call in make.calls(name):
            yield f"{name}_with_maxima", *call
