"""Dropout, the residual sum and RMSNorm or LayerNorm, in one pass over [tokens, width]."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import block_for, blocks, load_fp32, packed, program, span
from pretrain.kernels.ops.dropout import dropout_threshold

WIDEST = 2**15  # a norm holds whole rows in registers, and leaves wider ones to torch
_PARTIAL_SUMS = 512  # of the weight's gradient: one a program, added up afterwards in a fixed order


@functools.cache
def _tile(width: int) -> dict[str, int]:
    columns = block_for(width, WIDEST)
    return {"ROWS": max(2048 // columns, 1), "COLUMNS": columns, "num_warps": min(max(columns // 512, 4), 16)}


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _hash(keys, columns):
    """The 24 bits that `dropout_mask` compares."""
    low, high = keys.to(tl.uint32), (keys >> 32).to(tl.uint32)
    return (_mix(_mix(low ^ columns.to(tl.uint32)) ^ high) >> 8).to(tl.int32)


@triton.jit
def _inverse_rms(x, Scale, rows, tokens, width, eps):
    if Scale is None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps)
    else:
        scale = load_fp32(Scale + rows, rows < tokens)
    return scale


@triton.jit(do_not_specialize=["tokens", "threshold"])
def _forward(
    X, Residual, Keys, Weight, Bias, Scale, Total, Normed, tokens, width, threshold, boost, eps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns = span(program(0), ROWS)[:, None], span(program(1), COLUMNS)[None, :]
    at, inside = rows * width + columns, (rows < tokens) & (columns < width)
    x = load_fp32(X + at, inside)
    if Keys is not None:
        x = tl.where(_hash(tl.load(Keys + rows, rows < tokens), columns) >= threshold, x * boost, 0.0)
    if Residual is not None:
        x += load_fp32(Residual + at, inside)
    if Total is not None:
        rounded = x.to(Total.dtype.element_ty)  # backward will see this, so the norm must too
        tl.store(Total + at, rounded, inside)
        x = rounded.to(tl.float32)
    if Bias is not None:
        normed = _standardised(x, inside, width, eps)[0] * load_fp32(Weight + columns, columns < width)
        tl.store(Normed + at, normed + load_fp32(Bias + columns, columns < width), inside)
    elif Weight is not None:
        scale = _inverse_rms(x, Scale, rows, tokens, width, eps)
        tl.store(Normed + at, x * scale * load_fp32(Weight + columns, columns < width), inside)


def _add_and_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    rate: float,
    keys: Tensor | None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
) -> Any:
    width = x.shape[-1]
    tokens = x.shape[:-1].numel()
    tile = _tile(x.shape[-1])
    total = None if residual is None and weight is not None else x.new_empty(x.shape)
    normed = None if weight is None else x.new_empty(x.shape)
    grid = blocks(tokens, tile["ROWS"]), blocks(width, tile["COLUMNS"])
    dropout = dropout_threshold(rate), 1 / (1 - rate)
    _forward[grid](
        *packed(x, residual, keys, weight, bias, scale), total, normed, tokens, width, *dropout, eps, **tile
    )
    return total, normed


@TRITON.kernel
def dropout_add_forward(branch: Tensor, residual: Tensor | None, rate: float, keys: Tensor | None) -> Tensor:
    return _add_and_norm(branch, residual, None, 0.0, rate, keys)[0]


@triton.jit(do_not_specialize=["tokens"])
def _dots(A, B, Weight, Dots, tokens, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = span(program(0), ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * width + columns, (rows < tokens) & (columns < width)
    products = load_fp32(A + at, inside) * load_fp32(B + at, inside)
    if Weight is not None:
        products *= load_fp32(Weight + columns, columns < width)
    tl.store(Dots + rows, tl.sum(products, 1, keep_dims=True), rows < tokens)


@TRITON.kernel
def row_dots(a: Tensor, b: Tensor, weight: Tensor | None = None) -> Tensor:
    if (width := a.shape[-1]) > WIDEST:
        return NotImplemented
    dots = a.new_empty(a.shape[:-1], dtype=torch.float32)
    tile = _tile(width)
    _dots[(blocks(dots.numel(), tile["ROWS"]),)](*packed(a, b, weight), dots, dots.numel(), width, **tile)
    return dots


@TRITON.kernel
def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None) -> Tensor:
    if len(weight) > WIDEST:
        return NotImplemented
    return _add_and_norm(x, None, weight, eps, 0.0, None, None, scale)[1]


@TRITON.kernel
def add_rms_norm_forward(
    residual: Tensor, branch: Tensor, weight: Tensor, eps: float, rate: float, keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    return (
        NotImplemented if len(weight) > WIDEST else _add_and_norm(branch, residual, weight, eps, rate, keys)
    )


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    Grad, GradTotal, X, Weight, Scale, Along, GradX, Sums, tokens, width, eps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, COLUMNS)[None, :]
    weight = load_fp32(Weight + columns, columns < width)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        rows = span(tl.cast(block, tl.int64), ROWS)[:, None]
        at, inside = rows * width + columns, (rows < tokens) & (columns < width)
        x, grad = load_fp32(X + at, inside), load_fp32(Grad + at, inside)
        scale = _inverse_rms(x, Scale, rows, tokens, width, eps)
        unit, weighted = x * scale, grad * weight
        grad_weight += grad * unit
        if Along is None:
            along = tl.sum(weighted * unit, 1, keep_dims=True) / width
        else:
            along = load_fp32(Along + rows, rows < tokens)
        grad_x = scale * (weighted - unit * along)
        if GradTotal is not None:
            grad_x += load_fp32(GradTotal + at, inside)
        tl.store(GradX + at, grad_x, inside)
    tl.store(Sums + program(0) * width + columns, tl.sum(grad_weight, 0, keep_dims=True), columns < width)


@TRITON.kernel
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
    width = len(weight)
    tokens = x.shape[:-1].numel()
    tile = _tile(len(weight))
    if width > WIDEST:
        return NotImplemented
    programs = min(blocks(tokens, tile["ROWS"]), _PARTIAL_SUMS)
    grad_x = x.new_empty(x.shape)
    sums = x.new_empty(programs, width, dtype=torch.float32)
    inputs = packed(grad, grad_total, x, weight, scale, along)
    _backward[(programs,)](*inputs, grad_x, sums, tokens, width, eps, **tile)
    grad_weight.add_(sums.sum(0))
    return grad_x


@triton.jit
def _standardised(x, inside, width, eps):
    """Rows of mean 0 and variance 1, and the factor that gave them that variance."""
    centred = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / width + eps)
    return centred * scale, scale


@TRITON.kernel
def layer_norm_forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return NotImplemented if len(weight) > WIDEST else _add_and_norm(x, None, weight, eps, 0.0, None, bias)[1]


@TRITON.kernel
def add_layer_norm_forward(
    residual: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    rate: float,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if len(weight) > WIDEST:
        return NotImplemented
    return _add_and_norm(branch, residual, weight, eps, rate, keys, bias)


@triton.jit(do_not_specialize=["tokens"])
def _layer_backward(
    Grad, GradTotal, X, Weight, GradX, Sums, tokens, width, eps, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Sums is [programs, weight | bias]."""
    columns = tl.arange(0, COLUMNS)[None, :]
    weight = load_fp32(Weight + columns, columns < width)
    grad_weight, grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        rows = span(tl.cast(block, tl.int64), ROWS)[:, None]
        at, inside = rows * width + columns, (rows < tokens) & (columns < width)
        unit, scale = _standardised(load_fp32(X + at, inside), inside, width, eps)
        grad = load_fp32(Grad + at, inside)
        grad_weight += grad * unit
        grad_bias += grad
        weighted = grad * weight
        level, along = tl.sum(weighted, 1, keep_dims=True), tl.sum(weighted * unit, 1, keep_dims=True)
        grad_x = scale * (weighted - (level + unit * along) / width)
        if GradTotal is not None:
            grad_x += load_fp32(GradTotal + at, inside)
        tl.store(GradX + at, grad_x, inside)
    sums = Sums + program(0) * 2 * width + columns
    tl.store(sums, tl.sum(grad_weight, 0, keep_dims=True), columns < width)
    tl.store(sums + width, tl.sum(grad_bias, 0, keep_dims=True), columns < width)


@TRITON.kernel
def layer_norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad_weight: Tensor,
    grad_bias: Tensor,
) -> Tensor:
    width = len(weight)
    tokens = x.shape[:-1].numel()
    tile = _tile(len(weight))
    if width > WIDEST:
        return NotImplemented
    programs = min(blocks(tokens, tile["ROWS"]), _PARTIAL_SUMS)
    grad_x = x.new_empty(x.shape)
    sums = x.new_empty(programs, 2, width, dtype=torch.float32)
    _layer_backward[(programs,)](
        *packed(grad, grad_total, x, weight), grad_x, sums, tokens, width, eps, **tile
    )
    for total, part in zip((grad_weight, grad_bias), sums.sum(0), strict=True):
        total.add_(part)
    return grad_x
