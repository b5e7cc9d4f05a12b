"""Runs a rank's actions of the pipeline schedule. Without a pipeline: forward, backward, and again."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pretrain.comm.group import Group, Pending
from pretrain.comm.timer import PhaseTimer
from pretrain.engine.bucket import Bucket
from pretrain.engine.micro_batches import MicroBatch
from pretrain.engine.scheduler import BucketScheduler, UnitPass
from pretrain.engine.teacher import Teacher
from pretrain.kernels.ops.linear import Deferred, deferring
from pretrain.model.inputs import Extras
from pretrain.sharding.backward import without_frozen_backward
from pretrain.sharding.pipeline import (
    Action,
    Compute,
    Exchange,
    WeightGradients,
    pipeline_schedule,
    schedule_of,
)
from pretrain.sharding.plan import Plan

Listener = Callable[[int, MicroBatch, dict[str, Tensor]], None]  # takes each unit's statistics
MOST_EXCHANGES_IN_FLIGHT = 2  # a sent tensor stays in memory until its exchange is waited for


class _Activations(NamedTuple):
    """One unit's autograd graph. Cutting it there lets buckets move between units, with no hooks."""

    x: Tensor | None
    hidden: Tensor | None
    loss: Tensor | None
    deferred: Deferred | None  # where its backward leaves the weight gradients, if the schedule defers them


class _Message(NamedTuple):
    """What passes from one stage to the next."""

    stream: Tensor | None = None  # the hidden state, or its gradient
    taught: Tensor | None = None  # forwards, in distillation: the teacher's hidden state

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]


class Runner:
    def __init__(
        self,
        plan: Plan,
        units: dict[int, nn.Module],
        buckets: list[Bucket],
        pipeline: Group,
        new_hidden: Callable[[MicroBatch], Tensor],
        timer: PhaseTimer,
        teacher: Teacher | None,
    ) -> None:
        self._plan = plan
        self._units = units
        self._buckets = buckets
        self._pipeline = pipeline
        self._new_hidden = new_hidden
        self._timer = timer
        self._teacher = teacher
        self._schedule = schedule_of(plan.config)

    def run(self, micro_batches: list[MicroBatch], training: bool, listener: Listener) -> None:
        stages = self._plan.stages
        ranks = self._pipeline.size
        tables = pipeline_schedule(ranks, len(stages), len(micro_batches), training, self._schedule)
        actions = list(without_frozen_backward(tables[self._pipeline.rank], self._plan))
        teacher = self._teacher if training else None
        buckets = self._buckets + (teacher.buckets if teacher else [])
        passes = [one_pass for action in actions for one_pass in self._passes(action, training)]
        scheduler = BucketScheduler(buckets, passes, ranks > 1, self._plan.config.parallel.overlap)

        def new_message(fed: Compute) -> _Message:
            micro_batch = micro_batches[fed.micro_batch]
            taught = teacher.new_hidden(micro_batch) if teacher and not fed.backward else None
            return _Message(self._new_hidden(micro_batch), taught)

        p2p = _P2PBuffers(self._pipeline, self._plan.stage_ranks, new_message)
        # By stage and micro-batch, and then by unit.
        activations: defaultdict[tuple[int, int], list[_Activations]] = defaultdict(list)
        deferred: dict[tuple[int, int], list[Deferred | None]] = {}

        for action in actions:
            if isinstance(action, Exchange):
                p2p.exchange(action)
                continue
            key = action.stage, action.micro_batch
            if isinstance(action, WeightGradients):
                with self._timer.phase("backward"):
                    self._weight_gradients(deferred.pop(key), scheduler)
                continue
            if action.backward:
                deferred[key] = [tensor.deferred for tensor in activations[key]]
                with self._timer.phase("backward"):
                    result = _Message(
                        self._backward(activations.pop(key), p2p.take(action).stream, scheduler)
                    )
                if self._plan.first_trained_unit in stages[action.stage]:  # no earlier stage waits for it
                    result = _Message()
            else:
                with self._timer.phase("forward"), torch.set_grad_enabled(training):
                    micro_batch = micro_batches[action.micro_batch]
                    result = self._forward(
                        action.stage, p2p.take(action), micro_batch, activations[key], scheduler, listener
                    )
            if result.stream is not None:
                p2p.to_send[action.shifted(1)] = result._replace(stream=result.stream.detach())
        with self._timer.phase("backward"):
            p2p.finish()
            scheduler.finish()

    def _passes(self, action: Action, training: bool) -> list[UnitPass]:
        if isinstance(action, Exchange):
            return []
        units = self._plan.stages[action.stage]
        if isinstance(action, WeightGradients) or action.backward:
            return [UnitPass(unit, True) for unit in reversed(units) if unit >= self._plan.first_trained_unit]
        layers = self._plan.config.model.layers  # later units hold the fused loss: gradients in forward
        teachers = self._teacher.passes(action.stage) if self._teacher and training else []
        return teachers + [UnitPass(unit, training and unit > layers) for unit in units]

    def _forward(
        self,
        stage: int,
        arrived: _Message,
        micro_batch: MicroBatch,
        activations: list[_Activations],
        scheduler: BucketScheduler,
        listener: Listener,
    ) -> _Message:
        x, taught = arrived
        if self._teacher and micro_batch.teacher_inputs:  # first, so that its work space is free again
            report = functools.partial(listener, 0, micro_batch)
            taught = self._teacher.forward(stage, taught, micro_batch.teacher_inputs, scheduler, report)
        for unit in self._plan.stages[stage]:
            has_backward = torch.is_grad_enabled() and unit >= self._plan.first_trained_unit
            x = None if x is None else x.detach().requires_grad_(has_backward)
            extras = Extras()
            queue: Deferred | None = [] if self._schedule != "1f1b" and has_backward else None
            with scheduler.next_pass(), deferring(queue):
                inputs = micro_batch.inputs._replace(extras=extras)
                if self._teacher and taught is not None and unit == self._teacher.student_head:
                    inputs = inputs._replace(teacher=self._teacher.logits(taught))
                    taught = None
                hidden = self._units[unit](x, inputs)
            if extras.statistics:
                listener(unit, micro_batch, extras.statistics)
            if has_backward:
                activations.append(_Activations(x, hidden, extras.loss, queue))
            x = hidden
        return _Message(x, taught)

    def _backward(
        self, activations: list[_Activations], grad: Tensor | None, scheduler: BucketScheduler
    ) -> Tensor | None:
        while activations:
            x, hidden, loss, queue = activations.pop()
            roots = [(root, seed) for root, seed in ((hidden, grad), (loss, None)) if root is not None]
            with scheduler.next_pass(), deferring(queue):
                torch.autograd.backward([root for root, _ in roots], [seed for _, seed in roots])
            grad = None if x is None else x.grad
        return grad

    @torch.no_grad()
    def _weight_gradients(self, queues: list[Deferred | None], scheduler: BucketScheduler) -> None:
        """In backward's order, so that each sum has the bits that it has without deferring."""
        for queue in reversed(queues):
            with scheduler.next_pass():
                while queue:
                    queue.pop(0)()


