"""A weighted sum of two streams that lie side by side."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pretrain.kernels.gradients import Function, bucket_of, gradient_sum
from pretrain.kernels.precision import new_tensor, upcast
from pretrain.kernels.registry import Call, op, primitive
from pretrain.kernels.samples import Samples, samples

# The reference, differentiated by autograd


def plain_blend(streams: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    x, first = streams.tensor_split(2, -1)
    return (upcast(x) * a + upcast(first) * b).to(streams.dtype).contiguous(), first


# The primitives


@primitive()
def blend_forward(streams: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """[tokens, x | x₀] -> a x + b x₀, where a and b have one entry."""
    return plain_blend(streams, a, b)[0]


@primitive("grad_a", "grad_b")
def blend_backward(
    grad: Tensor, grad_first: Tensor, streams: Tensor, a: Tensor, b: Tensor, grad_a: Tensor, grad_b: Tensor
) -> Tensor:
    """The gradient to the streams. `grad_first` came past the blend, to x₀."""
    grad = upcast(grad)
    for total, stream in zip((grad_a, grad_b), streams.tensor_split(2, -1), strict=True):
        total.add_((grad * stream).sum())
    return new_tensor(torch.cat([grad * a, grad * b + grad_first], -1), streams.dtype)


# The ops


class _Blend(Function):
    @staticmethod
    def forward(ctx: Any, streams: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(streams, a, b)
        ctx.buckets = bucket_of(a), bucket_of(b)
        return blend_forward(streams, a, b), streams.tensor_split(2, -1)[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_first: Tensor) -> tuple[Tensor | None, ...]:
        streams, a, b = ctx.saved_tensors
        (total_a, grad_a), (total_b, grad_b) = map(gradient_sum, ctx.buckets, (a, b))
        return blend_backward(grad, grad_first, streams, a, b, total_a, total_b), grad_a, grad_b


@op(plain_blend)
def blend(streams: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, x | x₀] -> a x + b x₀, and x₀, whose gradient is then added inside the blend's kernel."""
    if torch.compiler.is_compiling():  # which cannot trace a function that hands its input on
        return plain_blend(streams, a, b)
    return _Blend.apply(streams, a, b)


# Sample calls, on which a backend's kernels are checked


@samples("blend_forward", "blend_backward")
def _blend_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    width = make.width
    inputs = make.strided(rows, 2 * width), make.values(1), make.values(1)
    grads = make.values(rows, 2 * width).tensor_split(2, 1)  # as a concatenation hands them back
    yield "blend_forward", *inputs
    yield "blend_backward", *grads, *inputs, make.sums(1), make.sums(1)
