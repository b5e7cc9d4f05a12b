"""Products grouped by counts that stay on the device, on plain pointers: for any size, dtype and GPU."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import (
    GRID_HEIGHT,
    block_for,
    blocks,
    dot,
    has_room,
    load_fp32,
    packed,
    program,
    span,
)


def _tile(x: Tensor) -> dict[str, int]:
    """A square of the result, and the step along the inner dimension."""
    if x.dtype.itemsize > 2:
        return {"SIDE": 64, "STEP": 16, "num_warps": 4, "num_stages": 2}
    step, stages = (64, 3) if has_room(x.device) else (32, 2)
    step *= 2 // x.dtype.itemsize  # fp8 takes as many bytes
    return {"SIDE": 128, "STEP": step, "num_warps": 8, "num_stages": stages}


def counts_block(experts: int) -> int:
    """All models with up to 64 experts share their binaries with the start-up check."""
    return max(block_for(experts, 2**20), 64)


@triton.jit
def _corner(height, width):
    """This program's tile. Neighbours form bands of 8 tiles, so that they share their inputs in L2."""
    band, place = program(0) // (8 * width), program(0) % (8 * width)
    rows = tl.minimum(height - 8 * band, 8)
    return 8 * band + place % rows, place // rows


@triton.jit
def _add_product(left, right, total, STEP: tl.constexpr):
    """An H100 sums fp8 products with few bits, so each step's sum is added in fp32."""
    if left.dtype.is_fp8():
        return tl.dot(left, right, total, max_num_imprecise_acc=STEP)
    else:
        return dot(left, right, total)


@triton.jit
def _product(
    A, a_strides, B, b_strides, rows, row_end, columns, column_end, depth, total, STEP: tl.constexpr
):
    """total + A[rows, :depth] @ B[:depth, columns], where rows is [n, 1] and columns [1, n]."""
    inner, step = tl.arange(0, STEP), tl.cast(STEP, tl.int64)
    a = A + rows * a_strides[0] + inner[None, :].to(tl.int64) * a_strides[1]
    b = B + inner[:, None].to(tl.int64) * b_strides[0] + columns * b_strides[1]
    for done in range(0, depth, STEP):
        left = tl.load(a, (rows < row_end) & (inner[None, :] < depth - done), other=0.0)
        right = tl.load(b, (inner[:, None] < depth - done) & (columns < column_end), other=0.0)
        total = _add_product(left, right, total, STEP)
        a += step * a_strides[1]
        b += step * b_strides[0]
    return total


@triton.jit
def _counts(Counts, experts, EXPERTS: tl.constexpr):
    index = tl.arange(0, EXPERTS)
    return index, tl.load(Counts + index, index < experts, other=0).to(tl.int64)


@triton.jit
def _rows_of(expert, index, counts):
    return tl.sum(tl.where(index < expert, counts, 0)), tl.sum(tl.where(index <= expert, counts, 0))


