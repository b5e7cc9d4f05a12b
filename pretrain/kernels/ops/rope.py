"""QK-norm and RoPE, alone or on the joined projection of queries, keys and values."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pretrain.kernels.gradients import Function, bucket_of, gradient_sum
from pretrain.kernels.ops.norms import norm_gradient, plain_rms_norm
from pretrain.kernels.precision import upcast
from pretrain.kernels.registry import Call, no_result, op, primitive
from pretrain.kernels.samples import Samples, samples

Norms = tuple[Tensor, Tensor] | tuple[None, None]  # the weights of the queries' norm and the keys'


# The reference, differentiated by autograd


def plain_norm_rope(
    x: Tensor, weight: Tensor | None, eps: float, cos: Tensor | None, sin: Tensor | None
) -> Tensor:
    y = upcast(x) if weight is None else plain_rms_norm(upcast(x), weight, eps)
    if cos is not None and sin is not None:
        half = cos.shape[-1]
        cos = cos[:, None]
        sin = sin[:, None]
        left, right, rest = y.split([half, half, y.shape[-1] - 2 * half], -1)
        y = torch.cat([left * cos - right * sin, right * cos + left * sin, rest], -1)
    return y.to(x.dtype)


# The primitives. `out` and `grad_x` are [batch, tokens, heads, size], and may be some heads of a joined
# projection: a token's heads are contiguous, and all the tokens are evenly spaced. `out` may be `x` itself.
# `rotary` is given where the tables cover only that many features of a head.


@primitive("out", fake=no_result)
def norm_rope_forward_(
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    cos: Tensor | None,
    sin: Tensor | None,
    rotary: int | None = None,
) -> None:
    out.copy_(plain_norm_rope(x, weight, eps, cos, sin))


@primitive("grad_x", "grad_weight", fake=no_result)
def norm_rope_backward_(
    grad_x: Tensor,
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    eps: float,
    cos: Tensor | None,
    sin: Tensor | None,
    grad_weight: Tensor,
    rotary: int | None = None,
) -> None:
    """`x` and `weight` are given together. Without them, `grad_weight` is empty."""
    turned = plain_norm_rope(upcast(grad), None, eps, cos, None if sin is None else -sin)
    if x is not None and weight is not None:
        turned = norm_gradient(turned, x, weight, eps, grad_weight)
    grad_x.copy_(turned)


# The ops


def _rotary(x: Tensor, cos: Tensor | None) -> int | None:
    """The features of a head that turn, unless all do."""
    if cos is None or 2 * cos.shape[-1] == x.shape[-1]:
        return None
    if not 0 < 2 * cos.shape[-1] < x.shape[-1]:
        raise ValueError(f"RoPE's tables have {cos.shape[-1]} angles, for heads of {x.shape[-1]} features.")
    return 2 * cos.shape[-1]


def _rotated(x: Tensor, weight: Tensor | None, eps: float, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    norm_rope_forward_(out, x, weight, eps, cos, sin, _rotary(x, cos))
    return out


def _rotate_back_(
    grad_x: Tensor, grad: Tensor, x: Tensor | None, weight: Tensor | None, bucket: Tensor | None, *rope: Any
) -> Tensor | None:
    """Fills `grad_x`, and returns what autograd needs of the weight's gradient. `rope`: eps, cos, sin."""
    # Inductor fails on None for an argument that is written to.
    total, grad_weight = (grad.new_empty(0), None) if weight is None else gradient_sum(bucket, weight)
    eps, cos, sin = rope
    norm_rope_backward_(grad_x, grad, x, weight, eps, cos, sin, total, _rotary(grad, cos))
    return grad_weight


