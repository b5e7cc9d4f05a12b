"""RMSNorm and LayerNorm: alone, fused with the residual add, or split over tensor ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pretrain.kernels.gradients import Function, bucket_of, gradient_sum
from pretrain.kernels.ops.dropout import Dropout, dropout_add_forward, plain_dropout_add
from pretrain.kernels.precision import new_tensor, upcast
from pretrain.kernels.registry import Call, op, primitive
from pretrain.kernels.samples import Samples, samples

# The reference, differentiated by autograd


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(upcast(x).square().mean(-1, keepdim=True) + eps)


def plain_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (x * inverse_rms(x, eps) * weight).to(x.dtype)


def plain_split_rms_norm(x: Tensor, weight: Tensor, eps: float, mean: Callable[[Tensor], Tensor]) -> Tensor:
    return (x * (mean(upcast(x).square().mean(-1, keepdim=True)) + eps).rsqrt() * weight).to(x.dtype)


def plain_fork_rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x, plain_rms_norm(x, weight, eps)


def plain_add_rms_norm(
    residual: Tensor, branch: Tensor, weight: Tensor, eps: float, dropout: Dropout | None
) -> tuple[Tensor, Tensor]:
    total = plain_dropout_add(residual, branch, dropout)
    return total, plain_rms_norm(total, weight, eps)


def standardised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Rows of mean 0 and variance 1, and the factor that gave them that variance."""
    centred = upcast(x) - upcast(x).mean(-1, keepdim=True)
    scale = inverse_rms(centred, eps)
    return centred * scale, scale


def plain_layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    y = standardised(x, eps)[0] * weight
    return (y if bias is None else y + bias).to(x.dtype)


def plain_fork_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x, plain_layer_norm(x, weight, bias, eps)


def plain_add_layer_norm(
    residual: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, eps: float, dropout: Dropout | None
) -> tuple[Tensor, Tensor]:
    return plain_fork_layer_norm(plain_dropout_add(residual, branch, dropout), weight, bias, eps)


# The primitives


@primitive()
def row_dots(a: Tensor, b: Tensor, weight: Tensor | None = None) -> Tensor:
    """The sum of a * b * weight along the last axis, in fp32."""
    return (upcast(a) * b if weight is None else upcast(a) * b * weight).sum(-1).contiguous()


@primitive()
def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None) -> Tensor:
    """`scale` is given where x is a part of each row: the whole row's inverse RMS, in fp32."""
    if scale is None:
        return plain_rms_norm(x, weight, eps).contiguous()
    return new_tensor(x * scale[..., None] * weight, x.dtype)


