"""Runs a rule on whole matrices: each is gathered to its owner, transformed there, and scattered back.

It works in place on the gradient shards, so the matrices need no memory between steps. Only a shard's
primary gets the result from the owners, and it broadcasts it to the other replicas.
"""

import itertools

import torch
from torch import Tensor

from pretrain.arch.specs import state_name
from pretrain.comm.group import Group, Pending
from pretrain.comm.transfer import Holdings, Transfer
from pretrain.engine.engine import Engine
from pretrain.engine.pieces import Piece
from pretrain.optim.offload import Offload
from pretrain.optim.rules.base import StepRates, UpdateRule
from pretrain.sharding.owners import ROUND_ELEMENTS, Matrix, Ownership, slot_boxes


class Owners:
    def __init__(self, engine: Engine, rule: UpdateRule, offload: Offload) -> None:
        world = engine.world
        self._rule = rule
        self._offload = offload
        self._plan = engine.plan
        self._dtype = engine.dtype if rule.gather_in_compute_dtype else engine.state_dtype
        self._device = world.device
        self._held = Holdings()
        for shard in engine.shards:
            for piece in shard.pieces(shard.spec.name, shard.gradient):
                self._held.add(piece.name, piece.box, piece.data)

        plan = engine.plan
        everyone = world.group("muon", [list(range(world.size))])
        ownership = Ownership(plan, engine.place.pp)
        numbers = {matrix: number for matrix, _, number in ownership.matrices(world.rank)}
        self._local = {
            matrix: self._held.view(*matrix) for matrix, number in numbers.items() if number is None
        }
        self._rounds = [
            (owned, Transfer(gather, everyone), Transfer(scatter, everyone))
            for owned, gather, scatter in ownership.rounds(world.rank)
        ]
        alike = {bucket.split: bucket for bucket in plan.buckets}
        replicas = {
            split: world.group("muon", plan.replica_groups(bucket)) for split, bucket in alike.items()
        }
        self._replicated: list[tuple[Group, int, Tensor]] = []
        for shard in engine.shards:
            bucket = plan.bucket_of(shard.spec.name)
            if plan.has_owner(shard.spec) and (group := replicas[bucket.split]).size > 1:
                parts = shard.gradient.split(ROUND_ELEMENTS)
                self._replicated += [(group, plan.primary(bucket), part) for part in parts]
        self.pieces: list[Piece] = []  # the slots that lie here
        self._slots: dict[Matrix, dict[str, Tensor]] = {matrix: {} for matrix in numbers}
        boxes = [(matrix, slot, box) for matrix in numbers for slot, box in slot_boxes(plan, matrix).items()]
        tensors = offload.zeros([box.shape for _, _, box in boxes])
        for (matrix, slot, box), data in zip(boxes, tensors, strict=True):
            self.pieces.append(Piece(state_name(matrix.name, slot), box, data, True))
            self._slots[matrix][slot] = data[0] if len(matrix.box.shape) == 3 else data

    def run(self, rates: StepRates) -> None:
        """While one round is transformed, the next arrives and the one before leaves."""
        arriving = self._gather(0)
        leaving = Pending()
        self._transform(self._local, rates)
        for index, (matrices, _, scatter) in enumerate(self._rounds):
            (gathered, arrival) = arriving
            arriving = self._gather(index + 1)
            arrival.wait()
            self._transform({matrix: gathered.view(*matrix) for matrix in matrices}, rates)
            leaving.wait()
            leaving = scatter.start(gathered, self._held, self._dtype, self._device)
        leaving.wait()
        for group, primary, result in self._replicated:
            earlier = leaving
            leaving = self._broadcast(group, primary, result)
            earlier.wait()
        leaving.wait()

    def _broadcast(self, group: Group, primary: int, result: Tensor) -> Pending:
        """The primary takes the rounded values too, or it would drift from the others."""
        rounded = result.to(self._dtype)
        pending = group.broadcast(rounded, primary)

        def finish() -> None:
            pending.wait()
            result.copy_(rounded)

        return Pending(finish)

    def _transform(self, matrices: dict[Matrix, Tensor], rates: StepRates) -> None:
        """All in one call. Those that have slots go by bucket, as offloaded state must, offloaded or not."""
        batches = [list(matrices)]
        if self.pieces:
            by_bucket = itertools.groupby(matrices, lambda matrix: self._plan.bucket_of(matrix.name))
            batches = [list(batch) for _, batch in by_bucket]
        groups = [[data for matrix in batch for data in self._slots[matrix].values()] for batch in batches]
        for copies, batch in zip(self._offload.stream(groups), batches, strict=True):
            on_device = iter(copies)
            slots = [{slot: next(on_device) for slot in self._slots[matrix]} for matrix in batch]
            flat = [matrices[matrix].view(matrix.box.shape[-2:]) for matrix in batch]
            for missed, its_rates in rates.by_missed.items():  # one, unless tensors have thawed
                alike = [i for i, matrix in enumerate(batch) if rates.missed.get(matrix.name, 0) == missed]
                if alike:
                    self._rule.transform([flat[i] for i in alike], [slots[i] for i in alike], its_rates)

    def _gather(self, index: int) -> tuple[Holdings, Pending]:
        gathered = Holdings()
        if index >= len(self._rounds):
            return gathered, Pending()
        matrices, gather, _ = self._rounds[index]
        for name, box in matrices:
            gathered.add(name, box, torch.empty(box.shape, dtype=self._dtype, device=self._device))
        return gathered, gather.start(self._held, gathered, self._dtype, self._device)
