"""Schedules that defer the weight gradients: the same result, with the work really moved."""

from collections import Counter
from unittest import mock

import pytest

from pretrain.engine.engine import Engine
from pretrain.engine.runner import Runner
from pretrain.kernels.ops.grouped_linear import GroupedLinear
from pretrain.kernels.ops.linear import Linear
from pretrain.sharding.checks import layout_problem
from tests.engine.test_fp8 import FP8
from tests.engine.test_graphs import EXPERTS, replays_exactly
from tests.support.configs import random_batch, small_config
from tests.support.layouts import AWKWARD, assert_all_train_as_one_process, layout
from tests.support.ranks import run_ranks

H1, V = layout(pp=2, pp_schedule="zero_bubble"), layout(pp=2, pp_schedule="zbv")
SHORT = {"train.steps": 2, "model.layers": 5}
UNTIED = {"model.tie_embeddings": False}


def test_both_schedules_train_as_one_process():
    assert_all_train_as_one_process(
        2, {"zero_bubble": H1 | {"train.recompute": "full"}, "zbv": V | EXPERTS}, SHORT
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (
            2,
            {
                "interleaved": H1 | layout(interleave=2) | {"train.kernels": "reference"} | EXPERTS,
                "one micro-batch": V | {"train.micro_batch": 8},
                "two tables on two stages": V | UNTIED | {"model.mtp": True, "model.layers": 4},
            },
        ),
        (3, {"zbv": V | layout(pp=3) | {"model.layers": 7, "train.micro_batch": 1, "train.global_batch": 7}}),
        (
            4,
            {
                "tp": V
                | layout(tp=2, sequence_chunks=2)
                | {"model.kv_heads": 3, "train.recompute": "selective"},
                "parameters": H1 | layout(shard="parameters"),
                "experts": V | layout(ep=2, shard="parameters") | EXPERTS | {"train.recompute": "full"},
                "ulysses": H1 | layout(cp=2, cp_method="ulysses") | UNTIED,
            },
        ),
    ],
)
def test_with_the_other_axes(ranks, cases):
    assert_all_train_as_one_process(ranks, cases, SHORT)


def gradients_and_moments(world, changes):
    """A step's gradients, and how many of their products ran at once and how many were deferred."""
    config, moments, late = small_config(**AWKWARD | changes), Counter(), []
    engine = Engine(config, world)
    engine.initialize()

    def counted(kind):
        product = kind.weight_gradient_
        return mock.patch.object(
            kind, "weight_gradient_", lambda *a: (moments.update([bool(late)]), product(*a))[1]
        )

    def deferred(*arguments, run=Runner._weight_gradients):
        late.append(None)
        run(*arguments)
        late.pop()

    with counted(Linear), counted(GroupedLinear), mock.patch.object(Runner, "_weight_gradients", deferred):
        engine.accumulate(random_batch(config, 1, range(5)))
    return {shard.spec.name: shard.gradient.tolist() for shard in engine.shards}, moments


def compare_with_1f1b(world, changes):
    (plain, at_once), (ours, moments) = (
        gradients_and_moments(world, changes | each) for each in (layout(pp=2), H1)
    )
    assert ours == plain
    assert moments == Counter({True: at_once[False]})
    return moments[True]


@pytest.mark.parametrize(
    "changes",
    [
        EXPERTS | {"train.precision": "bf16", "model.head_dim": 16, "train.recompute": "selective"},
        pytest.param(FP8 | EXPERTS | {"model.moe.every": 2, "model.layers": 4}, marks=pytest.mark.slow),
    ],
    ids=["bf16", "fp8"],
)
def test_every_product_is_deferred_and_no_bit_changes(changes):
    assert all(run_ranks(2, compare_with_1f1b, {"model.layers": 2} | changes))


@pytest.mark.slow
def test_a_graph_replays_them_exactly():
    assert all(run_ranks(2, replays_exactly, V | {"model.layers": 4}))


def test_refusals_name_the_schedule():
    assert "pp_schedule=zbv" in layout_problem(small_config(**V), 2)
    problem = layout_problem(small_config(**H1 | {"train.compile": True}), 2)
    assert "pp_schedule=zero_bubble" in problem and "train.compile" in problem
    assert layout_problem(small_config(**V | layout(pp=1) | {"train.compile": True}), 1) is None
