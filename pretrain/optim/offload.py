"""`parallel.offload=optimizer`: state rests in host memory, and streams through the device by bucket.

The same kernels run on the same values as without it, so it changes no bit.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from pretrain.arch.specs import Shape
from pretrain.comm.group import Pending
from pretrain.comm.host_link import CopyStream, host_zeros
from pretrain.engine.engine import Engine
from pretrain.engine.pieces import Shard
from pretrain.optim.rules.base import ShardState

SlotsOf = Callable[[ShardState], Collection[str]]


class Offload:
    """Where state is not offloaded, it is made on the device, and handed out as it is."""

    def __init__(self, engine: Engine) -> None:
        self.enabled = engine.config.parallel.offload == "optimizer"
        self._plan = engine.plan
        self._device = engine.world.device
        self._dtype = engine.state_dtype
        if self.enabled:
            self._inbound = CopyStream(self._device)
            self._outbound = CopyStream(self._device)

    def zeros(self, shapes: Sequence[Shape]) -> list[Tensor]:
        """Room for optimizer state."""
        if self.enabled:
            return host_zeros(shapes, self._dtype, self._device)
        return [torch.zeros(shape, dtype=self._dtype, device=self._device) for shape in shapes]

    def holds_master(self, shard: Shard) -> bool:
        """A master weight that the layers compute with must stay on the device."""
        return self.enabled and shard.bf16_copy is not None

    def stream(self, groups: Sequence[list[Tensor]], write_back: bool = True) -> Iterator[list[Tensor]]:
        """Each group of offloaded tensors, on the device. Meanwhile the next arrives, and the last leaves."""
        if not self.enabled:
            yield from groups
            return
        fetches = map(self._fetch, groups)
        arriving = next(fetches, None)
        leaving = Pending()
        for group in groups:
            assert arriving
            copies, arrival = arriving
            arriving = next(fetches, None)
            arrival.wait()
            yield copies
            leaving.wait()
            if write_back:
                leaving = self._outbound.start(group, copies)
        leaving.wait()

    def _fetch(self, group: list[Tensor]) -> tuple[list[Tensor], Pending]:
        copies = [torch.empty_like(tensor, device=self._device) for tensor in group]
        return copies, self._inbound.start(copies, group)

    def states(
        self,
        states: Sequence[ShardState],
        master: bool = False,
        slots_of: SlotsOf = lambda state: (),
        write_back: bool = True,
    ) -> Iterator[ShardState]:
        """Each state, with the slots that are asked for on the device, and its `master` if that is."""
        if not self.enabled:
            yield from states
            return

        def wanted(state: ShardState) -> list[Tensor]:
            masters = [state.shard.master] if master and self.holds_master(state.shard) else []
            return masters + [state.slots[slot] for slot in slots_of(state)]

        by_bucket = itertools.groupby(states, lambda state: self._plan.bucket_of(state.shard.spec.name))
        buckets = [list(members) for _, members in by_bucket]
        groups = [[tensor for state in members for tensor in wanted(state)] for members in buckets]
        for copies, members in zip(self.stream(groups, write_back), buckets, strict=True):
            on_device = iter(copies)
            for state in members:
                shard = state.shard
                if master and self.holds_master(shard):
                    shard = shard._replace(master=next(on_device))
                yield state._replace(shard=shard, slots={slot: next(on_device) for slot in slots_of(state)})
