"""RoPE, alone or after QK-norm in the same pass. A program holds some heads as their left and right halves.

A tensor's `spacing` counts the heads from one token to the next: in a joined projection, more than its own.
Of a head's HALF pairs of features, the first TURNED turn. The rest are paired too, at an angle of 0.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.strides import head_spacing, spaced
from pretrain.kernels.backends.triton import TRITON, norms
from pretrain.kernels.backends.triton.tiles import block_for, blocks, load_fp32, packed, program, span

_PARTIAL_SUMS = 2048


@functools.cache
def _tile(heads: int, size: int, rotary: int | None) -> tuple[int, dict[str, int]]:
    """The programs that share a token's heads, and the tile of each."""
    pairs = block_for(size // 2, norms.WIDEST)
    some = block_for(heads, max(1024 // pairs, 1))
    return blocks(heads, some), {
        "HALF": size // 2,
        "TURNED": (rotary or size) // 2,
        "HEADS": some,
        "PAIRS": pairs,
    }


@triton.jit
def _columns(pair, HALF: tl.constexpr, TURNED: tl.constexpr):
    """Each pair's left feature, and how far on its right one lies."""
    if TURNED == HALF:
        return pair, HALF
    else:
        return pair + tl.where(pair < TURNED, 0, TURNED), tl.where(pair < TURNED, TURNED, HALF - TURNED)


@triton.jit
def _halves(pointers, inside, apart):
    return load_fp32(pointers, inside), load_fp32(pointers + apart, inside)


@triton.jit
def _angles(Cos, Sin, position, pair, inside, HALF: tl.constexpr, TURNED: tl.constexpr):
    angle = position * TURNED + pair
    if TURNED == HALF:
        return load_fp32(Cos + angle, inside), load_fp32(Sin + angle, inside)
    else:
        turns = inside & (pair < TURNED)
        return tl.load(Cos + angle, turns, other=1.0).to(tl.float32), load_fp32(Sin + angle, turns)


@triton.jit
def _mean(x, HALF: tl.constexpr):
    """Over a head, given the sum of its halves."""
    return tl.sum(x, 1, keep_dims=True) / (2 * HALF)


@triton.jit
def _at(token, spacing, head, column, HALF: tl.constexpr):
    return (token * spacing + head) * (2 * HALF) + column


@triton.jit(do_not_specialize=["x_spacing", "out_spacing", "count", "length"])
def _rotate(
    X, x_spacing, Out, out_spacing, Cos, Sin, sign, count, length,
    HEADS: tl.constexpr, HALF: tl.constexpr, TURNED: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """With no norm, a program takes the next BLOCK of all `count` heads, whichever tokens they belong to."""
    each, pair = span(program(0), BLOCK)[:, None], tl.arange(0, PAIRS)[None, :]
    token, head, inside = each // HEADS, each % HEADS, (each < count) & (pair < HALF)
    column, apart = _columns(pair, HALF, TURNED)
    left, right = _halves(X + _at(token, x_spacing, head, column, HALF), inside, apart)
    out = Out + _at(token, out_spacing, head, column, HALF)
    cos, sin = _angles(Cos, Sin, token % length, pair, inside, HALF, TURNED)
    sin = sign * sin
    tl.store(out, left * cos - right * sin, inside)
    tl.store(out + apart, right * cos + left * sin, inside)


def _turn_(out: Tensor, spacing: int, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> None:
    batch, length, heads, size = x.shape
    count = batch * length * heads
    pairs = block_for(size // 2, norms.WIDEST)
    block = max(1024 // pairs, 1)
    tile = heads, size // 2, cos.shape[1], pairs, block
    _rotate[(blocks(count, block),)](*spaced(x), out, spacing, *packed(cos, sin), sign, count, length, *tile)


def _has_halves(size: int) -> bool:
    return size % 2 == 0 and 0 < size <= norms.WIDEST


@triton.jit(do_not_specialize=["x_spacing", "out_spacing", "length", "heads"])
def _forward(
    X, x_spacing, Out, out_spacing, Weight, Cos, Sin, length, heads, eps,
    HALF: tl.constexpr, TURNED: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    token, head, pair = program(0), span(program(1), HEADS)[:, None], tl.arange(0, PAIRS)[None, :]
    inside = (head < heads) & (pair < HALF)
    column, apart = _columns(pair, HALF, TURNED)
    left, right = _halves(X + _at(token, x_spacing, head, column, HALF), inside, apart)
    scale = tl.rsqrt(_mean(left * left + right * right, HALF) + eps)
    left_weight, right_weight = _halves(Weight + column, pair < HALF, apart)
    left, right = left * scale * left_weight, right * scale * right_weight
    if Cos is not None:
        cos, sin = _angles(Cos, Sin, token % length, pair, pair < HALF, HALF, TURNED)
        left, right = left * cos - right * sin, right * cos + left * sin
    out = Out + _at(token, out_spacing, head, column, HALF)
    tl.store(out, left, inside)
    tl.store(out + apart, right, inside)


@TRITON.kernel
def norm_rope_forward_(
    out: Tensor, x: Tensor, weight: Tensor | None, eps: float, cos: Any, sin: Any, rotary: int | None = None
) -> Any:
    (batch, length, heads, size) = x.shape
    spacing = head_spacing(out)
    if not (spacing and _has_halves(size)) or (weight is None and cos is None):
        return NotImplemented
    if weight is None:
        return _turn_(out, spacing, x, cos, sin, 1.0)
    (parts, tile) = _tile(heads, size, rotary)
    given = packed(weight, cos, sin)
    _forward[batch * length, parts](*spaced(x), out, spacing, *given, length, heads, eps, **tile)


@triton.jit(do_not_specialize=["grad_spacing", "x_spacing", "out_spacing", "tokens", "length", "heads"])
def _backward(
    Grad, grad_spacing, X, x_spacing, GradX, out_spacing, Weight, Cos, Sin, Sums, tokens, length, heads, eps,
    HALF: tl.constexpr, TURNED: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    head, pair = span(program(1), HEADS)[:, None], tl.arange(0, PAIRS)[None, :]
    inside = (head < heads) & (pair < HALF)
    column, apart = _columns(pair, HALF, TURNED)
    left_sum, right_sum = tl.zeros((HEADS, PAIRS), tl.float32), tl.zeros((HEADS, PAIRS), tl.float32)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        left, right = _halves(Grad + _at(token, grad_spacing, head, column, HALF), inside, apart)
        if Cos is not None:
            cos, sin = _angles(Cos, Sin, tl.cast(index % length, tl.int64), pair, pair < HALF, HALF, TURNED)
            left, right = left * cos + right * sin, right * cos - left * sin
        left_x, right_x = _halves(X + _at(token, x_spacing, head, column, HALF), inside, apart)
        scale = tl.rsqrt(_mean(left_x * left_x + right_x * right_x, HALF) + eps)
        left_x, right_x = left_x * scale, right_x * scale
        left_sum, right_sum = left_sum + left * left_x, right_sum + right * right_x
        left_weight, right_weight = _halves(Weight + column, pair < HALF, apart)
        left, right = left * left_weight, right * right_weight
        along = _mean(left * left_x + right * right_x, HALF)
        out = GradX + _at(token, out_spacing, head, column, HALF)
        tl.store(out, scale * (left - left_x * along), inside)
        tl.store(out + apart, scale * (right - right_x * along), inside)
    sums = Sums + (program(0) * tl.num_programs(1) + program(1)) * 2 * HALF + column
    tl.store(sums, tl.sum(left_sum, 0, keep_dims=True), pair < HALF)
    tl.store(sums + apart, tl.sum(right_sum, 0, keep_dims=True), pair < HALF)


@TRITON.kernel
def norm_rope_backward_(
    grad_x: Tensor,
    grad: Tensor,
    x: Any,
    weight: Any,
    eps: float,
    cos: Any,
    sin: Any,
    grad_weight: Tensor,
    rotary: int | None = None,
) -> Any:
    (batch, length, heads, size) = grad.shape
    spacing = head_spacing(grad_x)
    if not (spacing and _has_halves(size)) or (weight is None and cos is None):
        return NotImplemented
    if weight is None:
        return _turn_(grad_x, spacing, grad, cos, sin, -1.0)
    (parts, tile) = _tile(heads, size, rotary)
    programs = min(batch * length, _PARTIAL_SUMS)
    sums = grad.new_empty(programs * parts, size, dtype=torch.float32)
    tensors = *spaced(grad), *spaced(x), grad_x, spacing, *packed(weight, cos, sin), sums
    _backward[programs, parts](*tensors, batch * length, length, heads, eps, **tile)
    grad_weight.add_(sums.sum(0))
