"""Trains a config on a layout and on one process, and compares every loss, gradient and update."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from pretrain.arch.method import block_count, method_changes
from pretrain.arch.teacher import with_changed_teacher
from pretrain.comm.strict import CollectiveChecker
from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.config.training import ParallelConfig
from pretrain.data.batch import Batch
from pretrain.data.length import global_batch, total_steps
from pretrain.engine.engine import Engine
from pretrain.engine.graphs import Graphs
from pretrain.engine.metrics import HostState
from pretrain.engine.pieces import Piece
from pretrain.optim.optimizer import Optimizer
from pretrain.optim.schedules import learning_rate
from pretrain.preflight.synthetic import random_batch
from pretrain.verify.watchdog import exit_on_hang

# Differences are relative: to the reference's value, or to the norm of its tensor.
TOLERANCES = {
    "fp64": {"loss": 1e-8, "gradient": 1e-8, "update": 1e-8},
    "fp32": {"loss": 1e-5, "gradient": 1e-3, "update": 1e-2},
    "fp8": {"loss": 5e-3, "gradient": 0.3, "update": 0.15},
    "bf16": {"loss": 5e-3, "gradient": 0.15, "update": 0.15},
}
ROUNDED_GRADIENT = 2e-2  # bf16 rounds each rank's term by up to 2⁻⁸, and the terms may cancel


class Difference(NamedTuple):
    size: float
    step: int
    what: str

    def __str__(self) -> str:
        how = f"differs by {self.size:.1e}" if self.size < math.inf else "is not finite"
        return f"at step {self.step}, {self.what} {how}"


@dataclass
class Comparison:
    precision: str
    rounds_gradients: bool = False  # `parallel.reduce_dtype=bf16`
    largest: dict[str, Difference] = field(default_factory=dict)  # of loss, gradient and update
    first_failed: dict[str, Difference] = field(default_factory=dict)  # of the loss, and of any tensor
    race: str | None = None  # what the strict communicator has found
    replayed: bool = False  # whether the layout's steps were CUDA graphs
    graph_failure: str | None = None

    @property
    def name(self) -> str:
        return f"{self.precision} replayed" if self.replayed else self.precision

    def limit(self, kind: str) -> float:
        limit = TOLERANCES[self.precision][kind]
        return max(limit, ROUNDED_GRADIENT) if kind == "gradient" and self.rounds_gradients else limit

    def add(self, kind: str, difference: Difference) -> None:
        if kind not in self.largest or difference.size > self.largest[kind].size:
            self.largest[kind] = difference
        # A wrong tensor explains all that follows it. A wrong loss names no tensor, so one is still wanted.
        if difference.size > self.limit(kind) and "tensor" not in self.first_failed:
            self.first_failed.setdefault("loss" if kind == "loss" else "tensor", difference)

    @property
    def failure(self) -> str | None:
        faults = (*self.first_failed.values(), self.race, self.graph_failure)
        return "; ".join(str(fault) for fault in faults if fault) or None


class _Trainee:
    def __init__(self, config: Config, world: World) -> None:
        self.config = config
        self.engine = Engine(config, world)
        if config.parallel.place_experts:  # by made-up loads
            layers = range(block_count(config.model))
            experts = range(config.model.moe.experts)
            self.engine.placement.place({str(at): [expert * expert for expert in experts] for at in layers})
        self.optimizer = Optimizer(self.engine)
        self.engine.initialize()

    def batch(self, step: int) -> Batch:
        return random_batch(self.config, step, self.engine.rows(global_batch(self.config, step)))

    def pieces(self, of: str) -> list[Piece]:
        self.engine.wait_for_offloaded_state()
        shards = self.engine.shards
        pieces = (piece for shard in shards for piece in shard.pieces(shard.spec.name, getattr(shard, of)))
        return self.engine.placement.by_expert(pieces)

    def update(self, step: int, grad_norm: float) -> list[Piece]:
        before = [piece.data.to(torch.float64, copy=True) for piece in self.pieces("master")]
        self.optimizer.step(learning_rate(self.config, step), grad_norm, step)
        return [
            new._replace(data=new.data - old) for new, old in zip(self.pieces("master"), before, strict=True)
        ]


def all_passes(config: Config, world: World) -> list[Comparison]:
    """The proof in fp64, then the run's own precision and kernels, then its CUDA graphs, until one fails."""
    comparisons = [
        verify(config.replace({"train.precision": "fp64", "parallel.reduce_dtype": "fp32"}), world)
    ]
    if comparisons[-1].failure:
        return comparisons

    comparable = config
    if config.train.precision != "fp64" or config.parallel.reduce_dtype == "bf16":
        comparable = without_hard_choices(config)
        comparisons.append(verify(comparable, world))
        if comparisons[-1].failure:
            return comparisons

    if Graphs(config, world).enabled and (replayed := verify_graphs(comparable, world)):
        comparisons.append(replayed)
    return comparisons


def verify(config: Config, world: World) -> Comparison:
    """Eager steps under the strict communicator, which reads values and so cannot be captured."""
    make_group = world.make_group
    checker = CollectiveChecker(world)
    try:
        comparison = _compare(_Trainee(config.replace({"train.graph": False}), world))
    finally:
        world.make_group = make_group
    comparison.race = checker.first_fault()
    return comparison