class _P2PBuffers:
    """Activations and gradients between stages, each under the name of the computation that it feeds."""

    def __init__(
        self, pipeline: Group, stage_ranks: list[int], new_message: Callable[[Compute], _Message]
    ) -> None:
        self.to_send: dict[Compute, _Message] = {}
        self._pipeline = pipeline
        self._stage_ranks = stage_ranks
        self._new_message = new_message
        self._received: dict[Compute, tuple[_Message, Pending]] = {}
        self._in_flight: deque[Pending] = deque()

    def exchange(self, action: Exchange) -> None:
        ranks = self._stage_ranks
        sends = [
            (ranks[fed.stage], tensor.contiguous())
            for fed in action.sends
            for tensor in self.to_send.pop(fed).tensors
        ]
        arriving = {fed: self._new_message(fed) for fed in action.receives}
        receives = [
            (ranks[fed.shifted(-1).stage], tensor)
            for fed, message in arriving.items()
            for tensor in message.tensors
        ]
        pending = self._pipeline.exchange(sends, receives)
        for fed, message in arriving.items():
            self._received[fed] = message, pending
        self._in_flight.append(pending)
        if len(self._in_flight) > MOST_EXCHANGES_IN_FLIGHT:
            self._in_flight.popleft().wait()

    def take(self, compute: Compute) -> _Message:
        """Nothing feeds the first stage's forward, or the last stage's backward."""
        outgoing = self.to_send.pop(compute, _Message())  # from the stage before, if that is on this rank too
        message, pending = self._received.pop(compute, (outgoing, Pending()))
        pending.wait()
        return message

    def finish(self) -> None:
        for pending in self._in_flight:
            pending.wait()
