"""The grouped matmuls through TMA of H100 and B200. grouped.py takes what they decline.

The engine moves whole tiles. It reads zeros past a tensor's edges, and writes nothing there.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pretrain.kernels.backends.triton.grouped import counts_block
from pretrain.kernels.backends.triton.tiles import GRID_HEIGHT, blocks, load_fp32, packed
from pretrain.kernels.registry import Backend, Kernel

_GENERATIONS = 9, 10  # four stages of a matmul take 192 KiB of shared memory, and sm_120 has 99
_PRODUCT = {"ROWS": 128, "COLUMNS": 256, "STEP": 64, "num_warps": 8, "num_stages": 4}
_GRADIENT = {"ROWS": 128, "COLUMNS": 128, "STEP": 64, "num_warps": 4, "num_stages": 3}
TMA = Backend()


def load(device: torch.device) -> dict[str, Kernel]:
    nvidia = device.type == "cuda" and not torch.version.hip
    if not nvidia or torch.cuda.get_device_capability(device)[0] not in _GENERATIONS:
        return {}
    return TMA


def _is_served(x: Tensor, dtype: torch.dtype = torch.bfloat16) -> bool:
    """The engine takes contiguous rows, a base and strides of whole 16 bytes, and 32-bit coordinates."""
    *outer, inner = x.stride()
    if x.dtype != dtype or inner != 1 or x.data_ptr() % 16 or not x.numel() or x.shape[0] >= 2**30:
        return False
    return all(stride >= x.shape[-1] and stride * dtype.itemsize % 16 == 0 for stride in outer)


def _tiles(x: Tensor, *tile: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, list(tile))


@triton.jit(do_not_specialize=["experts", "height"])
def _grouped(
    X, Weight, Counts, Bias, Out, experts, height, depth, width, weight_rows,
    BACKWARD: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    in_band = 8 * tl.cdiv(width, COLUMNS)  # bands of 8 rows of tiles share their inputs in L2
    band, place = tl.program_id(0) // in_band, tl.program_id(0) % in_band
    band_height = tl.minimum(height - 8 * band, 8)
    down, left = 8 * band + place % band_height, place // band_height * COLUMNS
    index = tl.arange(0, EXPERTS)
    counts = tl.load(Counts + index, index < experts, other=0).to(tl.int32)
    tiles = tl.cdiv(counts, ROWS)
    earlier = tl.cumsum(tiles, 0) <= down
    expert = tl.sum(earlier.to(tl.int32))
    if expert < experts:
        top = tl.sum(tl.where(earlier, counts, 0)) + (down - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
        end, total = tl.sum(tl.where(index <= expert, counts, 0)), tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, depth, STEP):  # rows past `end` are the next expert's, and are not stored
            if BACKWARD:
                right = Weight.load([expert + done // weight_rows * experts, done % weight_rows, left])
                right = right.reshape(STEP, COLUMNS)
            else:
                right = Weight.load([expert + left // weight_rows * experts, left % weight_rows, done])
                right = right.reshape(COLUMNS, STEP).T
            total = tl.dot(X.load([top, done]), right, total)
        rows = (top + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        columns = (left + tl.arange(0, COLUMNS))[None, :]
        if Bias is not None:
            total += load_fp32(Bias + expert * width + columns, columns < width)
        tl.store(Out + rows * width + columns, total, (rows < end) & (columns < width))


@TMA.kernel
def grouped_matmul(
    x: Tensor, weight: Tensor, counts: Tensor, backward: bool, bias: Tensor | None = None
) -> Tensor:
    (rows, depth) = x.shape
    (matrices, weight_rows, inputs) = weight.shape
    experts = counts.shape[0]
    tile_rows = _PRODUCT["ROWS"]
    columns = _PRODUCT["COLUMNS"]
    step = _PRODUCT["STEP"]
    tile = (step, columns) if backward else (columns, step)
    straddles_parts = matrices > experts and weight_rows % tile[0]
    if straddles_parts or not (_is_served(x) and _is_served(weight)):
        return NotImplemented
    # The host never learns the counts, so it allows each expert one tile that is partly empty.
    height = rows // tile_rows + experts
    width = inputs if backward else matrices // experts * weight_rows
    out = x.new_empty(rows, width)
    _grouped[(height * blocks(width, columns),)](
        _tiles(x, tile_rows, step), _tiles(weight, 1, *tile), *packed(counts, bias), out,
        experts, height, depth, width, weight_rows, backward, counts_block(experts), **_PRODUCT,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["experts"])
def _grouped_gradient(
    Total, Grad, X, Counts, experts, height, width,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    expert, index = tl.program_id(1), tl.arange(0, EXPERTS)
    top = tl.program_id(0) // tl.cdiv(width, COLUMNS) * ROWS
    left = tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS
    counts = tl.load(Counts + index, index < experts, other=0).to(tl.int32)
    start, end = tl.sum(tl.where(index < expert, counts, 0)), tl.sum(tl.where(index <= expert, counts, 0))
    whole, total = end - (end - start) % STEP, tl.zeros((ROWS, COLUMNS), tl.float32)
    if whole < end:  # both factors lose the next expert's rows, since 0 * NaN is NaN
        own = (whole + tl.arange(0, STEP) < end)[:, None]
        grad, x = Grad.load([whole, top]), X.load([whole, left])
        total = tl.dot(tl.where(own, grad, tl.zeros_like(grad)).T, tl.where(own, x, tl.zeros_like(x)), total)
    for done in range(start, whole, STEP):
        total = tl.dot(Grad.load([done, top]).T, X.load([done, left]), total)
    # TMA adds. One program owns each element, so the result repeats bit for bit.
    if start < end:  # in one chunk of an all-to-all, most experts have no rows
        corner = [expert + top // height * experts, top % height, left]
        Total.atomic_add(corner, total.reshape(1, ROWS, COLUMNS))


@TMA.kernel
def grouped_weight_gradient_(grad_weight: Tensor, grad: Tensor, x: Tensor, counts: Tensor) -> Any:
    (matrices, height, width) = grad_weight.shape
    experts = counts.shape[0]
    rows = _GRADIENT["ROWS"]
    columns = _GRADIENT["COLUMNS"]
    step = _GRADIENT["STEP"]
    straddles_parts = matrices > experts and height % rows
    served = _is_served(grad_weight, torch.float32) and _is_served(grad) and _is_served(x)
    if straddles_parts or not served or experts > GRID_HEIGHT:
        return NotImplemented
    _grouped_gradient[blocks(grad.shape[1], rows) * blocks(width, columns), experts](
        _tiles(grad_weight, 1, rows, columns), _tiles(grad, step, rows), _tiles(x, step, columns),
        counts.contiguous(), experts, height, width, counts_block(experts), **_GRADIENT,
    )  # fmt: skip
