"""How long the compute stream waits for the buckets' collectives, and for Muon's."""

import functools
import math
from collections import Counter
from typing import NamedTuple

from pretrain.planner.estimate import Estimate
from pretrain.planner.footprint import BucketSize, Footprint, UnitKind
from pretrain.planner.muon_traffic import muon_elements
from pretrain.planner.speeds import Speeds
from pretrain.planner.timeline import Timeline
from pretrain.planner.unit_time import UnitTime
from pretrain.sharding.owners import ROUND_ELEMENTS


class Traffic(NamedTuple):
    """Seconds."""

    exposed: float
    total: float


class _Pass(NamedTuple):
    """A unit's forward or backward pass, with the collectives that start before it and end with it."""

    kind: UnitKind | None  # None: before the step's first pass, or after its last
    backward: bool
    gathers: tuple[BucketSize, ...]
    reduces: tuple[BucketSize, ...]


class _Visit(NamedTuple):
    kind: UnitKind
    backward: bool
    buckets: dict[object, BucketSize]  # by what tells it from the equal buckets of other units
    repeats: int


def _visits(rank: Footprint, micro_batches: int) -> list[_Visit]:
    """The step's passes. Of alike units or micro-batches in a row, one stands for all the middle ones."""

    def shortened(count: int) -> list[int]:
        return [1, count - 2, 1] if count > 2 else [1] * count

    units: list[tuple[UnitKind, dict[object, BucketSize], int]] = []
    for kind, count in (run for stage in rank.stages for run in stage.items()):
        for repeats in shortened(count):
            buckets: dict[object, BucketSize] = {
                bucket if bucket.uses > 1 else (bucket, len(units)): bucket for bucket in kind.buckets
            }
            units.append((kind, buckets, repeats))
    visits = []
    for batches in shortened(micro_batches):
        visits += [_Visit(kind, False, buckets, batches * repeats) for kind, buckets, repeats in units]
        visits += [
            _Visit(kind, True, buckets, batches * repeats)
            for kind, buckets, repeats in reversed(units)
            if kind.has_backward
        ]
    return visits


@functools.lru_cache(maxsize=4096)
def _passes(rank: Footprint, micro_batches: int, short_lived: bool) -> Counter[_Pass]:
    """As engine/scheduler.py: beside a pass run the next one's gathers, and the last one's reductions."""
    visits = _visits(rank, micro_batches)
    last_use = {key: index for index, visit in enumerate(visits) for key in visit.buckets}
    gathered = set(visits[0].buckets)
    summing: set[object] = set()
    reduces: list[BucketSize] = []
    passes = Counter([_Pass(None, False, tuple(visits[0].buckets.values()), ())])
    for index, visit in enumerate(visits):
        upcoming = visits[index + 1].buckets if index + 1 < len(visits) else {}
        gathers = tuple(bucket for key, bucket in upcoming.items() if key not in gathered)
        gathered.update(upcoming)
        passes[_Pass(visit.kind, visit.backward, gathers, tuple(reduces))] += visit.repeats

        if visit.backward or visit.kind.name == "head":
            summing.update(visit.buckets)
        reduces = []
        for key, bucket in visit.buckets.items():
            if index == last_use[key] or (short_lived and bucket.shards > 1 and key not in upcoming):
                gathered.discard(key)
                if key in summing:
                    summing.remove(key)
                    reduces.append(bucket)
    passes[_Pass(None, True, (), tuple(reduces))] += 1
    return passes


def _stride(bucket: BucketSize) -> int:
    """How far apart the ranks lie that share it."""
    return bucket.split.tp_parts * bucket.split.ep_parts


