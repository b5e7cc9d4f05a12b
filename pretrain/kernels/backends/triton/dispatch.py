"""Counting sorts of the tokens' choices. One program serves each expert, so none needs an atomic."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import GRID_HEIGHT, block_for, packed

_BLOCK = tl.constexpr(2048)
_MOST_CHOICES = 2**30  # rows are counted in 32 bits


@triton.jit(do_not_specialize=["size"])
def _count(Choices, Counts, size):
    expert = tl.program_id(0)
    found = tl.zeros((_BLOCK,), tl.int32)
    for first in range(0, size, _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        found += (tl.load(Choices + at, at < size, other=-1) == expert).to(tl.int32)
    tl.store(Counts + expert, tl.sum(found))


@TRITON.kernel
def count_choices(choices: Tensor, experts: int) -> Any:
    if choices.numel() > _MOST_CHOICES:
        return NotImplemented
    counts = choices.new_empty(experts)
    _count[(experts,)](choices.contiguous(), counts, choices.numel(), num_warps=8)
    return counts


@triton.jit
def _table(Counts, ranks, experts, chunks, capacity, RANKS: tl.constexpr, EXPERTS: tl.constexpr):
    """The counts [RANKS, EXPERTS], and for each rank its total and its rows in a chunk: see `parts_of`."""
    rank = tl.arange(0, RANKS)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    counts = tl.load(Counts + rank * experts + expert, (rank < ranks) & (expert < experts), other=0)
    counts = counts.to(tl.int32)
    totals = tl.sum(counts, 1)
    steps = tl.maximum(tl.cdiv(totals, chunks), 1)
    return counts, totals, tl.where(capacity > 0, tl.minimum(steps, capacity), steps)


@triton.jit
def _part_start(totals, steps, chunk, rank, ranks, capacity, RANKS: tl.constexpr):
    """The buffer's row at which this rank's part of this chunk begins."""
    chunks_before = tl.where(tl.arange(0, RANKS) < rank, chunk + 1, chunk)
    end_to_end = tl.sum(tl.minimum(totals, chunks_before * steps))
    return tl.where(capacity > 0, (chunk * ranks + rank) * capacity, end_to_end)


@triton.jit(do_not_specialize=["size", "ranks", "experts", "chunks", "capacity"])
def _place(
    Choices, Counts, Slots, size, ranks, experts, chunks, capacity,
    RANKS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Program (expert, chunk) places that expert's choices which fall into that chunk."""
    chunk = tl.program_id(1)
    rank = tl.program_id(0) // experts
    counts, totals, steps = _table(Counts, ranks, experts, chunks, capacity, RANKS, EXPERTS)
    is_rank = tl.arange(0, RANKS) == rank
    of_rank = tl.sum(tl.where(is_rank[:, None], counts, 0), 0)
    step = tl.sum(tl.where(is_rank, steps, 0))
    start = _part_start(totals, steps, chunk, rank, ranks, capacity, RANKS)

    # Rows count from the part's start, so those of earlier chunks are negative.
    expert = tl.program_id(0) % experts
    next_row = tl.sum(tl.where(tl.arange(0, EXPERTS) < expert, of_rank, 0)) - chunk * step
    end_row = tl.sum(tl.where(tl.arange(0, EXPERTS) <= expert, of_rank, 0)) - chunk * step
    if (next_row < step) & (end_row > 0):
        for first in range(0, size, _BLOCK):
            at = first + tl.arange(0, _BLOCK)
            is_own = tl.load(Choices + at, at < size, other=-1) == tl.program_id(0)
            rows = next_row + tl.cumsum(is_own.to(tl.int32), 0) - 1
            tl.store(Slots + at, start + rows, is_own & (rows >= 0) & (rows < step))
            next_row += tl.sum(is_own.to(tl.int32))


def _table_shape(counts: Tensor) -> tuple[int, int]:
    """Small tables share their binaries with the start-up check."""
    ranks, experts = counts.shape
    height = max(block_for(ranks, 2**20), 8)
    return height, max(block_for(experts, 2**20), 512 // height)


@TRITON.kernel
def place_choices(choices: Tensor, counts: Tensor, chunks: int, capacity: int) -> Any:
    if max(choices.numel(), chunks * len(counts) * capacity) > _MOST_CHOICES or chunks > GRID_HEIGHT:
        return NotImplemented
    slots = choices.new_full(choices.shape, -1)
    sizes = (choices.numel(), *counts.shape, chunks, capacity)
    _place[counts.numel(), chunks](
        *packed(choices, counts), slots, *sizes, *_table_shape(counts), num_warps=8
    )
    return slots


@triton.jit(do_not_specialize=["ranks", "experts", "chunks", "capacity"])
def _sort(
    Counts, Sources, Places, ChunkCounts, ranks, experts, chunks, capacity,
    RANKS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Program (rank and expert, chunk) moves one run of rows: that rank's, for that expert, in that chunk."""
    chunk = tl.program_id(1)
    rank = tl.program_id(0) // experts
    expert = tl.program_id(0) % experts
    counts, totals, steps = _table(Counts, ranks, experts, chunks, capacity, RANKS, EXPERTS)

    # Each run's edges within its rank's part of the chunk.
    ends = tl.cumsum(counts, 1) - chunk * steps[:, None]
    starts = tl.minimum(tl.maximum(ends - counts, 0), steps[:, None])
    lengths = tl.minimum(tl.maximum(ends, 0), steps[:, None]) - starts

    all_ranks = tl.arange(0, RANKS)[:, None]
    all_experts = tl.arange(0, EXPERTS)[None, :]
    is_own = (all_ranks == rank) & (all_experts == expert)
    is_earlier = (all_experts < expert) | ((all_experts == expert) & (all_ranks < rank))
    length = tl.sum(tl.where(is_own, lengths, 0))
    chunk_start = _part_start(totals, steps, chunk, 0, ranks, capacity, RANKS)
    part_start = _part_start(totals, steps, chunk, rank, ranks, capacity, RANKS)
    source = part_start - chunk_start + tl.sum(tl.where(is_own, starts, 0))
    place = tl.sum(tl.where(is_earlier, lengths, 0))

    for first in range(0, length, _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        tl.store(Sources + chunk_start + place + at, source + at, at < length)
        tl.store(Places + chunk_start + source + at, place + at, at < length)
    if rank == 0:
        tl.store(ChunkCounts + chunk * experts + expert, tl.sum(tl.where(all_experts == expert, lengths, 0)))


@TRITON.kernel
def sort_arrivals(counts: Tensor, chunks: int, capacity: int, rows: int) -> Any:
    if rows > _MOST_CHOICES or chunks > GRID_HEIGHT:
        return NotImplemented
    sources = torch.full((rows,), -1, dtype=counts.dtype, device=counts.device)
    places = torch.full_like(sources, -1)
    chunk_counts = counts.new_empty(chunks, counts.shape[1])
    sizes = (*counts.shape, chunks, capacity)
    _sort[counts.numel(), chunks](
        counts.contiguous(), sources, places, chunk_counts, *sizes, *_table_shape(counts)
    )
    return sources, places, chunk_counts
