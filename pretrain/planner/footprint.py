"""The buckets of each pipeline rank, as sizes alone. Quick enough to compare thousands of layouts."""

import functools
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from pretrain.arch.block import BlockSpec
from pretrain.arch.fp8 import fp8_specs
from pretrain.arch.layer import LayerSpec
from pretrain.arch.method import methods_in, stream_count
from pretrain.arch.model import first_trained_unit, model_specs, unit_flops, unit_specs
from pretrain.arch.specs import TensorSpec
from pretrain.arch.state import matrix_slots, sharded_slots
from pretrain.arch.teacher import teacher_config
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.sharding.mesh import Mesh
from pretrain.sharding.pipeline import balance_stages, schedule_of, stage_count, stage_rank
from pretrain.sharding.plan import BucketPlan, Plan, Split


@dataclass(frozen=True, eq=False)
class BucketSize:
    """In elements, on the rank with the largest part."""

    shard: int
    shards: int
    replicas: int
    uses: int  # units that compute with it
    full_precision: bool
    slots: float  # optimizer state, on an average rank
    matrices: tuple[
        tuple[int, int, int], ...
    ]  # those with owners, over all ranks: short side, long side, count
    in_fp8: int  # elements of the whole bucket that are cast to fp8
    scattered: int  # elements of the matrices that no rank holds whole
    split: Split
    frozen: bool
    gathered_in_fp8: bool
    streamed: float  # the most of its offloaded state that one pass of the update needs

    @property
    def whole(self) -> int:
        return self.shard * self.shards

    @functools.cached_property
    def unbroken(self) -> int:
        return sum(map(math.prod, self.matrices)) - self.scattered


@dataclass(frozen=True, eq=False)
class UnitKind:
    """The embedding, the head, or the blocks that are alike."""

    name: str  # embedding, block or head
    spec: LayerSpec
    flops: int
    buckets: tuple[BucketSize, ...]
    in_fp8: tuple[TensorSpec, ...]
    tensors: tuple[TensorSpec, ...]
    has_backward: bool  # not if it is frozen, and all before it too


@dataclass(frozen=True, eq=False)
class Footprint:
    pp_rank: int
    stages: list[Counter[UnitKind]]
    units: Counter[UnitKind]
    buckets: Counter[BucketSize]


