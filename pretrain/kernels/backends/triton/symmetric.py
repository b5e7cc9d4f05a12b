"""Stacked symmetric products, from one triangle of tiles; and Newton-Schulz on them in fp16."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import (
    GRID_HEIGHT,
    blocks,
    dot,
    has_room,
    load_fp32,
    packed,
    program,
    span,
)
from pretrain.kernels.ops.newton_schulz import iterate_, triples

_LARGEST_MATRIX = 2**31 - 1  # offsets inside one matrix are 32-bit
_STEEPEST = 3.4445  # a step multiplies the Gram matrix's rounding by about a²


@functools.cache
def _tile(itemsize: int, roomy: bool) -> dict[str, int]:
    """A square of the result, and the step along the inner dimension."""
    side, step, warps, stages = (
        (64, 16, 4, 2) if itemsize > 2 else (128, 64, 4, 3) if roomy else (128, 32, 8, 2)
    )
    return {"SIDE": side, "STEP": step, "num_warps": warps, "num_stages": stages}


@triton.jit
def _triangle(tile):
    """The row and column of a lower triangle's tile. The square root may err upwards, and is then mended."""
    down = ((tl.sqrt(8.0 * tile + 1.0) - 1.0) * 0.5 + 1e-3).to(tl.int32)
    down -= (down * (down + 1) // 2 > tile).to(tl.int32)
    return down, tile - down * (down + 1) // 2


@triton.jit
def _symmetric(
    A, B, Add, Out, size, depth, alpha, beta, TALL: tl.constexpr, SIDE: tl.constexpr, STEP: tl.constexpr
):
    """A and B are both stacks of [size, depth], or of [depth, size] if TALL."""
    down, across = _triangle(tl.program_id(0))
    rows, columns = span(down, SIDE)[:, None], span(across, SIDE)[None, :]
    first, total = program(1) * size * depth, tl.zeros((SIDE, SIDE), tl.float32)
    for done in range(0, depth, STEP):
        inner = done + tl.arange(0, STEP)
        a = inner[None, :] * size + rows if TALL else rows * depth + inner[None, :]
        b = inner[:, None] * size + columns if TALL else columns * depth + inner[:, None]
        left = tl.load(A + first + a, (rows < size) & (inner[None, :] < depth), other=0.0)
        right = tl.load(B + first + b, (columns < size) & (inner[:, None] < depth), other=0.0)
        total = dot(left, right, total)
    start, inside = program(1) * size * size, (rows < size) & (columns < size)
    total *= alpha
    if Add is not None:
        total += beta * load_fp32(Add + start + rows * size + columns, inside)
    result = total.to(Out.dtype.element_ty)
    if across < down:
        tl.store(Out + start + rows * size + columns, result, inside)
        tl.store(Out + start + columns * size + rows, result, inside)
    else:  # Newton-Schulz magnifies any difference between the triangles, so this tile is mirrored too
        tl.store(Out + start + rows * size + columns, tl.where(rows >= columns, result, result.T), inside)


@TRITON.kernel
def symmetric_matmul(a: Tensor, b: Tensor, add: Tensor | None, alpha: float, beta: float) -> Tensor:
    count, size, depth = a.shape
    if count > GRID_HEIGHT or size * max(size, depth) > _LARGEST_MATRIX:
        return NotImplemented
    tall = not a.is_contiguous() and b.is_contiguous()
    tile = _tile(a.dtype.itemsize, has_room(a.device))
    inputs = packed(a.mT, b, add) if tall else packed(a, b.mT, add)
    out = a.new_empty(count, size, size)
    tiles = blocks(size, tile["SIDE"])
    grid = tiles * (tiles + 1) // 2, count
    _symmetric[grid](*inputs, out, size, depth, float(alpha), float(beta), tall, **tile)
    return out


@TRITON.kernel
def orthogonalize_(matrices: list[Tensor], coefficients: list[float], dtype: torch.dtype) -> Any:
    """Normalised matrices fit fp16, whose three more bits let five steps do with two Gram matrices.

    That takes products that are symmetric to the last bit. With others the error is larger than bf16's.
    """
    steps = triples(coefficients)
    gentle = len(steps) == 5 and all(a <= _STEEPEST for a, _, _ in steps)
    if dtype != torch.bfloat16 or not gentle or any(x.numel() > _LARGEST_MATRIX for x in matrices):
        return NotImplemented
    iterate_(matrices, [steps[:2], steps[2:]], dtype, torch.float16, symmetric_matmul)
