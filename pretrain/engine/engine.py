"""The model on its layout. It takes a rank's rows of a batch, and leaves summed gradients in shards."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrain import kernels
from pretrain.arch.method import methods_in, stream_count
from pretrain.arch.model import unit_specs
from pretrain.arch.mup import initial_std
from pretrain.arch.specs import TensorSpec, state_name
from pretrain.arch.teacher import teacher_config
from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.console import log
from pretrain.data.batch import Batch
from pretrain.engine.bucket import Bucket
from pretrain.engine.coded_gathers import CodedGathers
from pretrain.engine.expert_buffers import ExpertBuffers
from pretrain.engine.fp8 import Fp8Linears, check_device
from pretrain.engine.fp8_gathers import Fp8Gathers
from pretrain.engine.graphs import FORWARD_BACKWARD, Capturable, Graphs, ReplayCheck
from pretrain.engine.metrics import StepMetrics, StepResult
from pretrain.engine.micro_batches import DeviceBatch, MicroBatch, Splitter
from pretrain.engine.pieces import Piece
from pretrain.engine.placement import Placement
from pretrain.engine.runner import Runner
from pretrain.engine.teacher import Teacher
from pretrain.engine.trace import ROUNDING, Trace
from pretrain.model.cache import KeyValueCache
from pretrain.model.ends import Head
from pretrain.model.parts import Parts
from pretrain.model.plugin_check import check_plugin_layers
from pretrain.model.plugin_loss import check_plugin_loss
from pretrain.model.randomness import initial_values
from pretrain.model.units import build_unit
from pretrain.model.whole import plain_inputs
from pretrain.parallel.axes import Axes
from pretrain.parallel.expert import Buffers
from pretrain.registry import resolve
from pretrain.sharding.boxes import share
from pretrain.sharding.plan import Plan

DTYPES = {"bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


class Scores(NamedTuple):
    losses: np.ndarray  # [global rows, seq]; 0 where a target is not scored
    is_top: np.ndarray  # whether the target had the largest logit


class Engine:
    def __init__(self, config: Config, world: World) -> None:
        self.config = config
        self.world = world
        self.timer = world.timer
        self.plan = plan = Plan(config, world.size)
        self.place = plan.mesh.place(world.rank)
        self.dtype = _compute_dtype(config, world)
        self.precision = config.train.precision
        if self.precision == "auto":
            self.precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        elif self.precision == "fp8":
            check_device(world.device)
        self.state_dtype = torch.promote_types(self.dtype, torch.float32)
        sides = [side for spec in plan.specs.values() if spec.kind == "matrix" for side in spec.shape[-2:]]
        odd = any(size % 16 for size in (*sides, config.model.head_size, *config.data.seq_lens))
        odd = odd or bool(config.train.distill.teacher)  # which has sizes of its own
        self.kernels = kernels.choose(
            config.train.kernels, world.device, self.dtype, config.train.deterministic, odd
        )

        check_plugin_loss(config, world.device, self.state_dtype)
        with self.kernels.in_use():
            self.plugin_traits = check_plugin_layers(config, world.device, self.dtype)

        self.everyone = world.group("everyone", [list(range(world.size))])
        self._axes = Axes.connect(config, plan.mesh, world)
        # All ranks take part in forming a bucket's groups, even those that hold none of it.
        buckets = [Bucket(plan, bucket, world, self.dtype) for bucket in plan.buckets]
        self._buckets = [bucket for bucket in buckets if bucket.parameters]
        self._all_shards = [shard for bucket in self._buckets for shard in bucket.shards]
        self.shards = [shard for shard in self._all_shards if not shard.spec.frozen]  # those that are trained
        codes = config.parallel.compress_gathers and self.dtype == torch.bfloat16 and world.size > 1
        self._codes = CodedGathers(buckets if codes else (), self.everyone, world.device)
        if config.parallel.compress_gathers and config.train.precision == "auto" and self.precision == "fp32":
            log.warning("parallel.compress_gathers has no effect: train.precision=auto is fp32 here.")

        # A graph writes where it was captured, so the sums keep one place.
        self.metrics = StepMetrics(config, world.device, counts_loss=self.place.tp == 0)
        weights = {name: weight for bucket in self._buckets for name, weight in bucket.parameters.items()}
        boxes = {name: plan.compute_box(plan.specs[name], world.rank) for name in weights}
        joined = {names: whole for bucket in self._buckets for names, whole in bucket.joined.items()}
        in_place = self.kernels.tuned and not config.train.compile  # Dynamo refuses weights that overlap
        fp8 = Fp8Linears(config, self._buckets, self.metrics)
        parts = Parts(config, self._axes, weights, boxes, plan.specs, joined if in_place else {}, fp8.linear)
        units = unit_specs(config.model)
        self.units = {unit: build_unit(parts, units[unit]) for unit in plan.units_of(self.place.pp)}
        self._fp8_gathers = Fp8Gathers(self._buckets, self.units.values(), fp8)
        self.placement = Placement(plan, self.units.values(), world.device)
        teacher = teacher_config(config)
        self.teacher = Teacher(teacher, plan, world, self.dtype, in_place) if teacher else None
        self._teacher_buckets = self.teacher.buckets if self.teacher else []

        pipeline = world.group("pp", plan.mesh.along("pp"))
        self._splitter = Splitter(
            plan, world.rank, self._axes.tp, self.everyone, world.device, self.state_dtype
        )
        self._runner = Runner(
            plan, self.units, self._buckets, pipeline, self._new_hidden, self.timer, self.teacher
        )
        hooks = [method.gradient_hook for method in methods_in(config)]
        self._gradient_hooks = [resolve(hook) for hook in hooks if hook]
        self.graphs = Graphs(config, world)
        self.expert_buffers = ExpertBuffers(plan, self.units.values(), world, self.graphs.enabled)
        self._all_expert_buffers = [self.expert_buffers]  # the student's, and then a teacher's
        if self.teacher:
            layers = self.teacher.units.values()
            self._all_expert_buffers.append(
                ExpertBuffers(self.teacher.plan, layers, world, self.graphs.enabled)
            )
        self._repeats = config.train.deterministic or world.device.type == "cpu"
        self.trace = Trace(self._repeats, world.device)
        self._peek_batch: Callable[[int], Batch | None] = lambda step: None
        self._prefetched: tuple[Batch, DeviceBatch] | None = None

    @property
    def dtype_name(self) -> str:
        """For people."""
        return "fp8" if self.precision == "fp8" else str(self.dtype).removeprefix("torch.")

    def initialize(self, wanted: Callable[[TensorSpec], bool] = lambda spec: True) -> None:
        self.wait_for_offloaded_state()
        seed = self.config.train.seed
        model = self.config.model
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for shard in (shard for shard in self._all_shards if wanted(shard.spec)):
                for piece in self.placement.by_expert(shard.pieces(shard.spec.name, shard.master)):
                    std = initial_std(shard.spec, model)
                    values = initial_values(shard.spec, piece.box, seed, std, threads.map)
                    piece.data.copy_(torch.from_numpy(values))
        self.copy_master_to_params()
        if self.teacher and not self.teacher.has_weights:
            self.teacher.draw_weights()

    def pieces(self) -> list[Piece]:
        """The master weights. After writing to them, call `copy_master_to_params`."""
        self.wait_for_offloaded_state()
        return self.placement.by_expert(
            piece
            for shard in self._all_shards
            for piece in shard.pieces(state_name(shard.spec.name), shard.master)
        )

    def wait_for_offloaded_state(self) -> None:
        """Before the host touches it: the last update may still be writing it back."""
        if self.config.parallel.offload != "none" and self.world.device.type == "cuda":
            torch.cuda.current_stream(self.world.device).synchronize()

    def copy_master_to_params(self) -> None:
        for bucket in self._buckets:
            bucket.copy_master_to_params()
        self._codes.mark_stale()

    def shards_changed(self) -> None:
        """The optimizer has written the shards, rounded copies too. The next forward gathers them."""
        for bucket in self._buckets:
            if not bucket.frozen:
                bucket.mark_stale()
        self._codes.mark_stale()

    def rows(self, global_rows: int) -> range:
        return share(global_rows, self.plan.mesh.dp, self.place.dp)

    def prefetch_from(self, peek_batch: Callable[[int], Batch | None]) -> None:
        """`peek_batch` gives the batch that a step is going to get, or None if it is not known yet."""
        self._peek_batch = peek_batch

    def forward_backward(self, batch: Batch) -> StepResult:
        device_batch = self._on_device(batch)
        buffers = self._buffers_for(batch)
        metrics = self._launch(batch.step, device_batch, buffers)
        self._prefetch(batch.step + 1)  # the device is busy until the read, so this costs no time
        result = metrics.read()
        if any(map(Buffers.overflow, buffers, result.all_most_sent)):
            exact = [sizes._replace(capacity=0) for sizes in buffers]
            with self.graphs.paused():  # the passes begin by clearing all that they write
                metrics = self._launch(batch.step, device_batch, exact)
            result = metrics.read()._replace(redone=True)
        for expert_buffers, most_sent in zip(self._all_expert_buffers, result.all_most_sent, strict=False):
            expert_buffers.follow(most_sent)
        self.placement.record(metrics)
        return result

    def accumulate(self, batch: Batch) -> StepMetrics:
        """For timing: launches a step's passes, with no read by the host and so no check for overflow."""
        return self._launch(batch.step, self._on_device(batch), self._buffers_for(batch))

    def _buffers_for(self, batch: Batch) -> list[Buffers]:
        return [expert_buffers.for_step(batch) for expert_buffers in self._all_expert_buffers]

    def _launch(self, step: int, device_batch: DeviceBatch, buffers: list[Buffers]) -> StepMetrics:
        """Forward and backward for all micro-batches."""
        passes = self._traced_passes if self.config.guard.replay else self._passes
        work = Capturable(FORWARD_BACKWARD, self, lambda inputs: passes(inputs[0]), self._reset_buckets)
        check = ReplayCheck(self._poison_gradients, self._digest, 0 if self._repeats else ROUNDING)
        self.graphs.suspend(any(expert_buffers.are_exact for expert_buffers in self._all_expert_buffers))
        with self.kernels.in_use(), ExitStack() as stack:
            for expert_buffers, sizes in zip(self._all_expert_buffers, buffers, strict=True):
                stack.enter_context(expert_buffers.in_use(sizes))
            self._splitter.last_trained_step = step
            uncoded_buckets = self._codes.prepare()  # an input, so that a change captures the graph anew
            self._gather_frozen()
            self.graphs.run(work, (device_batch, uncoded_buckets, buffers), check)
        return self.metrics.snapshot()

    def _gather_frozen(self) -> None:
        """Once after they are drawn or loaded, and outside the graph, which would repeat it at every step."""
        for bucket in self._buckets + self._teacher_buckets:
            if bucket.stays_gathered:
                bucket.wait_for_weights()

    def _prefetch(self, step: int) -> None:
        if batch := self._peek_batch(step):
            self._prefetched = (batch, self._splitter.upload(batch, training=True))

    def _on_device(self, batch: Batch) -> DeviceBatch:
        prefetched = self._prefetched
        self._prefetched = None
        if prefetched and prefetched[0] is batch:  # after a rollback it is another
            return prefetched[1]
        return self._splitter.upload(batch, training=True)

    def _traced_passes(self, batch: DeviceBatch) -> None:
        with self.trace.recording():
            self._passes(batch)
            self.trace.note([self.metrics.mean_loss()])

    def _passes(self, batch: DeviceBatch) -> None:
        self.metrics.clear()
        with self._fp8_gathers.in_use():
            self._runner.run(self._splitter.split(batch), True, self.metrics.add)
        with self.timer.phase("optimizer"):
            for hook, shard in itertools.product(self._gradient_hooks, self.shards):
                hook(shard)
            for bucket in self._buckets:
                for gradient in bucket.counted_gradients():
                    self.metrics.add_squares(squares := kernels.sum_of_squares(gradient))
                    self.trace.note([squares])
        self.metrics.reduce(self.everyone)

    def _poison_gradients(self) -> None:
        """Or a graph that did nothing would pass its check."""
        for shard in self.shards:
            shard.gradient.fill_(torch.nan)

    def _digest(self) -> Tensor:
        norms = [kernels.sum_of_squares(shard.gradient).sqrt() for shard in self.shards]
        return torch.stack([self.metrics.mean_loss(), *norms])

    def _reset_buckets(self) -> None:
        for bucket in self._buckets + self._teacher_buckets:
            bucket.reset()

    def score(self, batch: Batch) -> Scores:
        """Each target's loss, without dropout or gradients. Every rank gets all of them."""
        seq_len = batch.tokens.shape[1] - 1
        micro_batches = self._splitter.split(self._splitter.upload(batch, training=False))
        scores = torch.zeros(batch.global_rows, seq_len, 2, dtype=torch.float64, device=self.world.device)

        def note(unit: int, micro_batch: MicroBatch, statistics: dict[str, Tensor]) -> None:
            if "losses" in statistics and self.place.tp == 0:
                inputs = micro_batch.inputs
                values = torch.stack([statistics["losses"], statistics["is_top"]], -1).view(
                    *inputs.targets.shape, 2
                )
                row, column = (inputs.targets >= 0).nonzero().T
                scores[micro_batch.rows[row], inputs.positions[column]] = values[row, column].double()

        with self.outside_training():
            self._codes.prepare()
            self._runner.run(micro_batches, False, note)
        self.everyone.all_reduce(scores).wait()
        losses, is_top = np.moveaxis(scores.cpu().numpy(), -1, 0)
        return Scores(losses, is_top > 0)

    @torch.no_grad()
    def logits(self, tokens: Tensor, cache: KeyValueCache) -> Tensor:
        """[rows, n] tokens, which follow those in the cache -> [rows, vocabulary] logits of the next."""
        assert self.world.size == 1, "generation runs in one process"
        *layers, head = self.units.values()
        assert isinstance(head, Head)
        x = None
        with self.outside_training(), cache.adding(tokens.to(self.world.device)) as (ids, spans):
            inputs = plain_inputs(self.config.model, ids, self.dtype, spans)
            inputs = inputs._replace(cache=cache, flags=self._splitter.flags(0, training=False))
            for layer in layers:
                x = layer(x, inputs)
            assert x is not None
            return head.logits(x[: tokens.numel()].view(*tokens.shape, -1)[:, -1])

    @contextmanager
    def outside_training(self) -> Iterator[None]:
        """Shapes vary there, and each would be compiled, or planned by cuDNN, anew."""
        uncompiled = torch.compiler.set_stance("force_eager") if self.config.train.compile else nullcontext()
        with self.kernels.for_varying_shapes.in_use(), self.graphs.paused(), uncompiled:
            yield

    def _new_hidden(self, micro_batch: MicroBatch) -> Tensor:
        tp = self._axes.tp
        tokens = micro_batch.inputs.tokens.numel()
        tokens //= tp.group.size if tp.splits_tokens else 1
        width = stream_count(self.config.model) * self.config.model.dim
        return torch.empty(tokens, width, dtype=self.dtype, device=self.world.device)


def _compute_dtype(config: Config, world: World) -> torch.dtype:
    if config.train.precision != "auto":
        return DTYPES[config.train.precision]
    lacking = not kernels.has_fast_bf16(world.device)
    if world.size > 1 and world.device.type == "cpu":  # machines with unlike processors must choose alike
        lacking = world.host.reduce_json(lacking, max)
    return torch.float32 if lacking else torch.bfloat16
