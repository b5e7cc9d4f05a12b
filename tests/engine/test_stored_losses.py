"""A config gives the fp64 losses that it gave in version 0.1, which wrote the sample."""

import json
from pathlib import Path

import pytest
import torch

from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.optim.optimizer import Optimizer
from pretrain.optim.schedules import learning_rate
from tests.support.configs import random_batch, small_config

LOSSES = json.loads((Path(__file__).parents[1] / "samples" / "released-losses.json").read_text())


@pytest.mark.parametrize("name", LOSSES)
def test_a_released_config_gives_the_same_fp64_losses(name):
    config = small_config(**LOSSES[name]["changes"])
    engine = Engine(config, World(0, 1, torch.device("cpu")))
    engine.initialize()
    optimizer = Optimizer(engine)
    for step, wanted in enumerate(LOSSES[name]["steps"], 1):
        result = engine.forward_backward(random_batch(config, step, range(config.train.global_batch)))
        optimizer.step(learning_rate(config, step), result.grad_norm, step)
        assert [result.loss, result.grad_norm] == pytest.approx(wanted, rel=1e-11)
