"""Where every tensor lives: the box that a rank computes with, and the boxes whose state it keeps.

One rule covers every kind of parallelism. The ranks that compute with the same box are its *sharers*.
Each has a part of its gradient, so a reduce-scatter among them gives the true gradient, in shards.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from pretrain.arch.model import first_trained_unit, model_specs, unit_flops
from pretrain.arch.specs import SPLIT_BY, TensorSpec
from pretrain.config import Config
from pretrain.sharding.boxes import Box, share
from pretrain.sharding.cuts import Cuts, cut_evenly, cut_for_owners
from pretrain.sharding.fp8_gathers import gathered_in_fp8
from pretrain.sharding.mesh import Mesh, Place
from pretrain.sharding.pipeline import balance_stages, schedule_of, stage_count, stage_rank


class Split(NamedTuple):
    """Which pipeline ranks hold a tensor, and in how many parts along `tp` and `ep`."""

    pp_ranks: tuple[int, ...]
    tp_parts: int
    ep_parts: int


@dataclass(frozen=True, eq=False)
class BucketPlan:
    """Tensors that the same units use and the same ranks share. They travel together."""

    specs: tuple[TensorSpec, ...]
    units: tuple[int, ...]
    split: Split
    full_precision: bool
    frozen: bool
    in_fp8: bool  # whether training gathers it so, where it has several shards


class ShardIndex(NamedTuple):
    """A rank's position among a bucket's sharers."""

    shard: int
    replica: int


class StateBox(NamedTuple):
    name: str
    box: Box
    primary: bool


class Holder(NamedTuple):
    rank: int
    box: Box
    primary: bool


class Plan:
    def __init__(
        self,
        config: Config,
        world_size: int,
        specs: dict[str, TensorSpec] | None = None,
        stages: list[range] | None = None,
        dealt: bool = True,
    ) -> None:
        """`specs` and `stages` make the plan of only a sample of the model, as the planner does.

        Buckets are `dealt` among the replicas, which so share the saving. If not, the first is primary.
        """
        self.config = config
        self.mesh = Mesh.of(config, world_size)
        self.specs = specs or model_specs(config.model)
        self.stages = stages or balance_stages(
            unit_flops(config.model, max(config.data.seq_lens)), stage_count(config)
        )
        self.stage_ranks = [stage_rank(s, self.mesh.pp, schedule_of(config)) for s in range(len(self.stages))]
        self._pp_rank = {unit: self.stage_ranks[s] for s, units in enumerate(self.stages) for unit in units}
        self.first_trained_unit = first_trained_unit(self.specs.values(), self.stages[-1].stop)

        in_fp8 = gathered_in_fp8(self)
        alike = defaultdict(list)
        for spec in self.specs.values():
            alike[spec.units, self.split(spec), spec.full_precision, spec.frozen, spec.name in in_fp8].append(
                spec
            )
        self.buckets = [BucketPlan(tuple(specs), *key) for key, specs in alike.items()]
        self._bucket_of = {spec.name: bucket for bucket in self.buckets for spec in bucket.specs}
        self._sharers: dict[Split, list[list[int]]] = {}
        self._cuts: dict[tuple[BucketPlan, tuple[int, int]], Cuts] = {}
        self._primaries = self._deal() if dealt else {}

    def _deal(self) -> dict[BucketPlan, int]:
        """Largest first, each bucket goes to the replica that has the least so far."""
        sizes = {bucket: sum(spec.size for spec in bucket.specs) for bucket in self.buckets}
        loads: dict[tuple, list[int]] = {}
        primaries = {}
        for bucket in sorted(self.buckets, key=lambda bucket: -sizes[bucket]):
            replicas = min(self.replica_count(bucket), len(self.buckets))
            load = loads.setdefault((bucket.split.pp_ranks, replicas), [0] * replicas)
            primaries[bucket] = load.index(min(load))
            load[primaries[bucket]] += sizes[bucket]
        return primaries

    def primary(self, bucket: BucketPlan) -> int:
        """The replica that saves the bucket, counts it in norms, and hands Muon's result to the others."""
        return self._primaries.get(bucket, 0)

    def bucket_of(self, name: str) -> BucketPlan:
        return self._bucket_of[name]

    def has_owner(self, spec: TensorSpec) -> bool:
        """Whether its update rule needs whole matrices."""
        return spec.rule_spec(self.config).whole_matrices

    def split(self, spec: TensorSpec) -> Split:
        mesh_axes = {SPLIT_BY.get(axis) for axis in spec.axes}
        tp_parts = self.mesh.tp if "tp" in mesh_axes else 1
        if "kv_heads" in spec.axes:  # where tp does not divide them, neighbouring ranks share some
            tp_parts = math.gcd(tp_parts, self.config.model.key_heads)
        tp_parts = math.gcd(tp_parts, spec.heads or 0)
        pp_ranks = tuple(sorted({self._pp_rank[unit] for unit in spec.units}))
        return Split(pp_ranks, tp_parts, self.mesh.ep if "ep" in mesh_axes else 1)

    def _part(self, split: Split, place: Place) -> tuple[int, int]:
        return place.tp * split.tp_parts // self.mesh.tp, place.dp % split.ep_parts

    def compute_box(self, spec: TensorSpec, rank: int) -> Box:
        split = self.split(spec)
        tp_part, ep_part = self._part(split, self.mesh.place(rank))
        parts = {"tp": (split.tp_parts, tp_part), "ep": (split.ep_parts, ep_part)}
        box = Box.whole(spec.shape)
        for index, axis in enumerate(spec.axes):
            if axis in SPLIT_BY:
                box = box.narrow(index, share(spec.shape[index], *parts[SPLIT_BY[axis]]))
        return box

    def units_of(self, pp_rank: int) -> list[int]:
        return [unit for unit, rank_units in self._pp_rank.items() if rank_units == pp_rank]

    def buckets_of(self, rank: int) -> list[BucketPlan]:
        pp_rank = self.mesh.place(rank).pp
        return [bucket for bucket in self.buckets if pp_rank in bucket.split.pp_ranks]

    def sharers(self, bucket: BucketPlan) -> list[list[int]]:
        """For each part of the bucket, the ranks that compute with it. Parts along `tp` are neighbours."""
        split = bucket.split
        if split not in self._sharers:
            self._sharers[split] = self.mesh.grouped_by(
                lambda place: self._part(split, place) if place.pp in split.pp_ranks else None
            )
        return self._sharers[split]

    def _sharer_count(self, bucket: BucketPlan) -> int:
        mesh = self.mesh
        split = bucket.split
        return len(split.pp_ranks) * (mesh.dp // split.ep_parts) * mesh.cp * (mesh.tp // split.tp_parts)

    def shard_count(self, bucket: BucketPlan) -> int:
        return math.gcd(self._sharer_count(bucket), self.config.parallel.shard_size or 0)

    def replica_count(self, bucket: BucketPlan) -> int:
        return self._sharer_count(bucket) // self.shard_count(bucket)

    def shard_groups(self, bucket: BucketPlan) -> list[list[int]]:
        """Here and in `replica_groups`, ranks that would be alone are left out."""
        size = self.shard_count(bucket)
        parts = self.sharers(bucket) if size > 1 else []
        return [ranks[at : at + size] for ranks in parts for at in range(0, len(ranks), size)]

    def replica_groups(self, bucket: BucketPlan) -> list[list[int]]:
        size = self.shard_count(bucket)
        parts = self.sharers(bucket) if self.replica_count(bucket) > 1 else []
        return [ranks[shard::size] for ranks in parts for shard in range(size)]

    def shard_index(self, bucket: BucketPlan, rank: int) -> ShardIndex:
        mesh = self.mesh
        split = bucket.split
        place = self.mesh.place(rank)
        data_ranks = mesh.dp // split.ep_parts
        tp_ranks = mesh.tp // split.tp_parts
        position = split.pp_ranks.index(place.pp) * data_ranks + place.dp // split.ep_parts
        position = (position * mesh.cp + place.cp) * tp_ranks + place.tp % tp_ranks
        replica, shard = divmod(position, self.shard_count(bucket))
        return ShardIndex(shard, replica)

    def cuts(self, bucket: BucketPlan, rank: int) -> Cuts:
        key = (bucket, self._part(bucket.split, self.mesh.place(rank)))
        if key not in self._cuts:
            boxes = {spec.name: self.compute_box(spec, rank) for spec in bucket.specs}
            shards = self.shard_count(bucket)
            if bucket.split.tp_parts == 1 and any(map(self.has_owner, bucket.specs)):
                self._cuts[key] = cut_for_owners(bucket.specs, boxes, shards, turn=bucket.units[0])
            else:
                self._cuts[key] = cut_evenly(bucket.specs, boxes, shards)
        return self._cuts[key]

    def state(self, rank: int) -> list[StateBox]:
        """The boxes whose master weights and optimizer state a rank keeps."""
        boxes = []
        for bucket in self.buckets_of(rank):
            index = self.shard_index(bucket, rank)
            layout = self.cuts(bucket, rank)
            primary = index.replica == self.primary(bucket)
            for name in layout.boxes:
                boxes += [StateBox(name, box, primary) for box in layout.state_boxes(name, index.shard)]
        return boxes

    def holders(self, name: str, within: Box | None = None, replica: int | None = None) -> list[Holder]:
        """The same as `state`, for one tensor and all ranks; or for some whole rows of it and one replica."""
        bucket = self._bucket_of[name]
        shape = self.specs[name].shape
        within = within or Box.whole(shape)
        shards = self.shard_count(bucket)
        split = bucket.split
        top = within.start[0]
        bottom = within.stop[0]
        experts = shape[0] // split.ep_parts
        parts = self.sharers(bucket)[top // experts * split.tp_parts : -(-bottom // experts) * split.tp_parts]
        replicas = range(self.replica_count(bucket)) if replica is None else [replica]
        holders = []
        primary = self.primary(bucket)
        for ranks in parts:
            layout = self.cuts(bucket, ranks[0])
            for shard in layout.shards_of(name, top, bottom):
                for box in filter(None, map(within.intersect, layout.state_boxes(name, shard))):
                    holders += [Holder(ranks[at * shards + shard], box, at == primary) for at in replicas]
        return holders