class _NormRope(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, cos: Tensor | None, sin: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(None if weight is None else x, weight, cos, sin)
        ctx.bucket = bucket_of(weight)
        ctx.eps = eps
        return _rotated(x, weight, eps, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, cos, sin) = ctx.saved_tensors
        grad_x = grad.new_empty(grad.shape)
        grad_weight = _rotate_back_(grad_x, grad, x, weight, ctx.bucket, ctx.eps, cos, sin)
        return grad_x, grad_weight, None, None, None


@op(plain_norm_rope)
def norm_rope(x: Tensor, weight: Tensor | None, eps: float, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    """QK-norm, then RoPE, each optional. x is [batch, tokens, heads, size]; cos, sin [tokens, r / 2].

    The first r features of a head turn, as two halves. The norm covers them all.
    """
    return x if weight is None and cos is None else _NormRope.apply(x, weight, eps, cos, sin)


class _SplitHeads(Function):
    """Without norms it turns queries and keys where they lie. Backward writes one joined gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        shape: tuple[int, int, int, int],
        key_heads: int,
        query_norm: Tensor | None,
        key_norm: Tensor | None,
        eps: float,
        cos: Tensor | None,
        sin: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.heads = (shape[2], key_heads, key_heads)
        ctx.eps = eps
        ctx.buckets = bucket_of(query_norm), bucket_of(key_norm)
        by_head = qkv.view(shape[0], shape[1], sum(ctx.heads), shape[3])
        if query_norm is None:
            ctx.save_for_backward(None, None, None, None, cos, sin)
            if cos is not None:
                turned = by_head[:, :, : shape[2] + key_heads]
                norm_rope_forward_(turned, turned, None, eps, cos, sin, _rotary(turned, cos))
            return by_head.split_with_sizes(ctx.heads, 2)
        q, k, v = by_head.split_with_sizes(ctx.heads, 2)
        ctx.save_for_backward(q, query_norm, k, key_norm, cos, sin)
        return _rotated(q, query_norm, eps, cos, sin), _rotated(k, key_norm, eps, cos, sin), v

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        q, query_norm, k, key_norm, cos, sin = ctx.saved_tensors
        batch, tokens, _, size = grad_q.shape
        whole = grad_q.new_empty(batch, tokens, sum(ctx.heads), size)
        to_q, to_k, to_v = whole.split_with_sizes(ctx.heads, 2)
        to_v.copy_(grad_v)
        grad_norms = (
            _rotate_back_(to_q, grad_q, q, query_norm, ctx.buckets[0], ctx.eps, cos, sin),
            _rotate_back_(to_k, grad_k, k, key_norm, ctx.buckets[1], ctx.eps, cos, sin),
        )
        return whole.view(batch * tokens, sum(ctx.heads) * size), None, None, *grad_norms, None, None, None


def _split_by_autograd(
    qkv: Tensor,
    shape: tuple[int, int, int, int],
    key_heads: int,
    norms: Norms,
    eps: float,
    cos: Tensor | None,
    sin: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.view(shape[0], shape[1], -1, shape[3]).split([shape[2], key_heads, key_heads], 2)
    return norm_rope(q, norms[0], eps, cos, sin), norm_rope(k, norms[1], eps, cos, sin), v


@op(_split_by_autograd)
def split_heads(
    qkv: Tensor,
    shape: tuple[int, int, int, int],
    key_heads: int,
    norms: Norms,
    eps: float,
    cos: Tensor | None,
    sin: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """[tokens, query | key | value] -> q of `shape`, k and v, with `norm_rope` on q and k. Uses up qkv."""
    if torch.compiler.is_compiling() or (norms[0] is None and cos is None):
        return _split_by_autograd(qkv, shape, key_heads, norms, eps, cos, sin)
    return _SplitHeads.apply(qkv, shape, key_heads, *norms, eps, cos, sin)


# Sample calls, on which a backend's kernels are checked


@samples("norm_rope_forward_", "norm_rope_backward_")
def _rope_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    half = make.width // 4 + (not make.aligned)
    x = make.strided(2, rows, 3, 2 * half)
    grad = make.values(2, 3, rows, 2 * half).transpose(1, 2)
    weight = make.values(2 * half)
    angles = make.sums(rows, half)
    rope = angles.cos(), angles.sin()

    def some_heads() -> Tensor:
        return make.values(2, rows, 5, 2 * half)[:, :, 1:4]

    in_place = some_heads()
    yield "norm_rope_forward_", in_place, in_place, None, 0.1, *rope
    yield "norm_rope_forward_", make.values(*x.shape), x, None, 0.1, *rope
    yield "norm_rope_backward_", some_heads(), grad, None, None, 0.1, *rope, make.sums(0)
    for turn in rope, (None, None):
        yield "norm_rope_forward_", make.values(*x.shape), some_heads(), weight, 0.1, *turn
        yield (
            "norm_rope_backward_",
            some_heads(),
            grad,
            some_heads(),
            weight,
            0.1,
            *turn,
            make.sums(2 * half),
        )


@samples("norm_rope_forward_", "norm_rope_backward_", options=True)
def _partial_rope_samples(make: Samples) -> Iterator[Call]:
    pairs = make.width // 8
    for name, cos_at in ("norm_rope_forward_", 4), ("norm_rope_backward_", 5):
        for call in make.calls(name):
            if pairs and call[cos_at] is not None:
                tables = [table[:, :pairs].contiguous() for table in call[cos_at : cos_at + 2]]
                yield name, *call[:cos_at], *tables, *call[cos_at + 2 :], 2 * pairs