class Footprints:
    """For one model, optimizer and sequence length."""

    def __init__(self, config: Config) -> None:
        teacher = teacher_config(config)
        self.teacher: Footprints | None = Footprints(teacher) if teacher else None
        self._units = unit_specs(config.model)
        self._flops = unit_flops(config.model, max(config.data.seq_lens))
        self._stages = functools.cache(lambda count: balance_stages(self._flops, count))
        specs = model_specs(config.model)
        for block in (unit for unit in self._units if isinstance(unit, BlockSpec)):
            for layer in block, *block.layers:
                if not layer.knows_its_memory:
                    raise UserError(
                        f"{type(layer).__name__} does not say what it keeps for backward, so its memory "
                        "cannot be estimated. Give it a method `saved_per_token`."
                    )
        tensors: list[list[object]] = [[] for _ in self._units]
        for spec in specs.values():
            for unit in spec.units:
                tensors[unit].append(
                    replace(spec, name="", units=(len(spec.units),), joined=spec.joined and "")
                )
        # One unit of each kind holds every kind of bucket, and their plan takes no time to make.
        firsts: dict[object, int] = {}
        self._like = [
            firsts.setdefault((self._flops[unit], *stage_tensors), unit)
            for unit, stage_tensors in enumerate(tensors)
        ]
        self._sample = {name: spec for name, spec in specs.items() if set(spec.units) & set(self._like)}
        self._in_fp8 = fp8_specs(config)
        self.fp8_experts = any("expert" in spec.axes for spec in self._in_fp8.values())
        self.streams = stream_count(config.model)
        self.sums_over_sequences = (
            config.model.moe.experts > 0
            or config.model.branch_conv > 0
            or any(method.reduces_over_sequences for method in methods_in(config))
        )
        self._first_trained = first_trained_unit(specs.values(), len(self._units))
        self._kinds: dict[tuple, list[UnitKind]] = {}
        self._known: dict[tuple, list[Footprint]] = {}

    def of(self, config: Config, mesh: Mesh) -> list[Footprint]:
        """One for each pipeline rank."""
        schedule = schedule_of(config)
        ends = 1 if schedule == "zbv" else min(mesh.pp, 2)  # ranks with the embedding or the head
        fp8_gathers = bool(self._in_fp8) and config.parallel.shard == "parameters"  # have their own buckets
        key = (mesh, stage_count(config), config.parallel.shard_size, ends, fp8_gathers)
        if key not in self._known:
            alike = (mesh.size // mesh.pp, ends, mesh.tp, mesh.ep, config.parallel.shard_size, fp8_gathers)
            if alike not in self._kinds:
                self._kinds[alike] = self._unit_kinds(config, mesh, ends)
            kinds = self._kinds[alike]
            stages = self._stages(stage_count(config))
            counted: list[list[Counter[UnitKind]]] = [[] for _ in range(mesh.pp)]
            for stage, units in enumerate(stages):
                counted[stage_rank(stage, mesh.pp, schedule)].append(Counter(kinds[unit] for unit in units))
            self._known[key] = [_footprint(rank, stage_specs) for rank, stage_specs in enumerate(counted)]
        return self._known[key]

    def _unit_kinds(self, config: Config, mesh: Mesh, ends: int) -> list[UnitKind]:
        """Of a pipeline, only its two ends matter here: a tied embedding lies on both."""
        head = len(self._units) - 1
        last = config.model.layers + 1
        stages = [range(last), range(last, head + 1)] if ends == 2 else [range(head + 1)]
        parallel = config.parallel.model_copy(update={"pp": ends, "interleave": 1})
        plan = Plan(
            config.model_copy(update={"parallel": parallel}),
            mesh.size // mesh.pp * ends,
            self._sample,
            stages,
        )
        sizes = {bucket: _size(plan, bucket, self._in_fp8) for bucket in plan.buckets}
        kinds = {
            unit: UnitKind(
                {0: "embedding", head: "head"}.get(unit, "block"),
                self._units[unit],
                self._flops[unit],
                tuple(size for bucket, size in sizes.items() if unit in bucket.units),
                tuple(spec for spec in self._in_fp8.values() if unit in spec.units),
                tuple(spec for spec in self._sample.values() if unit in spec.units),
                unit >= self._first_trained,
            )
            for unit in set(self._like)
        }
        return [kinds[like] for like in self._like]


def _footprint(pp_rank: int, stages: list[Counter[UnitKind]]) -> Footprint:
    units: Counter[UnitKind] = sum(stages, Counter())
    buckets: Counter[BucketSize] = Counter()
    for kind, count in units.items():
        for bucket in kind.buckets:
            buckets[bucket] = 1 if bucket.uses > 1 else buckets[bucket] + count
    return Footprint(pp_rank, stages, units, buckets)


def _size(plan: Plan, bucket: BucketPlan, in_fp8: Collection[str]) -> BucketSize:
    mesh = plan.mesh
    split = bucket.split
    config = plan.config
    cuts = plan.cuts(bucket, 0)
    shards = plan.shard_count(bucket)
    slots = (
        sum(len(sharded_slots(spec, config)) * cuts.boxes[spec.name].size for spec in bucket.specs) / shards
    )
    # The last pass needs the master weights, and with them the slots of a rule that has no owners.
    stepped = sum(
        cuts.boxes[spec.name].size * (1 if plan.has_owner(spec) else 1 + len(sharded_slots(spec, config)))
        for spec in bucket.specs
    )
    matrices = []
    scattered = 0
    for spec in bucket.specs:
        if plan.has_owner(spec):
            slots += sum(map(math.prod, matrix_slots(spec, config).values())) * mesh.pp / mesh.size
            short, long = sorted(spec.shape[-2:])
            matrices.append((short, long, math.prod(spec.shape[:-2])))
            start = cuts.offsets[spec.name]
            size = short * long
            edges = range(-start % cuts.shard_length, cuts.boxes[spec.name].size, cuts.shard_length)
            if split.tp_parts > 1 or cuts.shard_length < size:
                scattered += spec.size
            else:  # only those that a shard's edge cuts through
                scattered += size * split.ep_parts * sum(edge % size > 0 for edge in edges)
    return BucketSize(
        cuts.shard_length,
        shards,
        plan.replica_count(bucket),
        len(bucket.units),
        bucket.full_precision,
        slots,
        tuple(matrices),
        sum(cuts.boxes[spec.name].size for spec in bucket.specs if spec.name in in_fp8),
        scattered,
        split,
        bucket.frozen,
        bucket.in_fp8 and shards > 1,
        0 if bucket.frozen else max(slots, stepped / shards),
    )
