"""Ulysses (arXiv 2309.14509): ranks trade their positions of all heads for all positions of some heads.

Neighbouring context ranks hold neighbouring chunks. So what a group joins is again an early and a late chunk,
and several groups can form a ring (arXiv 2405.07719). One group alone has whole sequences, in order.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pretrain.comm.group import Group
from pretrain.parallel.all_to_all import all_to_all

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None], Tensor]  # q, k, v, first, sinks


def by_heads(
    group: Group, attend: Attend, q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, sinks: Tensor | None
) -> Tensor:
    """q, k and v are [rows, positions, heads, size], as is the result."""
    size = group.size
    heads = q.shape[2] // group.size
    if (copies := size // math.gcd(size, k.shape[2])) > 1:  # too few KV heads: ranks share them
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (k, v))
    # Each is [peer, rows, positions, the features of the peer's heads], and all three travel as one.
    parts = [x.unflatten(2, (size, -1)).flatten(3).movedim(2, 0) for x in (q, k, v)]
    joined = _joined(torch.cat(parts, -1), group).split([part.shape[-1] for part in parts], -1)
    q, k, v = (
        heads.unflatten(2, (-1, local.shape[3])) for heads, local in zip(joined, (q, k, v), strict=True)
    )
    first = None if first is None else _joined(first.expand(size, -1, -1), group)
    out = attend(q, k, v, first, None if sinks is None else sinks.narrow(0, group.rank * heads, heads))
    return _parted(out, group).movedim(0, 2).flatten(2, 3)


def _traded(x: Tensor, group: Group) -> Tensor:
    return all_to_all(x, [1] * group.size, [1] * group.size, group.name)


def _joined(x: Tensor, group: Group) -> Tensor:
    """[peer, rows, own positions, ...] -> [rows, the group's positions, ...]"""
    early, late = zip(*(part.chunk(2, 1) for part in _traded(x, group).unbind()), strict=True)
    return torch.cat(early + late[::-1], 1)


def _parted(x: Tensor, group: Group) -> Tensor:
    """The reverse of `_joined`."""
    chunks = x.chunk(2 * group.size, 1)
    parts = [torch.cat([chunks[peer], chunks[-1 - peer]], 1) for peer in range(group.size)]
    return _traded(torch.stack(parts), group)
