"""MoBA (arXiv 2502.13189): which blocks of keys each query attends to.

Blocks are counted from the start of a document, so neither its place nor its neighbours matter to it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_QUERIES_AT_ONCE = 2048


class Sparsity(NamedTuple):
    block: int  # keys in a block
    top_k: int  # earlier blocks that a query takes, besides its own


def chosen_blocks(q: Tensor, k: Tensor, first: Tensor | None, block: int, top_k: int) -> Tensor:
    """[batch, heads, choices, queries] int32: where each chosen block starts, or `keys` for no block.

    The queries are the last positions, and `first` [batch, queries] is where their documents start. Each
    takes its own block, then the earlier ones whose mean key has the largest product with it.
    """
    (batch, queries, heads, size) = q.shape
    (_, keys, key_heads, _) = k.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    slots = keys // block
    positions = torch.arange(keys, dtype=torch.int32, device=q.device)
    first = positions.new_zeros(batch, queries) if first is None else first.int().expand(batch, -1)
    # Of the keys before the queries, only those in the first query's document can be chosen.
    documents = torch.cat([first[:, :1].expand(-1, keys - queries), first], 1)
    block_starts = (positions - (positions - documents) % block).clamp(min=0)
    query_starts = block_starts[:, keys - queries :]
    chosen = query_starts[:, None, None].expand(-1, heads, 1, -1)
    if not (choices := min(top_k, slots)):
        return chosen.contiguous()

    # Every whole block holds exactly one of these evenly spaced positions, so the shapes are fixed.
    starts = block_starts[:, block - 1 :: block]  # [batch, slots]
    members = (starts[..., None] + positions[:block]).clamp(max=keys - 1)  # past the end, it is not whole
    rows = torch.arange(batch, device=q.device)[:, None, None]
    sums = k.detach()[rows, members].sum(2, dtype=wide).permute(0, 2, 3, 1)  # [batch, key heads, size, slots]
    parts = []
    for at in (slice(start, start + _QUERIES_AT_ONCE) for start in range(0, queries, _QUERIES_AT_ONCE)):
        reached = min(max((keys - queries + at.stop) // block, choices), slots)
        some = q.detach()[:, at].transpose(1, 2).to(wide)
        known = starts[:, None, :reached]
        scores = (some.reshape(batch, key_heads, -1, size) @ sums[..., :reached]).view(
            *some.shape[:3], reached
        )
        earlier = (known >= first[:, at, None]) & (known < query_starts[:, at, None])
        best = scores.masked_fill_(~earlier[:, None], -math.inf).topk(choices, sorted=False).indices
        parts.append(known.where(earlier, keys)[:, None].expand_as(scores).gather(3, best))
    return torch.cat([chosen, torch.cat(parts, 2).mT], 2).contiguous()
