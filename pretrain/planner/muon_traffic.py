"""The elements that travel to the matrices' owners, back to the primaries, and on to the other replicas."""

import functools
import math
from collections import Counter
from typing import NamedTuple

from pretrain.config import Config
from pretrain.planner.footprint import Footprint
from pretrain.sharding.mesh import Mesh
from pretrain.sharding.owners import plan_owners
from pretrain.sharding.plan import Plan

MOST_COUNTED_RANKS = 8
MOST_COUNTED_MATRICES = 1024


class MuonElements(NamedTuple):
    mean: float  # what a rank takes as an owner
    owned: float  # the same for the busiest, since matrices come whole
    returned: float  # what the busiest primary gets back, which is at least its shard of one bucket
    replicated: float  # what a broadcast passes through each rank


@functools.lru_cache(maxsize=4096)
def muon_elements(rank: Footprint, ranks: int) -> MuonElements:
    """For a pipeline stage of this many ranks."""
    mean = returned = replicated = 0.0
    largest = 1
    for bucket, count in rank.buckets.items():
        if travelling := bucket.scattered + bucket.unbroken * (1 - 1 / bucket.replicas):
            mean += count * travelling / ranks
            largest = max(largest, *(short * long for short, long, _ in bucket.matrices))
            returned = max(returned, travelling * bucket.replicas / ranks)
        if bucket.replicas > 1:
            replicated += count * (bucket.scattered + bucket.unbroken) * bucket.replicas / ranks
    return MuonElements(mean, math.ceil(mean / largest) * largest, max(returned, mean), replicated)


def muon_sent(config: Config, mesh: Mesh, rank: Footprint) -> tuple[float, float]:
    """What the ranks of a stage send on average, and what the busiest does.

    Among a few ranks an owner may hold nearly all of its matrix already, so there the routes are counted.
    Among many it holds an even share, on average.
    """
    ranks = mesh.size // mesh.pp
    matrices = 0
    there = broadcast = 0.0
    for bucket, count in rank.buckets.items():
        matrices += count * sum(number for _, _, number in bucket.matrices)
        there += count * bucket.scattered * (1 - bucket.replicas / ranks) / ranks
        broadcast += count * (bucket.scattered + bucket.unbroken) * (bucket.replicas - 1) / ranks
    mean, owned, _, _ = muon_elements(rank, ranks)
    if mean and ranks <= MOST_COUNTED_RANKS and matrices <= MOST_COUNTED_MATRICES:
        sent: Counter[int] = Counter()
        for route in plan_owners(Plan(config, mesh.size), rank.pp_rank):
            for move in route.gather + route.scatter:
                sent[move.source] += move.box.size * (move.source != move.target)
        return sent.total() / ranks + broadcast, max(sent.values()) + broadcast
    back = mean - sum(count * bucket.scattered for bucket, count in rank.buckets.items()) / ranks**2
    return there + back + broadcast, there + back + owned - mean + broadcast
