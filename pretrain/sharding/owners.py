"""For rules that need whole matrices: which rank owns each, and which boxes travel there and back."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pretrain.arch.specs import matrix_shape
from pretrain.arch.state import matrix_slots
from pretrain.sharding.boxes import Box, Move
from pretrain.sharding.plan import Plan

ROUND_ELEMENTS = 2**25  # what an owner receives at once, unless a single matrix is larger


class Matrix(NamedTuple):
    """What such a rule works on: a 2-d weight, one head of it, or one expert of a stack."""

    name: str
    box: Box

    @property
    def cost(self) -> int:
        short, long = sorted(self.box.shape[-2:])
        return short * short * (2 * long + short)


class Route(NamedTuple):
    """A matrix comes from its owner's replica, and returns to the primary, which broadcasts it."""

    matrix: Matrix
    owner: int
    gather: list[Move]
    scatter: list[Move]


class Round(NamedTuple):
    """One rank's part. Rounds bound the buffers, and let one travel while another is transformed."""

    owned: list[Matrix]
    gather: list[Move]
    scatter: list[Move]


def slot_boxes(plan: Plan, matrix: Matrix) -> dict[str, Box]:
    """The state that lies at a matrix's owner: each slot whole, or one expert's part of it."""
    boxes = {
        slot: Box.whole(shape) for slot, shape in matrix_slots(plan.specs[matrix.name], plan.config).items()
    }
    if len(matrix.box.shape) == 2:
        return boxes
    return {
        slot: box.narrow(0, range(matrix.box.start[0], matrix.box.stop[0])) for slot, box in boxes.items()
    }


