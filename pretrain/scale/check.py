"""The coordinate check (arXiv 2203.03466): training must move activations as far at every width or depth."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.data.batch import Batch
from pretrain.engine.engine import Engine
from pretrain.optim.optimizer import Optimizer
from pretrain.preflight.synthetic import random_batch

TOLERANCE = 0.25  # of a slope. A rate with the wrong power of the width is off by 0.5 or more
RATE_SHARE = 0.25  # at the peak rate, with no warm-up, AdamW's first steps are chaotic
BRANCHES = {"attention": "attention", "mlp": "feed_forward"}  # by their names in a block


@dataclass(frozen=True)
class Check:
    axis: str  # width or depth
    sizes: list[int]
    values: dict[str, list[float]]  # of each activation, and of its change, at each size

    @property
    def slopes(self) -> dict[str, float]:
        """On logarithmic axes. Not a number where a run has diverged."""
        return {name: _slope(self.sizes, values) for name, values in self.values.items()}

    @property
    def failed(self) -> list[str]:
        return [name for name, slope in self.slopes.items() if not _least(name) <= slope <= TOLERANCE]


def _least(name: str) -> float:
    """An activation may shrink, but not its change. What the initial head makes falls as 1 / √width."""
    return -math.inf if not name.endswith("_change") else -TOLERANCE - 0.5 * (name == "logits_change")


def _slope(sizes: list[int], values: list[float]) -> float:
    if not all(0 < value < math.inf for value in values):
        return math.nan
    return float(np.polyfit(np.log(sizes), np.log(values), 1)[0])


def check(
    axis: str, configs: dict[int, Config], steps: int, seeds: range, advance: Callable[[float], None]
) -> Check:
    world = World.alone()
    values = defaultdict(list)
    for config in configs.values():
        runs = []
        for seed in seeds:
            runs.append(_train(config.replace({"train.seed": seed}), world, steps))
            advance(1)
        for name in runs[0]:
            values[name].append(float(np.mean([run[name] for run in runs])))
    # What is frozen has no slope.
    return Check(axis, list(configs), {name: samples for name, samples in values.items() if any(samples)})


def _train(config: Config, world: World, steps: int) -> dict[str, float]:
    """The mean absolute value of each activation and of its change since the start, over layers and steps."""
    engine = Engine(config, world)
    engine.initialize()
    optimizer = Optimizer(engine)
    batch = random_batch(config, 1, range(config.train.global_batch))
    first = _activations(engine, batch)
    means = defaultdict[str, float](float)
    for step in range(1, steps + 1):
        optimizer.step(RATE_SHARE * config.optim.lr, engine.forward_backward(batch).grad_norm, step)
        for name, now in _activations(engine, batch).items():
            means[name] += now.abs().mean().item() / steps
            means[f"{name}_change"] += (now - first[name]).abs().mean().item() / steps
    return means


def _activations(engine: Engine, batch: Batch) -> dict[str, Tensor]:
    embedding, *blocks, head = engine.units.values()
    seen = defaultdict[str, list[Tensor]](list)
    dim = engine.config.model.dim

    def note(name: str) -> Callable[..., None]:
        return lambda module, given, output: seen[name].append(output[:, :dim].clone())

    def note_the_end(module: object, given: tuple[Tensor, ...]) -> None:
        seen["stream"].append(given[0][:, :dim].clone())
        seen["logits"].append(head.logits(given[0]))  # type: ignore[operator]

    hooks = [embedding.register_forward_hook(note("embedding")), head.register_forward_pre_hook(note_the_end)]
    for path, module in (module for block in blocks for module in block.named_modules()):
        if name := BRANCHES.get(path.rpartition(".")[2]):
            hooks.append(module.register_forward_hook(note(name)))
    engine.score(batch)
    for hook in hooks:
        hook.remove()
    return {name: torch.stack(samples) for name, samples in seen.items()}
