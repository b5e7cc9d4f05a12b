"""The model of a step's time. tests/null_gpu/test_plan.py compares what it hides with the clock."""

import math
import random

import pytest

from pretrain.arch.model import unit_flops
from pretrain.planner.estimate import Estimate
from pretrain.planner.speeds import Speeds
from pretrain.planner.step_time import StepTime
from pretrain.sharding.checks import working_layouts
from tests.support.configs import small_config

CHOICES = {
    "model.attention": ["gqa", "gqa", "gdn", "conv"],
    "model.window": [None, None, 8],
    "model.moe": [{}, {"experts": 4}, {"experts": 4, "every": 2, "shared_experts": 1}],
    "model.tie_embeddings": [False, True],
    "parallel.shard": ["optimizer", "parameters"],
    "parallel.sequence": [True, True, False],
    "parallel.sequence_chunks": [1, 4],
    "parallel.cp_method": ["ring", "ulysses"],
    "parallel.overlap": [True, False],
    "train.recompute": ["none", "selective", "full"],
    "train.compile": [False, True],
}
MODEL = {"model.layers": 6, "model.heads": 4, "model.kv_heads": 4, "data.seq_len": 256, "optim.name": "adamw"}


def drawn(seed, **changes):
    """A random model on a random layout with no pipeline, and whole micro-batches."""
    choose = random.Random(seed).choice
    keys = {key: choose(values) for key, values in CHOICES.items()}
    config = small_config(**MODEL | keys | {"train.global_batch": 32, "train.micro_batch": 1} | changes)
    size = choose([2, 4, 8])
    return Estimate(choose([each for each in working_layouts(config, size) if each.parallel.pp == 1]), size)


@pytest.mark.parametrize("seed", range(40))
def test_every_byte_is_timed_once(seed):
    """With all of a hidden collective's time charged to the computation, the sum is the links' time."""
    estimate = drawn(seed)
    speeds = Speeds(flops=1e30, link_bandwidth=1, network_bandwidth=1, interference=1)
    seconds = StepTime(estimate, speeds).seconds(0)
    assert seconds["compute"] >= -1e-6 and seconds["communication"] >= 0
    assert sum(seconds.values()) == pytest.approx(sum(estimate.sent().values()), rel=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_every_matmul_is_timed_once(seed):
    freeze = random.Random(seed).choice([[], ["embedding", "layers.0.*"], ["*.down", "*.output"]])
    changes = {"train.recompute": "none", "model.freeze": freeze, "model.attention": "conv"}
    estimate = drawn(seed, **changes, **{"model.window": None})
    seconds = StepTime(estimate, Speeds(1, math.inf, math.inf)).seconds(0)
    tokens = estimate.global_rows * 256 / estimate.mesh.size
    assert seconds["compute"] == pytest.approx(tokens * sum(unit_flops(estimate.config.model, 256)), rel=0.01)
    assert seconds["communication"] == pytest.approx(0, abs=1e-9 * seconds["compute"])
