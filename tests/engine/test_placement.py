import itertools
import random
import re

import pytest

from pretrain.checkpoint.manifest import read_manifest
from pretrain.sharding.placement import busiest_load, place_experts
from tests.engine.test_layouts import SPARSE
from tests.support.layouts import assert_all_train_as_one_process, layout
from tests.support.ranks import run_cli
from tests.support.runs import Workplace


def test_packing_is_never_worse_than_the_experts_own_order_and_near_the_best():
    generator = random.Random(0)
    for _ in range(50):
        loads = [generator.paretovariate(1) for _ in range(8)]
        physical_to_logical = place_experts(loads, 2)
        assert sorted(physical_to_logical) == list(range(8))
        best = min(max(sum(half), sum(loads) - sum(half)) for half in itertools.combinations(loads, 4))
        assert busiest_load(loads, physical_to_logical, 2) <= min(
            busiest_load(loads, range(8), 2), 7 / 6 * 2 * best / sum(loads)
        )
    assert place_experts([8, 7, 2, 1], 2) == [0, 3, 1, 2] and place_experts([0] * 4, 2) == [0, 1, 2, 3]


@pytest.mark.slow
def test_placed_experts_train_as_one_process():
    cases = {
        "replicas": layout(shard="parameters") | {"model.moe.expert_bias": True, "optim.normuon": True},
        "tp, shared layers": layout(tp=2) | {"model.share_layers": True, "optim.hyperball": True},
        "pp": layout(pp=2, pp_schedule="zero_bubble") | {"model.mtp": True},
    }
    shared = layout(ep=2, place_experts=True) | {"model.moe.experts": 6, "train.steps": 2}
    assert_all_train_as_one_process(4, cases, SPARSE, shared)


def test_a_resumed_run_places_its_experts_and_goes_on_as_before(tmp_path):
    place = Workplace(tmp_path)
    skewed = "model.moe.experts=8", "model.moe.balance_loss=0", "model.init_std=0.5", "train.steps=6"
    place.train("whole", *skewed)
    place.train("placed", *skewed, "train.stop_at=2")
    keys = "parallel.ep=2", "parallel.place_experts=true", "train.stop_at=4"
    result = run_cli("train", "--resume", tmp_path / "placed", *keys, ranks=2)
    assert result.status == 0, result.stderr
    after, before = map(
        float, re.search(r"load is (\S+) even shares, from (\S+)\.\n", result.stderr).groups()
    )
    assert 1 <= after < before
    place.resume("placed", "parallel.ep=1")  # from a checkpoint that placed experts have written
    for key in "loss", "grad_norm":
        assert place.column("placed", key) == pytest.approx(place.column("whole", key), rel=1e-10)
    ours, theirs = (
        read_manifest(place.checkpoint(name, 6)).progress["expert_loads"] for name in ("placed", "whole")
    )
    assert ours == theirs and sum(ours["0"]) == pytest.approx(1 - 0.99**6)
