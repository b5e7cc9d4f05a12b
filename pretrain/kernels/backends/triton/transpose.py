"""A transpose by tiles, whose reads and writes are both coalesced. torch's own copy strides one of them."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import GRID_HEIGHT, blocks, program, span

_SIDE = 128


@triton.jit
def _transpose(Matrix, Transposed, height, width, SIDE: tl.constexpr):
    rows = span(program(1), SIDE)[:, None]
    columns = span(program(0), SIDE)[None, :]
    inside = (rows < height) & (columns < width)
    tile = tl.load(Matrix + rows * width + columns, inside)
    tl.store(Transposed + columns * height + rows, tile, inside)


@TRITON.kernel
def transpose_bytes(matrix: Tensor) -> Any:
    height, width = matrix.shape
    if blocks(height, _SIDE) > GRID_HEIGHT:
        return NotImplemented
    transposed = matrix.new_empty(width, height)
    _transpose[blocks(width, _SIDE), blocks(height, _SIDE)](
        matrix, transposed, height, width, _SIDE, num_warps=8
    )
    return transposed
