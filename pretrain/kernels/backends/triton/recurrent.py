"""What lies around a recurrence: the short convolution before it, and the gated norm after it.

Both read their part of a joined projection where it lies.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import block_for, blocks, load_fp32, packed, program, span

_CONV_TILE = {"ROWS": 32, "COLUMNS": 128}
_PARTIAL_SUMS = 64  # of a weight's gradient, added up afterwards in a fixed order
_WIDEST = 2**14  # a norm holds whole groups in registers, and leaves wider ones to torch


def _table(x: Tensor) -> Tensor:
    """[tokens, features] with contiguous features, and a copy only if it must be."""
    return x if x.stride(1) == 1 else x.contiguous()


# The short convolution. Tokens are counted through all rows.


@triton.jit
def _earlier(Reach, rows, tokens, length):
    """How many earlier positions each token may see. -1 beyond the last token."""
    earlier = rows % length
    if Reach is not None:
        earlier = tl.minimum(earlier, tl.load(Reach + rows, rows < tokens, other=0))
    return tl.where(rows < tokens, earlier, -1)


@triton.jit
def _convolved(X, Taps, Bias, rows, columns, earlier, stride, channels, SIZE: tl.constexpr):
    inside = columns < channels
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    if Bias is not None:
        total += load_fp32(Bias + columns, inside)
    for steps in tl.static_range(SIZE):
        x = load_fp32(X + (rows - steps) * stride + columns, inside & (steps <= earlier))
        total += x * load_fp32(Taps + (SIZE - 1 - steps) * channels + columns, inside)
    return total


@triton.jit(do_not_specialize=["tokens", "length"])
def _conv(
    X, Taps, Bias, Reach, Y, tokens, length, stride, channels,
    SIZE: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns = span(program(0), ROWS)[:, None], span(program(1), COLUMNS)[None, :]
    earlier = _earlier(Reach, rows, tokens, length)
    total = _convolved(X, Taps, Bias, rows, columns, earlier, stride, channels, SIZE)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(Y + rows * channels + columns, total, (rows < tokens) & (columns < channels))


@TRITON.kernel
def short_conv_forward(
    x: Tensor, taps: Tensor, bias: Tensor | None, reach: Tensor | None, silu: bool
) -> Tensor:
    y = x.new_empty(x.shape)
    table = _table(x.flatten(0, 1))
    tokens, channels = table.shape
    grid = blocks(tokens, _CONV_TILE["ROWS"]), blocks(channels, _CONV_TILE["COLUMNS"])
    sizes = tokens, x.shape[1], table.stride(0), channels, len(taps)
    _conv[grid](table, *packed(taps, bias, reach), y, *sizes, silu, **_CONV_TILE)
    return y


@triton.jit(do_not_specialize=["tokens", "length"])
def _conv_sums(
    Grad, X, Taps, Bias, Reach, GradTotal, Sums, tokens, length, stride, channels,
    SIZE: tl.constexpr, PLACES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The gradients of the taps and the bias. With SiLU, GradTotal gets the gradient before it."""
    columns = span(program(1), COLUMNS)[None, :]
    places = tl.arange(0, PLACES)[:, None]
    sums = tl.zeros((PLACES, COLUMNS), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        rows = span(tl.cast(block, tl.int64), ROWS)[:, None]
        at, inside = rows * channels + columns, (rows < tokens) & (columns < channels)
        earlier = _earlier(Reach, rows, tokens, length)
        grad = load_fp32(Grad + at, inside)
        if GradTotal is not None:
            total = _convolved(X, Taps, Bias, rows, columns, earlier, stride, channels, SIZE)
            sigmoid = tl.sigmoid(total)
            grad *= sigmoid + total * sigmoid * (1 - sigmoid)
            tl.store(GradTotal + at, grad, inside)
        sums += tl.where(places == SIZE, tl.sum(grad, 0, keep_dims=True), 0.0)
        for steps in tl.static_range(SIZE):
            x = load_fp32(X + (rows - steps) * stride + columns, inside & (steps <= earlier))
            sums += tl.where(places == SIZE - 1 - steps, tl.sum(grad * x, 0, keep_dims=True), 0.0)
    own = Sums + (program(0) * (SIZE + 1) + places) * channels + columns
    tl.store(own, sums, (places <= SIZE) & (columns < channels))


@triton.jit(do_not_specialize=["tokens", "length"])
def _conv_transposed(
    GradTotal, Taps, Reach, GradX, tokens, length, channels,
    SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns = span(program(0), ROWS)[:, None], span(program(1), COLUMNS)[None, :]
    inside = columns < channels
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for steps in tl.static_range(SIZE):
        sees = steps <= _earlier(Reach, rows + steps, tokens, length)
        grad = load_fp32(GradTotal + (rows + steps) * channels + columns, inside & sees)
        total += grad * load_fp32(Taps + (SIZE - 1 - steps) * channels + columns, inside)
    tl.store(GradX + rows * channels + columns, total, (rows < tokens) & inside)


@TRITON.kernel
def short_conv_backward(
    grad: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None, reach: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor]:
    table = _table(x.flatten(0, 1))
    tokens, channels = table.shape
    size = len(taps)
    grad = grad.contiguous()
    tap_rows, biases, reaches = packed(taps, bias, reach)
    grid = blocks(tokens, _CONV_TILE["ROWS"]), blocks(channels, _CONV_TILE["COLUMNS"])
    sums = taps.new_empty(min(grid[0], _PARTIAL_SUMS), size + 1, channels)
    grad_total = torch.empty_like(grad) if silu else None
    sizes = tokens, x.shape[1], table.stride(0), channels, size, block_for(size + 1, 2**20)
    _conv_sums[len(sums), grid[1]](
        grad, table, tap_rows, biases, reaches, grad_total, sums, *sizes, **_CONV_TILE
    )
    grad_x = x.new_empty(x.shape)
    _conv_transposed[grid](
        grad_total if silu else grad,
        tap_rows,
        reaches,
        grad_x,
        tokens,
        x.shape[1],
        channels,
        size,
        **_CONV_TILE,
    )
    return grad_x, sums.sum(0)


# The gated norm. The grid's second axis is the group.


def _norm_tile(width: int) -> dict[str, int]:
    columns = block_for(width, _WIDEST)
    return {"ROWS": max(2048 // columns, 1), "COLUMNS": columns, "num_warps": min(max(columns // 512, 4), 16)}


@triton.jit
def _opened(x, gate, width, eps, GATING: tl.constexpr):
    """The gate's factor and its slope, and the norm's scale."""
    sigmoid = tl.sigmoid(gate)
    if GATING == "sigmoid":
        factor, slope = sigmoid, sigmoid * (1 - sigmoid)
    else:
        factor = gate * sigmoid
        slope = sigmoid + factor * (1 - sigmoid)
    if GATING == "silu_first":
        x *= factor
    return factor, slope, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps)


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm(
    X, Gate, Weight, Y, tokens, gate_stride, weight_stride, width, eps,
    GATING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns = span(program(0), ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (rows < tokens) & (columns < width)
    at = (rows * tl.num_programs(1) + program(1)) * width + columns
    x = load_fp32(X + at, inside)
    gate = load_fp32(Gate + rows * gate_stride + program(1) * width + columns, inside)
    factor, _, scale = _opened(x, gate, width, eps, GATING)
    weight = load_fp32(Weight + program(1) * weight_stride + columns, columns < width)
    tl.store(Y + at, x * factor * scale * weight, inside)


@TRITON.kernel
def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, gating: str) -> Any:
    tokens, groups, width = x.shape
    if width > _WIDEST:
        return NotImplemented
    y = x.new_empty(x.shape)
    gate = _table(gate.flatten(1))
    tile = _norm_tile(width)
    sizes = tokens, gate.stride(0), width * (weight.dim() > 1), width
    _gated_norm[blocks(tokens, tile["ROWS"]), groups](
        x.contiguous(), gate, weight.contiguous(), y, *sizes, eps, gating, **tile
    )
    return y


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm_backward(
    Grad, X, Gate, Weight, GradX, GradGate, Sums, tokens, gate_stride, weight_stride, width, eps,
    GATING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, COLUMNS)[None, :]
    weight = load_fp32(Weight + program(1) * weight_stride + columns, columns < width)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        rows = span(tl.cast(block, tl.int64), ROWS)[:, None]
        inside = (rows < tokens) & (columns < width)
        at = (rows * tl.num_programs(1) + program(1)) * width + columns
        x = load_fp32(X + at, inside)
        gate = load_fp32(Gate + rows * gate_stride + program(1) * width + columns, inside)
        factor, slope, scale = _opened(x, gate, width, eps, GATING)
        scaled, gated = load_fp32(Grad + at, inside) * scale, x * factor
        grad_weight += scaled * gated
        grad_gated = scaled * weight
        along = tl.sum(grad_gated * gated, 1, keep_dims=True) / width * scale * scale
        if GATING == "silu_first":
            grad_gated -= gated * along
            grad_x = grad_gated * factor
        else:
            grad_x = grad_gated * factor - x * along
        tl.store(GradX + at, grad_x, inside)
        tl.store(GradGate + at, grad_gated * x * slope, inside)
    own = Sums + (program(0) * tl.num_programs(1) + program(1)) * width + columns
    tl.store(own, tl.sum(grad_weight, 0, keep_dims=True), columns < width)


@TRITON.kernel
def gated_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gating: str
) -> Any:
    tokens, groups, width = x.shape
    if width > _WIDEST:
        return NotImplemented
    grads = x.new_empty(x.shape), x.new_empty(x.shape)
    gate = _table(gate.flatten(1))
    tile = _norm_tile(width)
    programs = min(blocks(tokens, tile["ROWS"]), max(_PARTIAL_SUMS, 512 // groups))
    sums = x.new_empty(programs, groups, width, dtype=torch.float32)
    sizes = tokens, gate.stride(0), width * (weight.dim() > 1), width
    _gated_norm_backward[programs, groups](
        *packed(grad, x), gate, weight.contiguous(), *grads, sums, *sizes, eps, gating, **tile
    )
    return *grads, sums.view(programs * groups * width // weight.numel(), *weight.shape).sum(0)
