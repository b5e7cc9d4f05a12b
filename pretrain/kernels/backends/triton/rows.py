"""Rows moved by index: to the experts and back, from a table to the values, and into a table's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.strides import spaced
from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import block_for, blocks, load_fp32, packed, program, span

_MOST_COLUMNS = 2048


@triton.jit
def _spread(X, Slots, Gates, Y, Out, GradGates, width, CHOICES: tl.constexpr, COLUMNS: tl.constexpr):
    """Copies a token to one of its slots. With gates, X is a gradient, and this is `combine` in reverse."""
    choice = program(0)
    token, slot = choice // CHOICES, tl.load(Slots + choice).to(tl.int64)
    grad_gate = tl.zeros((COLUMNS,), tl.float32)
    for block in range(tl.cdiv(width, COLUMNS)):
        columns = span(block, COLUMNS)
        inside = (columns < width) & (slot >= 0)
        x = load_fp32(X + token * width + columns, inside)
        if Gates is not None:
            grad_gate += x * load_fp32(Y + slot * width + columns, inside)
            x *= tl.load(Gates + choice)
        tl.store(Out + slot * width + columns, x, inside)
    if Gates is not None:
        tl.store(GradGates + choice, tl.sum(grad_gate))


@TRITON.kernel
def permute_forward(x: Tensor, slots: Tensor, rows: int) -> Tensor:
    width = x.shape[1]
    out = x.new_empty(rows, x.shape[1])
    tile = slots.shape[1], block_for(width, _MOST_COLUMNS)
    _spread[(slots.numel(),)](*packed(x, slots), None, None, out, None, width, *tile)
    return out


@TRITON.kernel
def combine_backward(grad: Tensor, y: Tensor, slots: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    width = y.shape[1]
    grads = (y.new_empty(y.shape), gates.new_empty(gates.shape))
    tile = slots.shape[1], block_for(width, _MOST_COLUMNS)
    _spread[(slots.numel(),)](*packed(grad, slots, gates, y), *grads, width, *tile)
    return grads


@triton.jit
def _gather(Y, Slots, Gates, Out, width, CHOICES: tl.constexpr, COLUMNS: tl.constexpr):
    token, columns = program(0), span(program(1), COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(CHOICES):
        slot = tl.load(Slots + token * CHOICES + choice).to(tl.int64)
        y = load_fp32(Y + slot * width + columns, (columns < width) & (slot >= 0))
        total += y if Gates is None else y * tl.load(Gates + token * CHOICES + choice)
    tl.store(Out + token * width + columns, total, columns < width)


@TRITON.kernel
def combine_forward(y: Tensor, slots: Tensor, gates: Tensor | None) -> Tensor:
    (tokens, choices) = slots.shape
    width = y.shape[1]
    out = y.new_empty(tokens, width)
    columns = block_for(width, _MOST_COLUMNS)
    _gather[tokens, blocks(width, columns)](*packed(y, slots, gates), out, width, choices, columns)
    return out


@triton.jit(do_not_specialize=["count", "vocabulary"])
def _gated(
    V, Gates, Ids, Table, Y, GradGates, count, heads, spacing, size, vocabulary, scale,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is a token's head. Y = V + the gated entry; or, given GradGates, V and Y are gradients."""
    rows = span(program(0), ROWS)[:, None]
    tokens, head, real = rows // heads, rows % heads, rows < count
    ids, sigmoid = tl.load(Ids + tokens, real, other=-1), tl.sigmoid(load_fp32(Gates + rows, real))
    dots = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(tl.cdiv(size, COLUMNS)):
        columns = span(block, COLUMNS)[None, :]
        inside = real & (columns < size)
        v = load_fp32(V + (tokens * spacing + head) * size + columns, inside)
        listed = inside & (ids >= 0) & (ids < vocabulary)
        entry = load_fp32(Table + (ids * heads + head) * size + columns, listed)
        if GradGates is None:
            tl.store(Y + rows * size + columns, v + scale * sigmoid * entry, inside)
        else:
            tl.store(Y + rows * size + columns, scale * sigmoid * v, inside)
            dots += v * entry
    if GradGates is not None:
        tl.store(GradGates + rows, scale * sigmoid * (1 - sigmoid) * tl.sum(dots, 1, keep_dims=True), real)


@TRITON.kernel
def gated_rows_forward(
    v: Tensor, gates: Tensor, ids: Tensor, table: Tensor, scale: float, grad_gates: Tensor | None = None
) -> Tensor:
    y, (v, spacing), (heads, size) = v.new_empty(v.shape), spaced(v), v.shape[2:]
    columns = block_for(size, _MOST_COLUMNS)
    rows = _MOST_COLUMNS // columns
    sizes = (gates.numel(), heads, spacing, size, len(table))
    grid = (blocks(gates.numel(), rows),)
    _gated[grid](v, *packed(gates, ids, table), y, grad_gates, *sizes, scale, rows, columns)
    return y


@TRITON.kernel
def gated_rows_backward(
    grad: Tensor, gates: Tensor, ids: Tensor, table: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    grad_gates = gates.new_empty(gates.shape)
    return gated_rows_forward(grad, gates, ids, table, scale, grad_gates), grad_gates


@triton.jit(do_not_specialize=["vocabulary"])
def _sum_by_id(Total, Grad, Ids, Order, Ends, vocabulary, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The ids are sorted. The first program of each run of equal ids adds up the whole run."""
    start, columns = program(0), span(program(1), COLUMNS)
    row, previous = tl.load(Ids + start).to(tl.int64), tl.load(Ids + start - 1, start > 0, other=-1)
    if (row != previous) & (row >= 0) & (row < vocabulary):
        end, total = tl.load(Ends + start), tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(start, end, ROWS):
            places = first + tl.arange(0, ROWS)[:, None]
            tokens = tl.load(Order + places, places < end, other=0)
            total += load_fp32(Grad + tokens * width + columns, (places < end) & (columns < width))
        sums = Total + row * width + columns
        tl.store(sums, load_fp32(sums, columns < width) + tl.sum(total, 0), columns < width)


@TRITON.kernel
def embedding_backward_(grad_weight: Tensor, grad: Tensor, ids: Tensor) -> None:
    ids, order = ids.sort(stable=True)
    ends = torch.searchsorted(ids, ids, right=True)
    columns = block_for(grad.shape[1], 512)
    grid = len(ids), blocks(grad.shape[1], columns)
    _sum_by_id[grid](grad_weight, *packed(grad, ids, order, ends), *grad_weight.shape, 8, columns)