def verify_graphs(config: Config, world: World) -> Comparison | None:
    """Steps that are captured and replayed as in training. None if a plugin turns out to need eager ones."""
    with exit_on_hang(config.guard.timeout) as progress:
        ours = _Trainee(config, world)
        # As in training, each step then launches one uncaptured all-reduce beside its graph.
        ours.engine.metrics.share(ours.engine.everyone, HostState)
        comparison = _compare(ours, progress)
        graphs = ours.engine.graphs
        graphs.release()
    comparison.replayed = True
    comparison.graph_failure = graphs.failure
    return comparison if graphs.replaying or comparison.failure else None


def _compare(ours: _Trainee, after_step: Callable[[], None] = lambda: None) -> Comparison:
    """Every rank trains the one-process reference itself, and checks its own boxes, replicas included.

    In fp64 the two runs go their own ways. Below that, rounding would grow and hide faults, so the layout
    takes over the reference's gradients before each update, and its weights after it.
    """
    config = ours.config
    world = ours.engine.world
    comparison = Comparison(ours.engine.precision, config.parallel.reduce_dtype == "bf16")
    is_exact = comparison.precision == "fp64" and not comparison.rounds_gradients
    plain = {"parallel": ParallelConfig().model_dump(), "train.recompute": "none", "train.compile": False}
    plain |= {"train.micro_batch": min(global_batch(config, 1), 64), "train.precision": comparison.precision}
    plain["train.graph"] = False
    theirs = _Trainee(config.replace(plain), World(0, 1, world.device))

    for step in range(1, total_steps(config) + 1):
        result, truth = (outcome.engine.forward_backward(outcome.batch(step)) for outcome in (ours, theirs))
        comparison.add("loss", Difference(_relative(result.loss - truth.loss, truth.loss), step, "the loss"))
        gradients = _differences(ours.engine, ours.pieces("gradient"), theirs.pieces("gradient"))
        for name in reversed(gradients):  # the order in which backward makes them
            comparison.add("gradient", Difference(gradients[name], step, f"the gradient of {name}"))
        norm_error = _relative(result.grad_norm - truth.grad_norm, truth.grad_norm)
        comparison.add("gradient", Difference(norm_error, step, "the gradient norm"))

        if not is_exact:
            _take_over(ours.pieces("gradient"), theirs.pieces("gradient"))
            result = truth
        updates = ours.update(step, result.grad_norm), theirs.update(step, truth.grad_norm)
        for name, size in _differences(ours.engine, *updates).items():
            comparison.add("update", Difference(size, step, f"the update of {name}"))
        loss, true_loss = (outcome.engine.score(outcome.batch(0)).losses.mean() for outcome in (ours, theirs))
        comparison.add(
            "loss", Difference(_relative(loss - true_loss, true_loss), step, "the validation loss")
        )
        if not is_exact:
            _take_over(ours.pieces("master"), theirs.pieces("master"))
            ours.engine.copy_master_to_params()
        after_step()

    return comparison


def without_hard_choices(config: Config) -> Config:
    """Rounding can flip a token's choice of expert or tape entry, so below fp64 it takes all, or none."""
    config = with_changed_teacher(config, without_hard_choices)
    top_k = config.model.moe.experts or config.model.moe.top_k
    unlimited = {"model.moe.capacity": None, "model.moe.eval_capacity": None, "model.moe.top_k": top_k}
    unlimited["model.moe.top_groups"] = config.model.moe.groups
    return config.replace(
        unlimited | method_changes(config.model, lambda method: method.without_hard_choices())
    )


def _relative(error: float, scale: float) -> float:
    size = abs(float(error)) / (float(scale) or 1.0)
    return size if math.isfinite(size) else math.inf


def _part_of(wholes: dict[str, Piece], piece: Piece) -> torch.Tensor:
    return wholes[piece.name].data[piece.box.within(wholes[piece.name].box)]


def _take_over(pieces: list[Piece], truth: list[Piece]) -> None:
    wholes = {whole.name: whole for whole in truth}
    for piece in pieces:
        piece.data.copy_(_part_of(wholes, piece))


def _differences(engine: Engine, pieces: list[Piece], truth: list[Piece]) -> dict[str, float]:
    """For each tensor, the largest error of any rank's box."""
    wholes = {whole.name: whole for whole in truth}
    norms = {name: whole.data.double().norm().item() for name, whole in wholes.items()}
    # A gradient that is zero in theory, such as a key bias's without RoPE, is all rounding.
    floor = math.hypot(*norms.values()) * 1e-3
    errors = dict.fromkeys(engine.plan.specs, 0.0)
    for piece in pieces:
        error = (piece.data.to(engine.world.device, torch.float64) - _part_of(wholes, piece)).norm().item()
        errors[piece.name] = max(errors[piece.name], _relative(error, max(norms[piece.name], floor)))
    worst = torch.tensor(list(errors.values()), dtype=torch.float64)
    engine.world.host.all_reduce(worst, "max").wait()
    return dict(zip(errors, worst.tolist(), strict=True))
