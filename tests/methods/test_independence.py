"""The core knows no method: it trains with any one of them taken away, and with all of them."""

import math

import pytest

from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.optim.optimizer import Optimizer
from pretrain.planner.estimate import Estimate
from pretrain.registry import METHODS
from tests.support.configs import random_batch, small_config

KEYS = {
    "cautious": {"optim.cautious": True},
    "cowclip": {"optim.cowclip": 1.0},
    "elastic": {"model.elastic.depth": 0.5},
    "hold_zeros": {"model.hold_zeros": True},
    "hyperball": {"optim.hyperball": True},
    "mtp": {"model.mtp": True},
    "normuon": {"optim.normuon": True},
    "qk_clip": {"optim.qk_clip": 0.01},
    "residual_scalars": {"model.residual_scalars": True},
    "share_layers": {"model.share_layers": True},
    "smoothing": {"log.smoothing": True},
    "sparse_attention": {"model.sparse_attention": {"block": 3, "top_k": 1}},
    "tape": {"model.tape.entries": 64},
}


def losses(keys):
    engine = Engine(small_config(**keys), World.alone())
    optimizer = Optimizer(engine)
    engine.initialize()
    assert Estimate(engine.config, 1).memory()
    results = []
    for step in 1, 2:
        results.append(engine.forward_backward(random_batch(engine.config, step, range(7))))
        optimizer.step(0.02, results[-1].grad_norm, step)
    assert all(math.isfinite(result.loss) for result in results)
    return [result.loss for result in results]


@pytest.mark.parametrize("name", [None, *sorted(METHODS)])
def test_a_method_trains_alike_without_all_the_others(monkeypatch, name):
    keys = KEYS[name] if name else {}
    expected = losses(keys)
    monkeypatch.setattr(METHODS, "_choices", {name: METHODS[name]} if name else {})
    assert losses(keys) == expected
