"""Searches the layouts of a model on a cluster, by formula alone."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pretrain.comm.devices import Device
from pretrain.config import Config
from pretrain.planner.estimate import Estimate
from pretrain.planner.footprint import Footprints, UnitKind
from pretrain.planner.step_time import StepTime, speeds_of
from pretrain.planner.unit_time import UnitTime
from pretrain.sharding.checks import check_layout, layout_problem, with_parallel, working_layouts
from pretrain.sharding.sequence import padded_length

USABLE_MEMORY = 0.9  # the rest is left to the runtime and fragmentation
AXES = ("parallel.tp", "parallel.cp", "parallel.pp", "parallel.ep")
CHOICES = (
    "parallel.sequence_chunks",
    "parallel.pp_schedule",
    "parallel.interleave",
    "parallel.shard",
    "parallel.shard_size",
    "parallel.offload",
    "train.micro_batch",
    "train.recompute",
)
MOST_MICRO_BATCH_TOKENS = 2**15  # more gains no speed
MOST_MICRO_BATCH_SIZES = 4
SEQUENCE_CHUNKS = (2, 4, 8)
AS_FAST = 1.02  # the estimates cannot tell layouts apart that are closer than this
MOST_SHAPES = 64  # the search ends when this many choices of tp, cp and pp have fitted


@dataclass(frozen=True)
class Candidate:
    estimate: Estimate
    memory: dict[str, int]  # of the fullest rank
    seconds: dict[str, float]  # of the slowest

    @property
    def memory_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def traffic(self) -> dict[str, int]:
        """For each axis, the most that any rank sends."""
        ranks = [self.estimate.sent(rank, busiest=True) for rank in _distinct_ranks(self.estimate)]
        return {axis: max(sent[axis] for sent in ranks) for axis in ranks[0]}

    @property
    def values(self) -> dict[str, Any]:
        """Every key that the search chooses, so that they override whatever an experiment sets."""
        return {key: value_of(self.estimate.config, key) for key in (*AXES, *CHOICES)}

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={'null' if value is None else value}" for key, value in self.values.items()]


def value_of(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def _distinct_ranks(estimate: Estimate) -> list[int]:
    """Of pipeline ranks with the same units, the first holds the most activations. The last defers most."""
    orders = [estimate.ranks[::-1]] + [estimate.ranks] * (estimate.schedule != "1f1b")
    ends = ({frozenset(rank.units.items()): rank.pp_rank for rank in order} for order in orders)
    return list(dict.fromkeys(rank for end in ends for rank in end.values()))


def _by_speed(layout: Candidate) -> tuple[float, int]:
    return layout.step_seconds, layout.memory_bytes


def _about_as_fast(layouts: Iterable[Candidate]) -> list[Candidate]:
    """The fastest, and then those that come close to it."""
    ranked = sorted(layouts, key=_by_speed)
    return [layout for layout in ranked if layout.step_seconds <= AS_FAST * ranked[0].step_seconds]


class Search:
    """Keys in `fixed` keep their values. None of the others changes the run's result."""

    def __init__(
        self, config: Config, world_size: int, device: Device, fixed: set[str], limit: float = math.inf
    ) -> None:
        self.config = config
        self.world_size = world_size
        self.device = device
        self.fixed = fixed
        self.kind = "cpu" if device.name == "cpu" else "cuda"
        self.limit = min(limit, USABLE_MEMORY * device.memory)
        self.smallest: Candidate | None = None  # of those that do not fit
        self._footprints = Footprints(config)
        self._unit_times: defaultdict[tuple, dict[UnitKind, UnitTime]] = defaultdict(dict)

    def layouts(self, most_shapes: int = MOST_SHAPES) -> list[Candidate]:
        """First the one to take: of those about as fast as any, that with the most free memory.

        The fastest that fits of each mesh and kind of sharding follow, in order of speed. They offload the
        optimizer only if none fits otherwise, since that needs host memory which the job may not have.
        """
        offloads = ["none", "optimizer"] if self.kind == "cuda" else ["none"]
        for offload in self._options("parallel.offload", offloads):
            if families := self._families(offload, most_shapes):
                contenders = _about_as_fast(itertools.chain.from_iterable(families))
                chosen = min(contenders, key=lambda layout: layout.memory_bytes)
                others = [family[0] for family in families if family[0] is not chosen]
                return [chosen, *sorted(others, key=_by_speed)]
        return []

    def _families(self, offload: str, most_shapes: int) -> list[list[Candidate]]:
        """For each mesh and kind of sharding, the best that fit."""
        config = with_parallel(
            self.config,
            offload=offload,
            pp_schedule=self._options("parallel.pp_schedule", ["1f1b"])[0],
            sequence_chunks=self._options("parallel.sequence_chunks", [1])[0],
        )
        meshes = [mesh for mesh in working_layouts(config, self.world_size) if self._keeps(mesh, *AXES)]
        if not meshes:
            check_layout(config, self.world_size)
        families: list[list[Candidate]] = []
        shapes: set[tuple[int, ...]] = set()
        for mesh in sorted(meshes, key=self._promise):
            shape = mesh.parallel.tp, mesh.parallel.cp, mesh.parallel.pp
            if len(shapes | {shape}) > most_shapes:
                break
            for family in filter(None, map(self._best, self._shardings(mesh))):
                families.append(family)
                shapes.add(shape)
        return families

    def timed(self, sized: Candidate) -> Candidate:
        estimate = sized.estimate
        config = estimate.config
        # Of the keys that the search chooses, these decide a unit's passes.
        alike = estimate.mesh, estimate.tokens, estimate.schedule == "1f1b", config.train.recompute
        times = self._unit_times[alike, config.parallel.sequence_chunks]
        time = StepTime(estimate, speeds_of(self.device, estimate), times)
        seconds = map(time.seconds, _distinct_ranks(estimate))
        return replace(sized, seconds=max(seconds, key=lambda phases: sum(phases.values())))

    def _promise(self, mesh: Config) -> tuple[float, ...]:
        """First the meshes that leave no rank idle and keep `tp` in a node, and of those the least split."""
        tp = mesh.parallel.tp
        cp = mesh.parallel.cp
        pp = mesh.parallel.pp
        ranks_a_row = self.world_size / (tp * cp * pp * mesh.train.global_batch)
        return max(1, ranks_a_row), tp > self.device.gpus_per_node, tp * cp * pp

    def _keeps(self, layout: Config, *keys: str) -> bool:
        return all(
            value_of(layout, key) == value_of(self.config, key) for key in self.fixed.intersection(keys)
        )

    def _options(self, key: str, values: list[Any]) -> list[Any]:
        return [value_of(self.config, key)] if key in self.fixed else list(dict.fromkeys(values))

    def _shardings(self, mesh: Config) -> Iterator[list[Config]]:
        parallel = mesh.parallel
        sharers = self.world_size // (parallel.tp * parallel.pp)
        most_stages = self.config.model.layers // parallel.pp
        interleaves = [1, min(2, most_stages), min(4, most_stages)] if parallel.pp > 1 else [1]
        # A pipeline keeps whole buckets through the step, so it gains nothing from sharding the parameters.
        shards = ["optimizer", "parameters"] if parallel.pp == 1 and sharers > 1 else ["optimizer"]
        for shard in self._options("parallel.shard", shards):
            nodes = (1, 8) if shard == "parameters" else ()
            groups = [
                math.gcd(sharers, max(1, count * self.device.gpus_per_node // parallel.tp)) for count in nodes
            ]
            sizes = [None, *(size for size in groups if 1 < size < sharers)]
            choices = itertools.product(
                self._options("parallel.interleave", interleaves), self._options("parallel.shard_size", sizes)
            )
            variants = (
                with_parallel(mesh, shard=shard, interleave=n, shard_size=size) for n, size in choices
            )
            yield [variant for variant in variants if not layout_problem(variant, self.world_size)]

    def _best(self, variants: list[Config]) -> list[Candidate]:
        """The fastest that fits, and then those that come close to it."""
        best = _about_as_fast(layout for variant in variants for layout in self._fitting(variant))
        if best:
            best = _about_as_fast([*best, *self._other_schedules(best[0])])
        return _about_as_fast(map(self._best_chunks, best))

    def _best_chunks(self, layout: Candidate) -> Candidate:
        """More chunks hide more of `tp`'s collectives, until their matmuls get too small."""
        estimate = layout.estimate
        config = estimate.config
        if "parallel.sequence_chunks" in self.fixed or not estimate.splits_tokens or config.train.compile:
            return layout
        lengths = [padded_length(length, config, estimate.mesh) for length in config.data.seq_lens]
        for chunks in SEQUENCE_CHUNKS:
            variant = with_parallel(config, sequence_chunks=chunks)
            if lengths != [padded_length(length, variant, estimate.mesh) for length in config.data.seq_lens]:
                break
            chunked = self.timed(replace(layout, estimate=self._estimate(variant)))
            if chunked.step_seconds >= layout.step_seconds:
                break
            layout = chunked
        return layout

    def _estimate(self, config: Config) -> Estimate:
        return Estimate(config, self.world_size, self.kind, self._footprints)

    def _other_schedules(self, best: Candidate) -> Iterator[Candidate]:
        """Only with the micro-batch that is best under 1F1B, which keeps the search short."""
        config = best.estimate.config
        for changes in {"pp_schedule": "zero_bubble"}, {"pp_schedule": "zbv", "interleave": 1}:
            variant = with_parallel(config, **changes)
            allowed = config.parallel.pp > 1 and self._keeps(variant, *CHOICES)
            if allowed and not layout_problem(variant, self.world_size):
                yield from self._fitting(variant, [config.train.micro_batch_size])

    def _micro_batches(self, variant: Config) -> list[int]:
        estimate = self._estimate(variant)
        most = max(1, min(estimate.rows, MOST_MICRO_BATCH_TOKENS // estimate.positions))
        sizes = [most >> halvings for halvings in range(most.bit_length())]
        return self._options("train.micro_batch", [*sizes[:MOST_MICRO_BATCH_SIZES], 1])

    def _fitting(self, variant: Config, micro_batches: list[int] | None = None) -> Iterator[Candidate]:
        """For each size of micro-batch, the least recomputation that fits."""
        recomputes = self._options("train.recompute", ["none", "selective", "full"])
        micro_batches = sorted(micro_batches or self._micro_batches(variant))
        if self._is_hopeless(self._sized(variant, micro_batches[0], recomputes[-1])):
            return
        for rows in micro_batches:
            for recompute in list(recomputes):
                sized = self._sized(variant, rows, recompute)
                if sized.memory_bytes <= self.limit:
                    yield self.timed(sized)
                    break
                if self._is_hopeless(sized):
                    recomputes.remove(recompute)

    def _is_hopeless(self, sized: Candidate) -> bool:
        """Only the buffers can shrink with larger micro-batches, or with less recomputing."""
        return sized.memory_bytes - sized.memory["buffers"] > self.limit

    def _sized(self, variant: Config, rows: int, recompute: str) -> Candidate:
        """With its memory, but no times yet."""
        train = variant.train.model_copy(update={"micro_batch": rows, "recompute": recompute})
        config = variant.model_copy(update={"train": train})
        estimate = self._estimate(config)
        memory = max(map(estimate.memory, _distinct_ranks(estimate)), key=lambda kinds: sum(kinds.values()))
        sized = Candidate(estimate, memory, {})
        if self.limit < sized.memory_bytes < (self.smallest.memory_bytes if self.smallest else math.inf):
            self.smallest = sized
        return sized
