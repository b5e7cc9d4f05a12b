"""Where each of a token's choices lies on its way to an expert. All stays on the device.

`counts` [ranks, experts of a rank] has the rows that go to each rank's experts, or that come from each rank
for this one's. The rows between a pair of ranks are sorted by expert, then by token, and cut into `chunks`
equal parts. A buffer holds these parts as [chunks, ranks, capacity], or with a `capacity` of 0, end to end.

The cuts follow the counts and never the capacity. So every matmul meets the same rows in the same order, and
gives the same bits, in buffers of any size that holds them. Rows that do not fit are left out.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pretrain.kernels.registry import Call, primitive
from pretrain.kernels.samples import Samples, samples


class Parts(NamedTuple):
    steps: Tensor  # [ranks]: the rows in each of a pair's parts, but for its last ones
    lengths: Tensor  # [chunks, ranks]
    rooms: Tensor  # [chunks, ranks]: the lengths with their padding
    starts: Tensor  # [chunks, ranks], in the buffer


def parts_of(counts: Tensor, chunks: int, capacity: int) -> Parts:
    totals = counts.sum(1)
    steps = ((totals + chunks - 1) // chunks).clamp(1, capacity or None)
    done = torch.arange(chunks, device=counts.device)[:, None] * steps
    lengths = (totals - done).clamp(min=0).minimum(steps)
    rooms = torch.full_like(lengths, capacity) if capacity else lengths
    return Parts(steps, lengths, rooms, _starts(rooms))


def _starts(lengths: Tensor) -> Tensor:
    """Of runs that lie end to end."""
    return lengths.flatten().cumsum(0).view_as(lengths) - lengths


# The primitives


@primitive()
def count_choices(choices: Tensor, experts: int) -> Tensor:
    """[tokens, k] -> how often each expert is chosen. A choice of -1 is dropped."""
    flat = choices.flatten()
    return flat.new_zeros(experts + 1).scatter_add_(0, flat + 1, torch.ones_like(flat))[1:].clone()


@primitive()
def place_choices(choices: Tensor, counts: Tensor, chunks: int, capacity: int) -> Tensor:
    """[tokens, k] -> each choice's row in the sender's buffer, or -1."""
    kept = choices >= 0
    order = choices.where(kept, counts.numel()).flatten().argsort(stable=True)
    position = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    position = position.view(choices.shape)
    if chunks == 1 and not capacity:
        return position.where(kept, -1)

    parts = parts_of(counts, chunks, capacity)
    rank = choices.clamp(min=0) // counts.shape[1]
    in_pair = position - _starts(counts)[rank, 0]
    chunk = in_pair // parts.steps[rank]
    row = parts.starts[chunk.clamp(max=chunks - 1), rank] + in_pair % parts.steps[rank]
    return row.where(kept & (chunk < chunks), -1)


@primitive()
def sort_arrivals(counts: Tensor, chunks: int, capacity: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts each chunk of the receiver's buffer by expert, with its padding last.

    Returns where each sorted row arrived, and where each arrived row is sorted to. Both are [rows], count
    from their chunk's start, and are -1 for padding. Then comes each chunk's [chunks, experts] counts.
    """
    parts = parts_of(counts, chunks, capacity)
    done = torch.arange(chunks, device=counts.device)[:, None, None] * parts.steps[:, None]
    ends = (counts.cumsum(1) - done).clamp(min=0).minimum(parts.lengths[..., None])

    # Rows move in runs, [chunks, ranks, experts + 1]: in each part, one for each expert and then the padding.
    edges = torch.cat([torch.zeros_like(ends[..., :1]), ends, parts.rooms[..., None]], -1)
    lengths = edges.diff()
    arrived_at = _starts(lengths)
    sorted_at = _starts(lengths.mT.contiguous()).mT
    chunk_starts = parts.starts[:, :1, None]
    is_real = torch.arange(lengths.shape[-1], device=counts.device).expand_as(lengths) < counts.shape[1]

    def moved(lengths: Tensor, shifts: Tensor, is_real: Tensor) -> Tensor:
        """Each row's number plus its run's shift."""
        shifts = shifts.where(is_real, -rows).flatten()
        by_row = shifts.repeat_interleave(lengths.flatten(), output_size=rows)
        return (torch.arange(rows, device=counts.device) + by_row).clamp_(min=-1)

    sources = moved(lengths.mT, (arrived_at - sorted_at - chunk_starts).mT, is_real.mT)
    places = moved(lengths, sorted_at - arrived_at - chunk_starts, is_real)
    return sources, places, lengths[..., :-1].sum(1)


# Sample calls, on which a backend's kernels are checked


@samples("count_choices", "place_choices", "sort_arrivals")
def _dispatch_samples(make: Samples) -> Iterator[Call]:
    """Three ranks of two experts. One expert is idle, and the smallest capacity overflows."""
    choices = make.integers(-1, 5, make.rows, 2)
    counts = (choices.flatten()[:, None] == torch.arange(6, device=make.device)).sum(0).view(3, 2)
    yield "count_choices", choices, 6
    for chunks, capacity in (1, 0), (3, 0), (2, make.rows + 1), (2, make.rows // 5 + 1):
        yield "place_choices", choices, counts, chunks, capacity
        yield "sort_arrivals", counts, chunks, capacity, chunks * 3 * capacity or int(counts.sum())
