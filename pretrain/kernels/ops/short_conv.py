"""A causal convolution over a few positions, with taps of its own for each channel, and perhaps SiLU."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.gradients import Function, compiles_forward_only
from pretrain.kernels.precision import accumulation_dtype, new_tensor, upcast
from pretrain.kernels.registry import Call, op, primitive
from pretrain.kernels.samples import Samples, samples

# The reference, differentiated by autograd


def _earlier(x: Tensor, steps: int, reach: Tensor | None) -> Tensor:
    """x, `steps` positions ago. It is zero before the row's start, and beyond a token's reach."""
    shifted = F.pad(x, (0, 0, steps, 0))[:, : x.shape[1]]
    return shifted if reach is None else shifted.masked_fill((reach < steps)[..., None], 0)


def _convolved(x: Tensor, taps: Tensor, bias: Tensor | None, reach: Tensor | None) -> Tensor:
    total = x * taps[-1] if bias is None else torch.addcmul(bias, x, taps[-1])
    for steps in range(1, len(taps)):
        total = torch.addcmul(total, _earlier(x, steps, reach), taps[-1 - steps])
    return total


def _side_by_side(weights: Sequence[Tensor], biases: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """The primitives' taps [size, channels] and bias [channels], in fp32."""
    taps = upcast(torch.cat(list(weights))).T.contiguous()
    return taps, upcast(torch.cat(list(biases))) if biases else None


def plain_short_conv(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], reach: Tensor | None, silu: bool
) -> Tensor:
    total = _convolved(x, *_side_by_side(weights, biases), reach)
    return (F.silu(total) if silu else total).to(x.dtype)


# The primitives


@primitive(fake=lambda x, *rest: x.new_empty(x.shape))
def short_conv_forward(
    x: Tensor, taps: Tensor, bias: Tensor | None, reach: Tensor | None, silu: bool
) -> Tensor:
    total = _convolved(x, taps, bias, reach)
    return (F.silu(total) if silu else total).to(x.dtype).contiguous()


def _gradient_shapes(grad: Tensor, x: Tensor, taps: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), taps.new_empty(len(taps) + 1, x.shape[2])


@primitive(fake=_gradient_shapes)
def short_conv_backward(
    grad: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None, reach: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor]:
    """x's gradient; and [size + 1, channels], the taps' and then the bias's."""
    grad = grad.to(accumulation_dtype(grad.dtype))
    if silu:
        grad = torch.ops.aten.silu_backward(grad, _convolved(x, taps, bias, reach))
    grad_x = grad * taps[-1]
    for steps in range(1, min(len(taps), x.shape[1])):
        later = grad if reach is None else grad.masked_fill((reach < steps)[..., None], 0)
        grad_x[:, :-steps].addcmul_(later[:, steps:], taps[-1 - steps])
    sums = [(grad * _earlier(x, steps, reach)).sum((0, 1)) for steps in reversed(range(len(taps)))]
    return new_tensor(grad_x, x.dtype), torch.stack([*sums, grad.sum((0, 1))])


# The ops


class _ShortConv(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, reach: Tensor | None, silu: bool, count: int, *parameters: Tensor
    ) -> Tensor:
        taps, bias = _side_by_side(parameters[:count], parameters[count:])
        ctx.save_for_backward(x, taps, bias, reach)
        ctx.silu = silu
        ctx.channels = [weight.shape[0] for weight in parameters[:count]]
        return short_conv_forward(x, taps, bias, reach, silu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, bias, reach = ctx.saved_tensors
        grad_x, sums = short_conv_backward(grad, x, taps, bias, reach, ctx.silu)
        grad_weights = sums[:-1].T.contiguous().split(ctx.channels)
        grad_biases = () if bias is None else sums[-1].split(ctx.channels)
        return grad_x, None, None, None, *grad_weights, *grad_biases


@op(plain_short_conv)
def short_conv(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], reach: Tensor | None, silu: bool
) -> Tensor:
    """x [rows, positions, channels] -> the same shape.

    Each weight is [some of the channels, size], and its last tap meets the current token. `reach`
    [rows, positions] int32 is how many earlier positions a token may see: those of its own document.
    """
    if compiles_forward_only(x, *weights, *biases):
        return short_conv_forward(x, *_side_by_side(weights, biases), reach, silu)
    return _ShortConv.apply(x, reach, silu, len(weights), *weights, *biases)


# Sample calls, on which a backend's kernels are checked


@samples("short_conv_forward", "short_conv_backward")
def _short_conv_samples(make: Samples) -> Iterator[Call]:
    x = make.strided(2, make.rows, make.width)
    grad = make.values(2, make.rows, make.width)
    for bias in None, make.sums(make.width):
        for reach in None, make.integers(0, 9, 2, make.rows).int():
            for size, silu in (4, True), (3, False):
                call = x, make.sums(size, make.width), bias, reach, silu
                yield "short_conv_forward", *call
                yield "short_conv_backward", grad, *call