class BucketTimer:
    def __init__(self, estimate: Estimate, speeds: Speeds) -> None:
        self.estimate = estimate
        self.speeds = speeds
        self.mesh = estimate.mesh
        self.overlap = estimate.config.parallel.overlap

    def shards(self, rank: Footprint, times: dict[UnitKind, UnitTime]) -> Traffic:
        """The gathers and reductions."""
        estimate = self.estimate
        short_lived = estimate.config.parallel.shard == "parameters" and self.mesh.pp == 1
        # Otherwise the middle micro-batches move no bucket.
        micro_batches = estimate.micro_batches if short_lived else min(estimate.micro_batches, 2)
        gather = {bucket: self._gather_seconds(bucket) for bucket in rank.buckets}
        reduce = {bucket: self._reduce_seconds(bucket) for bucket in rank.buckets}
        names = {bucket: self._communicator(bucket) for bucket in rank.buckets}

        exposed = total = 0.0
        for (kind, backward, gathers, reduces), count in _passes(rank, micro_batches, short_lived).items():
            queues: dict[str, float] = {}
            for buckets, seconds in (gathers, gather), (reduces, reduce):
                for bucket in buckets:
                    queues[names[bucket]] = queues.get(names[bucket], 0) + seconds[bucket]
            total += count * sum(queues.values())
            waits = [sum(queues.values()) if self.speeds.shares_links else max(queues.values(), default=0)]
            if kind is not None and self.overlap:
                beside = self._beside(times[kind], backward)
                waits = [0, waits[0] - beside.now]
                # The unit's own collectives queue behind these, where they share a communicator.
                waits += [queues.get(axis, 0) - start for axis, start in beside.first_use.items()]
            exposed += count * max(waits)
        return Traffic(exposed, total)

    def replicas(self, rank: Footprint, times: dict[UnitKind, UnitTime]) -> Traffic:
        """Each all-reduce starts in the last micro-batch's backward, and only the update waits for it."""
        timeline = Timeline()
        stage = self.mesh.size // self.mesh.pp
        end = 0.0
        for kind, count in reversed(rank.units.items()):
            seconds = 0.0
            for bucket in kind.buckets:
                size = self.estimate.replica_bytes(bucket) / min(bucket.uses, 2)
                seconds += self.speeds.ring(size, bucket.replicas, max(1, stage // bucket.replicas))
            backward = self._beside(times[kind], True).now * self.overlap
            # Among alike units, either the first one's all-reduce or the last one's starts the longest queue.
            timeline.compute(backward)
            timeline.start("replicas", (count - 1) * seconds)
            timeline.compute((count - 1) * backward)
            end = max(end, timeline.start("replicas", seconds))
        return Traffic(max(0, end - timeline.now), timeline.communicating)

    def muon(self, rank: Footprint, transforming: float) -> Traffic:
        """As optim/owners.py: while one round is transformed, the next arrives and the one before leaves.

        All wait for the busiest link: an owner's on the way there, and its or a primary's back.
        """
        stage = self.mesh.size // self.mesh.pp
        _, owned, returned, replicated = muon_elements(rank, stage)
        broadcast = self.speeds.direct(replicated * self.estimate.itemsize, stage)
        if not owned:
            return Traffic(broadcast, broadcast)
        largest = max(short * long for bucket in rank.buckets for short, long, _ in bucket.matrices)
        rounds = math.ceil(owned / max(largest, ROUND_ELEMENTS))
        arriving = self.speeds.direct(owned / rounds * self.estimate.itemsize, stage)
        leaving = self.speeds.direct(max(owned, returned) / rounds * self.estimate.itemsize, stage)
        total = rounds * (arriving + leaving) + broadcast
        hidden = min((rounds - 1) * (arriving + leaving), transforming)
        return Traffic(total - hidden, total)

    def _beside(self, time: UnitTime, backward: bool) -> Timeline:
        """A zero-bubble schedule reduces a bucket after its deferred weight gradients."""
        if not backward:
            return time.forward
        if not time.deferred:
            return time.backward
        timeline = Timeline()
        timeline.compute(time.deferred)
        return timeline

    def _gather_seconds(self, bucket: BucketSize) -> float:
        return self.speeds.ring(self.estimate.gather_bytes(bucket), bucket.shards, _stride(bucket))

    def _reduce_seconds(self, bucket: BucketSize) -> float:
        collective = self.speeds.all_to_all if self.estimate.is_rounded(bucket) else self.speeds.ring
        return collective(self.estimate.reduce_bytes(bucket), bucket.shards, _stride(bucket))

    def _communicator(self, bucket: BucketSize) -> str:
        """Groups with the same members share one. It then has the name of that axis."""
        mesh = self.mesh
        if bucket.split.ep_parts > 1:
            return "experts' shards"
        if bucket.split.tp_parts < mesh.tp:
            return "tp" if bucket.shards == mesh.tp else "shards across tp"
        if mesh.cp > 1:
            return "cp" if bucket.shards == mesh.cp else "shards"
        return "ep" if bucket.shards == mesh.ep else "shards"
