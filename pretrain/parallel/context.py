"""Context parallelism: each rank holds two chunks of every sequence (see `sharding.sequence.zigzag`)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain import kernels
from pretrain.comm.group import Group
from pretrain.parallel.all_to_all import all_to_all
from pretrain.parallel.gathered import attend_to_gathered
from pretrain.parallel.ring import RingAttention
from pretrain.parallel.ulysses import Attend, by_heads
from pretrain.sharding.sequence import halo_parts, zigzag


class ContextParallel:
    """`group` is all context ranks. Those of `ulysses` trade heads, and keys travel round those of `ring`."""

    def __init__(self, group: Group, ulysses: Group | None = None, ring: Group | None = None) -> None:
        self.group = group
        self.ulysses = ulysses or Group()
        self.ring = ring or group

    def by_heads(
        self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        """Runs `attend(q, k, v, first, sinks)` on this rank's heads: on whole sequences, if no ring."""
        if self.ulysses.size == 1:
            return attend(q, k, v, first, sinks)
        return by_heads(self.ulysses, attend, q, k, v, first, sinks)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        first: Tensor | None,
        window: int | None,
        options: kernels.AttentionOptions,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`first` [batch, queries] is the first position that each query sees, with the window applied."""

        def attend(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, sinks: Tensor | None) -> Tensor:
            if self.ring.size == 1:
                return kernels.attention(q, k, v, first, options, sinks)
            missing = k.shape[3] - v.shape[3]
            v = F.pad(v, (0, missing)) if missing > 0 else v  # keys and values travel as one tensor
            if options.sparsity is not None:
                out = attend_to_gathered(self.ring, q, k, v, first, options, sinks)
            elif window is None or first is None or window >= q.shape[1] * self.ring.size:
                out = RingAttention.apply(
                    q, k, v, first, self.ring.name, options.scale, options.softcap, sinks
                )
            else:
                out = self._attend_within_window(q, k, v, first, window, options, sinks)
            return out[..., :-missing] if missing > 0 else out

        return self.by_heads(attend, q, k, v, first, sinks)

    def _attend_within_window(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        first: Tensor,
        window: int,
        options: kernels.AttentionOptions,
        sinks: Tensor | None,
    ) -> Tensor:
        """Fetches only the halo: the keys just before each chunk."""
        rank = self.ring.rank
        size = self.ring.size
        length = q.shape[1] * size
        parts = halo_parts(length, size, window)
        kv = torch.stack([k, v]).movedim(2, 0)  # [positions, 2, batch, heads, size]
        sent = [kv[part.local.start : part.local.stop] for part in parts if part.source == rank]
        arriving = [
            part for peer in range(size) for part in parts if part.target == rank and part.source == peer
        ]
        rows_to = [0] * size
        rows_from = [0] * size
        for part in parts:
            rows_to[part.target] += len(part.local) if part.source == rank else 0
            rows_from[part.source] += len(part.local) if part.target == rank else 0
        # The empty slices keep the exchange in the graph, and so in backward, on a rank with no part in it.
        received = all_to_all(torch.cat([kv[:0], *sent]), rows_from, rows_to, self.ring.name)
        halos = received.split([0] + [len(part.local) for part in arriving])

        outputs = []
        for chunk, positions in enumerate(zigzag(length, size, rank)):
            local = slice(chunk * len(positions), (chunk + 1) * len(positions))
            halo = [
                halos[1 + arriving.index(part)]
                for part in parts
                if part.target == rank and part.chunk == chunk
            ]
            seen = torch.cat([halos[0], *halo, kv[local]]).movedim(0, 2)
            origin = positions.stop - seen.shape[2]
            outputs.append(
                kernels.attention(q[:, local], seen[0], seen[1], first[:, local] - origin, options, sinks)
            )
        return torch.cat(outputs, dim=1)

    def total(self, counts: Tensor) -> Tensor:
        """[batch, positions, n] -> [batch, n], summed over the whole sequence. No gradient."""
        return self.all_reduce_no_grad_(counts.sum(1))

    def all_reduce_no_grad_(self, local: Tensor) -> Tensor:
        """Each rank's sum over its positions -> that over the whole sequence, in place. No gradient."""
        self.group.all_reduce(local).wait()
        return local

    def running_total(self, counts: Tensor) -> Tensor:
        """[batch, positions, n] -> the same shape, summed from the sequence's start. No gradient."""
        if self.group.size == 1:
            return counts.cumsum(1)
        rank = self.group.rank
        size = self.group.size
        within = counts.unflatten(1, (2, -1)).cumsum(2)  # [batch, chunk, positions, n]
        everyone = within.new_empty(size, *within[:, :, -1].shape)
        self.group.all_gather(everyone, within[:, :, -1].contiguous()).wait()
        in_order = torch.cat([everyone[:, :, 0], everyone[:, :, 1].flip(0)])  # [chunks, batch, n]
        before = torch.stack([in_order[:rank].sum(0), in_order[: 2 * size - 1 - rank].sum(0)], dim=1)
        return (within + before.unsqueeze(2)).flatten(1, 2)