@primitive()
def add_rms_norm_forward(
    residual: Tensor, branch: Tensor, weight: Tensor, eps: float, rate: float, keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The total, and the norm of that total as it was rounded."""
    total = dropout_add_forward(branch, residual, rate, keys)
    return total, rms_norm_forward(total, weight, eps)


def norm_gradient(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad_weight: Tensor,
    scale: Tensor | None = None,
    along: Tensor | None = None,
) -> Tensor:
    scale = inverse_rms(x, eps) if scale is None else scale[..., None]
    unit = x * scale
    weighted = upcast(grad) * weight
    grad_weight.add_((grad * unit).flatten(0, -2).sum(0))
    along = (weighted * unit).mean(-1) if along is None else along
    return scale * (weighted - unit * along[..., None])


@primitive("grad_weight")
def rms_norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad_weight: Tensor,
    scale: Tensor | None = None,
    along: Tensor | None = None,
) -> Tensor:
    """The gradient to x: that through the norm, plus `grad_total`, which came past it.

    With `scale` comes `along`, the whole row's mean of grad * weight * x * scale.
    """
    grad_x = norm_gradient(grad, x, weight, eps, grad_weight, scale, along)
    return (grad_x if grad_total is None else grad_x + grad_total).to(x.dtype).contiguous()


@primitive()
def layer_norm_forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return plain_layer_norm(x, weight, bias, eps).contiguous()


@primitive()
def add_layer_norm_forward(
    residual: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    rate: float,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor]:
    total = dropout_add_forward(branch, residual, rate, keys)
    return total, layer_norm_forward(total, weight, bias, eps)


@primitive("grad_weight", "grad_bias")
def layer_norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad_weight: Tensor,
    grad_bias: Tensor,
) -> Tensor:
    (unit, scale) = standardised(x, eps)
    weighted = upcast(grad) * weight
    grad_weight.add_((grad * unit).flatten(0, -2).sum(0))
    grad_bias.add_(upcast(grad).flatten(0, -2).sum(0))
    along = unit * (weighted * unit).mean(-1, keepdim=True)
    grad_x = scale * (weighted - weighted.mean(-1, keepdim=True) - along)
    return new_tensor(grad_x if grad_total is None else grad_x + grad_total, x.dtype)


# The ops


class _Norm(Function):
    """RMSNorm, or LayerNorm if there is a bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.buckets = (bucket_of(weight), bucket_of(bias))
        ctx.eps = eps
        if bias is None:
            return rms_norm_forward(x, weight, eps)
        return layer_norm_forward(x, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_norm_gradients(ctx, grad, None, *ctx.saved_tensors), None


def _norm_gradients(
    ctx: Any, grad: Tensor, grad_past: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    total, grad_weight = gradient_sum(ctx.buckets[0], weight)
    if bias is None:
        return rms_norm_backward(grad, grad_past, x, weight, ctx.eps, total), grad_weight, None
    bias_total, grad_bias = gradient_sum(ctx.buckets[1], bias)
    grad_x = layer_norm_backward(grad, grad_past, x, weight, ctx.eps, total, bias_total)
    return grad_x, grad_weight, grad_bias


@op(plain_rms_norm)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _Norm.apply(x, weight, None, eps)


@op(plain_layer_norm)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return _Norm.apply(x, weight, torch.zeros_like(weight) if bias is None else bias, eps)


class _SplitNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, mean: Callable[[Tensor], Tensor]) -> Tensor:
        scale = (mean(row_dots(x, x)) / len(weight) + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        ctx.bucket = bucket_of(weight)
        ctx.eps = eps
        ctx.mean = mean
        return rms_norm_forward(x, weight, eps, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        along = ctx.mean(row_dots(grad, x, weight)) * scale / len(weight)
        total, grad_weight = gradient_sum(ctx.bucket, weight)
        grad_x = rms_norm_backward(grad, None, x, weight, ctx.eps, total, scale, along)
        return grad_x, grad_weight, None, None


@op(plain_split_rms_norm)
def split_rms_norm(x: Tensor, weight: Tensor, eps: float, mean: Callable[[Tensor], Tensor]) -> Tensor:
    """RMSNorm of rows that lie in equal parts on several ranks, over which `mean` averages."""
    if torch.compiler.is_compiling():  # which fuses the plain form around the collective
        return plain_split_rms_norm(x, weight, eps, mean)
    return _SplitNorm.apply(x, weight, eps, mean)


class _ForkNorm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        return x.view_as(x), _Norm.forward(ctx, x, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, grad_past: Tensor, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        return *_norm_gradients(ctx, grad_normed, grad_past, *ctx.saved_tensors), None


def _fork(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling():  # which cannot trace a function that hands its input on
        return x, _Norm.apply(x, weight, bias, eps)
    return _ForkNorm.apply(x, weight, bias, eps)


@op(plain_fork_rms_norm)
def fork_rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """x and its norm. The gradient that comes back past the norm is then added inside the norm's kernel."""
    return _fork(x, weight, None, eps)


@op(plain_fork_layer_norm)
def fork_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _fork(x, weight, bias, eps)


class _AddNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        branch: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        rate: float,
        keys: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        if bias is None:
            x, normed = add_rms_norm_forward(residual, branch, weight, eps, rate, keys)
        else:
            x, normed = add_layer_norm_forward(residual, branch, weight, bias, eps, rate, keys)
        ctx.save_for_backward(x, weight, bias, keys)
        ctx.buckets = (bucket_of(weight), bucket_of(bias))
        ctx.eps = eps
        ctx.rate = rate
        return x, normed

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, keys = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = _norm_gradients(ctx, grad_normed, grad_total, x, weight, bias)
        grad_branch = grad_x if keys is None else dropout_add_forward(grad_x, None, ctx.rate, keys)
        return grad_x, grad_branch, grad_weight, grad_bias, None, None, None


@op(plain_add_rms_norm)
def add_rms_norm(
    residual: Tensor, branch: Tensor, weight: Tensor, eps: float, dropout: Dropout | None
) -> tuple[Tensor, Tensor]:
    """residual + dropout(branch), and its norm."""
    rate, keys = (0.0, None) if dropout is None else dropout
    return _AddNorm.apply(residual, branch, weight, None, eps, rate, keys)


@op(plain_add_layer_norm)
def add_layer_norm(
    residual: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, eps: float, dropout: Dropout | None
) -> tuple[Tensor, Tensor]:
    rate, keys = (0.0, None) if dropout is None else dropout
    return _AddNorm.apply(residual, branch, weight, bias, eps, rate, keys)


# Sample calls, on which a backend's kernels are checked


@samples("rms_norm_forward", "add_rms_norm_forward", "rms_norm_backward")
def _norms_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    width = make.width
    x = make.strided(rows, width)
    other = make.values(rows, width)
    grad = make.values(width, rows).T
    weight = make.values(width)
    keys = make.integers(-(2**63), 2**63 - 1, rows)
    yield "rms_norm_forward", x, weight, 0.1
    yield "add_rms_norm_forward", x, other, weight, 0.1, 0.0, None
    yield "add_rms_norm_forward", other, x, weight, 0.1, 0.3, keys
    yield "rms_norm_backward", grad, None, x, weight, 0.1, make.sums(width)
    yield "rms_norm_backward", grad, other, x, weight, 0.1, make.sums(width)


@samples("row_dots")
def _dots_samples(make: Samples) -> Iterator[Call]:
    a = make.strided(2, make.rows, make.width)
    b = make.values(2, make.rows, make.width)
    yield "row_dots", a, b
    yield "row_dots", b, a, make.values(make.width)


@samples("layer_norm_forward", "add_layer_norm_forward", "layer_norm_backward")
def _layer_norm_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    width = make.width
    x = make.strided(rows, width).add_(2)
    grad = make.values(width, rows).T
    weight = make.values(width)
    other = make.values(rows, width)
    bias = make.values(width)
    keys = make.integers(0, 2**63 - 1, rows)
    yield "layer_norm_forward", x, weight, bias, 0.1
    yield "add_layer_norm_forward", x, other, weight, bias, 0.1, 0.0, None
    yield "add_layer_norm_forward", other, x, weight, bias, 0.1, 0.3, keys
    for past in None, other:
        yield "layer_norm_backward", grad, past, x, weight, 0.1, make.sums(width), make.sums(width)


@samples("rms_norm_forward", "rms_norm_backward", options=True)
def _split_norm_samples(make: Samples) -> Iterator[Call]:
    scale, along = make.sums(2, make.rows)
    yield "rms_norm_forward", *make.calls("rms_norm_forward")[0], scale
    yield "rms_norm_backward", *make.calls("rms_norm_backward")[0], scale, along
