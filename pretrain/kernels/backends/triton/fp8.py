"""The casts of fp8 training, from sm_89 on. Their one atomic adds whole numbers, so it repeats."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import GRID_HEIGHT, blocks, load_fp32, magnitude, program, span
from pretrain.kernels.ops import fp8

_MAXIMA = tl.constexpr(fp8.MAXIMA)
_SMALLEST = tl.constexpr(fp8.SMALLEST)
_SIDE = 128


@triton.jit
def _largest(X, Maxima, Rows, size, width, BLOCK: tl.constexpr):
    if Rows is not None:
        size = tl.load(Rows) * width
    largest = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        at = span(tl.cast(block, tl.int64), BLOCK)
        largest = tl.maximum(largest, magnitude(load_fp32(X + at, at < size)))
    tl.store(Maxima + tl.program_id(0), tl.max(largest))


@triton.jit
def _power_of_two(exponent):
    return ((127 + exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _quantize(
    X, Maxima, Plain, Transposed, Scale, Counts, Rows, height, width, padded_height, padded_width,
    TOP_BITS: tl.constexpr, LEAST: tl.constexpr, SIDE: tl.constexpr,
):  # fmt: skip
    """Both layouts in one pass. A value of at most LEAST rounds to 0."""
    if Rows is not None:
        height = tl.load(Rows)
    largest = tl.maximum(tl.max(tl.load(Maxima + tl.arange(0, _MAXIMA))), _SMALLEST)
    exponent = (TOP_BITS - largest.to(tl.int32, bitcast=True)) >> 23
    rows, columns = span(program(1), SIDE)[:, None], span(program(0), SIDE)[None, :]
    x = load_fp32(X + rows * width + columns, (rows < height) & (columns < width))
    scaled, inside = x * _power_of_two(exponent), (rows < padded_height) & (columns < padded_width)
    cast = scaled.to(Plain.dtype.element_ty)
    tl.store(Plain + rows * padded_width + columns, cast, inside)
    tl.store(Transposed + columns * padded_height + rows, cast, inside)
    lost = tl.sum(((x != 0) & (tl.abs(scaled) <= LEAST)).to(tl.int32))
    if lost > 0:
        tl.atomic_add(Counts, lost.to(tl.float64), sem="relaxed")
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(Scale, tl.where(largest == float("inf"), float("nan"), _power_of_two(-exponent)))
        tl.store(Counts + 1, tl.load(Counts + 1) + tl.cast(height, tl.float64) * width)


def _limits(dtype: torch.dtype) -> tuple[int, float]:
    info = torch.finfo(dtype)
    return int(torch.tensor(info.max, device="cpu").view(torch.int32)), info.smallest_normal * info.eps / 2


_LIMITS = {gradient: _limits(fp8.fp8_dtype(gradient)) for gradient in (False, True)}


@TRITON.kernel
def quantize(
    x: Tensor, maxima: Tensor | None, gradient: bool, counts: Tensor, rows: Tensor | None = None
) -> Any:
    (height, width) = x.shape
    x = x.contiguous()
    if not x.numel() or blocks(height, _SIDE) > GRID_HEIGHT:
        return NotImplemented
    if maxima is None:
        maxima = x.new_empty(fp8.MAXIMA, dtype=torch.float32)
        _largest[(fp8.MAXIMA,)](x, maxima, rows, x.numel(), width, 8192, num_warps=8)
    casts = fp8.empty_casts(x, maxima, gradient, counts)
    _quantize[blocks(width, _SIDE), blocks(height, _SIDE)](
        x,
        maxima,
        *casts,
        counts,
        rows,
        height,
        width,
        *casts[0].shape,
        *_LIMITS[gradient],
        _SIDE,
        num_warps=8,
    )
    return casts