@triton.jit(do_not_specialize=["experts", "parts", "height"])
def _grouped(
    X, x_strides, Weight, expert_stride, strides, Counts, Scale, Bias, Out,
    experts, parts, height, depth, width,
    BACKWARD: tl.constexpr, EXPERTS: tl.constexpr, SIDE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Each matrix is [depth, width]. Forward puts the parts' matmuls side by side; backward adds them."""
    each = tl.cdiv(width, SIDE)
    down, across = _corner(height, each if BACKWARD else parts * each)
    index, counts = _counts(Counts, experts, EXPERTS)
    tiles = tl.cdiv(counts, SIDE)
    earlier = tl.cumsum(tiles, 0) <= down
    expert = tl.sum(earlier.to(tl.int64))
    if expert < experts:
        start, end = _rows_of(expert, index, counts)
        rows = start + span(down - tl.sum(tl.where(earlier, tiles, 0)), SIDE)[:, None]
        columns, total = span(across % each, SIDE)[None, :], tl.zeros((SIDE, SIDE), tl.float32)
        if BACKWARD:
            for part in range(parts):
                x = X + tl.cast(part, tl.int64) * depth * x_strides[1]
                matrix = Weight + (part * experts + expert) * expert_stride
                total = _product(x, x_strides, matrix, strides, rows, end, columns, width, depth, total, STEP)
            out = Out + rows * width
        else:
            matrix = Weight + (across // each * experts + expert) * expert_stride
            total = _product(X, x_strides, matrix, strides, rows, end, columns, width, depth, total, STEP)
            out = Out + (rows * parts + across // each) * width
        if Scale is not None:
            total *= tl.load(Scale)
        if Bias is not None:  # only forward has one
            total += load_fp32(Bias + (expert * parts + across // each) * width + columns, columns < width)
        tl.store(out + columns, total, (rows < end) & (columns < width))


@TRITON.kernel
def grouped_matmul(
    x: Tensor, weight: Tensor, counts: Tensor, backward: bool, bias: Tensor | None = None
) -> Tensor:
    parts = weight.shape[0] // counts.shape[0]
    out = x.new_empty(x.shape[0], weight.shape[2] if backward else parts * weight.shape[1])
    scaled_grouped_matmul_(out, x, weight, None, counts, backward, bias)
    return out


@TRITON.kernel
def scaled_grouped_matmul_(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    counts: Tensor,
    backward: bool,
    bias: Tensor | None = None,
) -> None:
    matrices = weight if backward else weight.mT
    experts = counts.shape[0]
    tile = _tile(x)
    (_, depth, width) = matrices.shape
    strides = matrices.stride()
    parts = weight.shape[0] // experts
    outputs = 1 if backward else parts
    # The host never learns the counts, so it allows each expert one tile that is partly empty.
    height = x.shape[0] // tile["SIDE"] + experts
    _grouped[(height * outputs * blocks(width, tile["SIDE"]),)](
        x, x.stride(), weight, strides[0], strides[1:], *packed(counts, scale, bias), out,
        experts, parts, height, depth, width, backward, counts_block(experts), **tile,
    )  # fmt: skip


@triton.jit
def _add_tile(Total, tile, rows, height, columns, width, has_rows):
    """To this program's matrix. In one chunk of an all-to-all most experts have no rows, and move nothing."""
    sums = Total + (program(1) * height + rows) * width + columns
    inside = (rows < height) & (columns < width) & has_rows
    tl.store(sums, load_fp32(sums, inside) + tile, inside)


@triton.jit(do_not_specialize=["experts"])
def _grouped_gradient(
    Total, Grad, grad_strides, X, x_strides, Counts, experts, height, width,
    EXPERTS: tl.constexpr, SIDE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    down, across = _corner(tl.cdiv(height, SIDE), tl.cdiv(width, SIDE))
    index, counts = _counts(Counts, experts, EXPERTS)
    start, end = _rows_of(program(1) % experts, index, counts)
    rows, columns = span(down, SIDE)[:, None], span(across, SIDE)[None, :]
    grad = Grad + program(1) // experts * height * grad_strides[0] + start * grad_strides[1]
    x, depth, total = X + start * x_strides[0], (end - start).to(tl.int32), tl.zeros((SIDE, SIDE), tl.float32)
    total = _product(grad, grad_strides, x, x_strides, rows, height, columns, width, depth, total, STEP)
    _add_tile(Total, total, rows, height, columns, width, start < end)


@TRITON.kernel
def grouped_weight_gradient_(grad_weight: Tensor, grad: Tensor, x: Tensor, counts: Tensor) -> Any:
    (matrices, height, width) = grad_weight.shape
    experts = counts.shape[0]
    tile = _tile(x)
    if matrices > GRID_HEIGHT:
        return NotImplemented
    _grouped_gradient[blocks(height, tile["SIDE"]) * blocks(width, tile["SIDE"]), matrices](
        grad_weight, grad, grad.stride()[::-1], x, x.stride(), *packed(counts),
        experts, height, width, counts_block(experts), **tile,
    )  # fmt: skip


@triton.jit
def _edge(
    grad, grad_stride, is_row, x, x_stride, is_column, first, start, end, size, total, STEP: tl.constexpr
):
    """Adds the step from row `first`, of which only the rows from `start` to `end` are this expert's."""
    inner = first + tl.arange(0, STEP)
    left = tl.load(grad + inner[None, :] * grad_stride, is_row & (inner[None, :] < size), other=0.0)
    right = tl.load(x + inner[:, None] * x_stride, (inner[:, None] < size) & is_column, other=0.0)
    is_own = (inner[None, :] >= start) & (inner[None, :] < end)
    bits = tl.where(is_own, left.to(tl.uint8, bitcast=True), 0).to(tl.uint8)
    return _add_product(bits.to(left.dtype, bitcast=True), right, total, STEP)


@triton.jit(do_not_specialize=["experts"])
def _scaled_gradient(
    Total, Grad, grad_strides, X, x_strides, Scale, Counts, experts, height, width, size,
    EXPERTS: tl.constexpr, SIDE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The summed axis is the contiguous one here, so steps begin at multiples of STEP, to load in vectors."""
    down, across = _corner(tl.cdiv(height, SIDE), tl.cdiv(width, SIDE))
    index, counts = _counts(Counts, experts, EXPERTS)
    start, end = _rows_of(program(1) % experts, index, counts)
    rows, columns = span(down, SIDE)[:, None], span(across, SIDE)[None, :]
    grad = Grad + program(1) // experts * height * grad_strides[0]
    whole_start = tl.cdiv(start, STEP) * STEP
    whole_end = end // STEP * STEP

    depth = (whole_end - whole_start).to(tl.int32)
    total = _product(
        grad + whole_start * grad_strides[1], grad_strides, X + whole_start * x_strides[0], x_strides,
        rows, height, columns, width, depth, tl.zeros((SIDE, SIDE), tl.float32), STEP,
    )  # fmt: skip
    left, right = grad + rows * grad_strides[0], X + columns * x_strides[1]
    if start < whole_start:
        total = _edge(
            left, grad_strides[1], rows < height, right, x_strides[0], columns < width,
            whole_start - STEP, start, end, size, total, STEP,
        )  # fmt: skip
    if (whole_start <= whole_end) & (whole_end < end):
        total = _edge(
            left, grad_strides[1], rows < height, right, x_strides[0], columns < width,
            whole_end, start, end, size, total, STEP,
        )  # fmt: skip
    _add_tile(Total, total * tl.load(Scale), rows, height, columns, width, start < end)


@TRITON.kernel
def scaled_grouped_weight_gradient_(
    grad_weight: Tensor, grad: Tensor, x: Tensor, scale: Tensor, counts: Tensor
) -> Any:
    (matrices, height, width) = grad_weight.shape
    experts = counts.shape[0]
    tile = _tile(x)
    if matrices > GRID_HEIGHT:
        return NotImplemented
    _scaled_gradient[blocks(height, tile["SIDE"]) * blocks(width, tile["SIDE"]), matrices](
        grad_weight, grad, grad.stride()[::-1], x, x.stride(), scale, *packed(counts),
        experts, height, width, len(x), counts_block(experts), **tile,
    )  # fmt: skip
