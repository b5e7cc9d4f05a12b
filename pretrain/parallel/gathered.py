"""Sparse attention under the ring. A query may choose any earlier block, so each rank gathers all keys."""

import torch
from torch import Tensor

from pretrain import kernels
from pretrain.comm.group import Group
from pretrain.parallel.tensor import TensorParallel
from pretrain.sharding.sequence import zigzag


def attend_to_gathered(
    group: Group,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor | None,
    options: kernels.AttentionOptions,
    sinks: Tensor | None,
) -> Tensor:
    """`kernels.attention` for this rank's two chunks. k and v have one shape."""
    kv = torch.stack([k, v]).movedim(2, 0)  # [positions, 2, batch, heads, size]
    everyone = (
        TensorParallel(group, True, 1).all_gather_seq(kv.flatten(1)).view(group.size, 2, -1, *kv.shape[1:])
    )
    keys, values = torch.cat([everyone[:, 0], everyone[:, 1].flip(0)]).flatten(0, 1).movedim(0, 2)
    outputs = []
    for chunk, positions in enumerate(zigzag(keys.shape[1], group.size, group.rank)):
        local = slice(chunk * len(positions), (chunk + 1) * len(positions))
        seen = slice(positions.stop)
        own_first = None if first is None else first[:, local]
        outputs.append(
            kernels.attention(q[:, local], keys[:, seen], values[:, seen], own_first, options, sinks)
        )
    return torch.cat(outputs, dim=1)