class Ownership:
    """The owner of each matrix of one pipeline rank: the least loaded of its candidates.

    That takes a few integers a matrix. Boxes are worked out only for the routes that are asked for.
    """

    def __init__(self, plan: Plan, pp_rank: int) -> None:
        self._plan = plan
        specs = [spec for spec in plan.specs.values() if plan.has_owner(spec)]
        self._heights = {  # of each tensor's matrices, along its first axis
            spec.name: 1 if "expert" in spec.axes else matrix_shape(spec, plan.config)[0]
            for spec in specs
            if pp_rank in plan.split(spec).pp_ranks
        }
        # By tensor and matrix: its owner, and the round in which it travels, if it does.
        self._places: dict[str, dict[int, tuple[int, int | None]]] = {name: {} for name in self._heights}
        size = plan.mesh.size // plan.mesh.pp
        self._round_count = self._assign(range(pp_rank * size, (pp_rank + 1) * size))

    def _matrix(self, name: str, index: int) -> Matrix:
        rows = range(index * self._heights[name], (index + 1) * self._heights[name])
        return Matrix(name, Box.whole(self._plan.specs[name].shape).narrow(0, rows))

    def _homes(self, name: str) -> Iterator[tuple[int, list[int], int]]:
        """Each matrix that lies whole in a shard: its index, its part's sharers, and that shard."""
        plan = self._plan
        height = self._heights[name]
        bucket = plan.bucket_of(name)
        parts = plan.sharers(bucket)
        tp_parts = bucket.split.tp_parts
        for tp_part in range(tp_parts):
            cuts = plan.cuts(bucket, parts[tp_part][0])  # all parts along `ep` are cut alike
            box = cuts.boxes[name]
            whole = []
            rows, *rest = box.shape
            if (*rest,) == plan.specs[name].shape[1:] and height * math.prod(rest) <= cuts.shard_length:
                for index in range(math.ceil(box.start[0] / height), box.stop[0] // height):
                    shards = cuts.shards_of(name, index * height, (index + 1) * height)
                    if len(shards) == 1:
                        whole += [(index, shards[0])]
            for ep_part, ranks in enumerate(parts[tp_part::tp_parts]):
                yield from ((ep_part * rows + index, ranks, shard) for index, shard in whole)

    def _assign(self, stage: range) -> int:
        """A matrix that lies whole on a rank stays there. The others then fill up the idlest ranks."""
        plan = self._plan
        firsts = {name: self._matrix(name, 0) for name in self._heights}
        costs = {name: (matrix.cost, matrix.box.size) for name, matrix in firsts.items()}
        load, rounds, filled = (Counter[int]() for _ in range(3))

        def give(name: str, index: int, heap: list[tuple[int, int]], primary: int | None) -> None:
            while heap[0][0] != load[heap[0][1]]:  # loads only grow, so an entry is renewed when it surfaces
                heapq.heapreplace(heap, (load[heap[0][1]], heap[0][1]))
            owner = heap[0][1]
            (cost, size) = costs[name]
            load[owner] += cost
            if owner != primary:
                if filled[owner] and filled[owner] + size > ROUND_ELEMENTS:
                    rounds[owner] += 1
                    filled[owner] = 0
                filled[owner] += size
            self._places[name][index] = owner, None if owner == primary else rounds[owner]

        names = sorted(costs, key=lambda name: -costs[name][0])
        heaps: dict[tuple, list[tuple[int, int]]] = {}
        for name in names:
            bucket = plan.bucket_of(name)
            shards = plan.shard_count(bucket)
            primary = plan.primary(bucket)
            for index, ranks, shard in self._homes(name):
                if (key := (bucket.split, ranks[shard])) not in heaps:
                    heaps[key] = [(0, rank) for rank in ranks[shard::shards]]
                give(name, index, heaps[key], ranks[primary * shards + shard])
        everyone = [(0, rank) for rank in stage]
        for name in names:
            for index in range(plan.specs[name].shape[0] // self._heights[name]):
                if index not in self._places[name]:
                    give(name, index, everyone, None)
        return max((rounds[owner] + 1 for owner in filled), default=0)

    def matrices(self, rank: int | None = None) -> Iterator[tuple[Matrix, int, int | None]]:
        """All, or those of one owner: each with its owner, and its round if it travels."""
        for name, places in self._places.items():
            for index, (owner, number) in places.items():
                if rank in (None, owner):
                    yield self._matrix(name, index), owner, number

    def route(self, matrix: Matrix, owner: int) -> Route:
        plan = self._plan
        name = matrix.name
        bucket = plan.bucket_of(name)
        this_replica = plan.shard_index(bucket, owner).replica
        primary = plan.primary(bucket)
        holders = {replica: plan.holders(name, matrix.box, replica) for replica in {this_replica, primary}}
        gather = [Move(name, box, rank, owner) for rank, box, _ in holders[this_replica]]
        return Route(
            matrix, owner, gather, [Move(name, box, owner, rank) for rank, box, _ in holders[primary]]
        )

    def rounds(self, rank: int) -> list[Round]:
        """Only the moves that start or end at this rank."""
        plan = self._plan
        rounds = [Round([], [], []) for _ in range(self._round_count)]
        for matrix, _, number in self.matrices(rank):
            if number is not None:
                route = self.route(matrix, rank)
                rounds[number].owned.append(matrix)
                rounds[number].gather.extend(route.gather)
                rounds[number].scatter.extend(route.scatter)
        for name, box, primary in (held for held in plan.state(rank) if held.name in self._heights):
            bucket = plan.bucket_of(name)
            height = self._heights[name]
            replica = plan.shard_index(bucket, rank).replica
            for index in range(box.start[0] // height, math.ceil(box.stop[0] / height)):
                owner, number = self._places[name][index]
                if owner == rank or number is None:
                    continue
                gives = plan.shard_index(bucket, owner).replica == replica
                if (gives or primary) and (part := box.intersect(self._matrix(name, index).box)):
                    rounds[number].gather.extend([Move(name, part, rank, owner)] * gives)
                    rounds[number].scatter.extend([Move(name, part, owner, rank)] * primary)
        return rounds


def plan_owners(plan: Plan, pp_rank: int) -> list[Route]:
    """Every route of one pipeline rank. In a large job they are too many."""
    ownership = Ownership(plan, pp_rank)
    return [ownership.route(matrix, owner) for matrix, owner, _ in ownership.matrices()]
