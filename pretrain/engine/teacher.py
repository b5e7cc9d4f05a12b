"""The teacher of `train.distill` on this rank: frozen buckets, and units that only run forward.

It has the student's layout. Each pipeline stage runs its part of the teacher before its part of the student,
and one scheduler gathers the buckets of both.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pretrain.arch.feed_forward import MOST_SENT
from pretrain.arch.method import stream_count
from pretrain.arch.model import unit_specs
from pretrain.arch.mup import initial_std
from pretrain.arch.specs import state_name
from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.engine.bucket import Bucket
from pretrain.engine.metrics import TEACHER_SENT
from pretrain.engine.micro_batches import MicroBatch
from pretrain.engine.pieces import Piece
from pretrain.engine.scheduler import BucketScheduler, UnitPass
from pretrain.kernels.ops.distillation import TeacherLogits
from pretrain.model.ends import Head
from pretrain.model.inputs import Extras, Inputs
from pretrain.model.parts import Parts
from pretrain.model.randomness import initial_values
from pretrain.model.units import build_unit
from pretrain.parallel.axes import Axes
from pretrain.sharding.plan import Plan


class Teacher:
    def __init__(self, config: Config, student: Plan, world: World, dtype: torch.dtype, joins: bool) -> None:
        """`config` is the teacher's. `joins`: whether weights that lie end to end are multiplied as one."""
        self.config = config
        self.has_weights = False
        self.student_head = student.stages[-1][-1]
        self.plan = plan = Plan(config, world.size)
        self._head = plan.stages[-1][-1]
        self._dtype = dtype
        self._device = world.device
        self._axes = Axes.connect(config, plan.mesh, world)

        buckets = [Bucket(plan, bucket, world, dtype, keeps_master=False) for bucket in plan.buckets]
        self.buckets = [bucket for bucket in buckets if bucket.parameters]
        for bucket in self.buckets:
            bucket.units = tuple(map(self._scheduled_as, bucket.units))

        weights = {name: weight for bucket in self.buckets for name, weight in bucket.parameters.items()}
        boxes = {name: plan.compute_box(plan.specs[name], world.rank) for name in weights}
        joined = {names: whole for bucket in self.buckets for names, whole in bucket.joined.items()}
        parts = Parts(config, self._axes, weights, boxes, plan.specs, joined if joins else {})
        specs = unit_specs(config.model)
        own_units = plan.units_of(plan.mesh.place(world.rank).pp)
        self.units = {unit: build_unit(parts, specs[unit]) for unit in own_units}

    def _scheduled_as(self, unit: int) -> int:
        """Its number among the student's units. The two heads work together, in one pass."""
        return self.student_head if unit == self._head else -1 - unit

    def pieces(self) -> list[Piece]:
        """Its only copy of the weights, in the compute dtype. After writing them, call `weights_written`."""
        shards = [shard for bucket in self.buckets for shard in bucket.shards]
        return [
            piece for shard in shards for piece in shard.pieces(state_name(shard.spec.name), shard.master)
        ]

    def weights_written(self) -> None:
        self.has_weights = True
        for bucket in self.buckets:
            bucket.mark_stale()

    def draw_weights(self) -> None:
        """For proofs and timings, which load none. With the student's seed, the two could be equal."""
        seed = self.config.train.seed + 1
        specs = {state_name(name): spec for name, spec in self.plan.specs.items()}
        for piece in self.pieces():
            spec = specs[piece.name]
            values = initial_values(spec, piece.box, seed, initial_std(spec, self.config.model))
            piece.data.copy_(torch.from_numpy(values))
        self.weights_written()

    def passes(self, stage: int) -> list[UnitPass]:
        """Those that `forward` makes."""
        return [UnitPass(self._scheduled_as(unit), False) for unit in self._before_head(stage)]

    @torch.no_grad()
    def forward(
        self,
        stage: int,
        x: Tensor | None,
        inputs: Inputs,
        scheduler: BucketScheduler,
        report: Callable[[dict[str, Tensor]], None],
    ) -> Tensor | None:
        """A stage's units, up to the head. Of their extras, it reports only what may overflow a buffer."""
        for unit in self._before_head(stage):
            extras = Extras()
            with scheduler.next_pass():
                x = self.units[unit](x, inputs._replace(extras=extras))
            if MOST_SENT in extras.statistics:
                report({TEACHER_SENT: extras.statistics[MOST_SENT]})
        return x

    @torch.no_grad()
    def logits(self, x: Tensor) -> TeacherLogits:
        """During the pass of the student's head."""
        head = self.units[self._head]
        assert isinstance(head, Head)
        return head.as_teacher(x)

    def new_hidden(self, micro_batch: MicroBatch) -> Tensor:
        tp = self._axes.tp
        tokens = micro_batch.inputs.tokens.numel()
        tokens //= tp.group.size if tp.splits_tokens else 1
        width = stream_count(self.config.model) * self.config.model.dim
        return torch.empty(tokens, width, dtype=self._dtype, device=self._device)

    def _before_head(self, stage: int) -> list[int]:
        return [unit for unit in self.plan.stages[stage] if unit != self._head]
