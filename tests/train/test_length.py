"""Budgets in FLOPs, stages of another length, and what is recorded of them."""

import json
import math
import random
import re

import pytest

from pretrain.data.length import total_steps
from pretrain.errors import UserError
from pretrain.optim.schedules import learning_rate
from tests.support.configs import small_config
from tests.support.ranks import run_cli
from tests.support.runs import call, told_once

STAGES = "data.stages=[{start:3,seq_len:24,global_batch:2},{start:6,seq_len:8}]"
# Of the workplace's model: attention, the feed-forward layer, three norms and the head.
WEIGHTS = (2 * 16 * 16 + 2 * 16 * 8) + 3 * 16 * 24 + 3 * 16 + 257 * 16


def flops(rows, length):
    return rows * length * (6 * WEIGHTS + 12 * 16 * length)


@pytest.mark.parametrize("seed", range(20))
def test_a_budget_ends_at_the_first_step_that_reaches_it(seed):
    chance = random.Random(seed)
    stages = [
        {"start": start, **{key: chance.choice([None, 3, 20]) for key in ("seq_len", "global_batch")}}
        for start in chance.sample(range(1, 12), 4)
    ]
    config, now, spent = small_config(**{"data.stages": stages, "train.steps": None}), [7, 13], 0
    for step in range(1, 15):
        for stage in (stage for stage in stages if stage["start"] == step):
            now = [stage["global_batch"] or now[0], stage["seq_len"] or now[1]]
        spent += now[0] * now[1]
        assert [total_steps(config.replace({"train.tokens": spent + more})) for more in (0, 1)] == [
            step,
            step + 1,
        ]


def test_flops_are_a_length_and_are_recorded_through_stages_and_resumes(place):
    shapes = [(4, 16)] * 2 + [(2, 24)] * 3 + [(2, 8)] * 2
    spent = [sum(flops(*shape) for shape in shapes[:step]) for step in range(1, 8)]
    keys = (STAGES, f"train.flops={spent[-2] + 1}", "train.steps=null", "data.holdout=2")
    table = place.train("a", *keys).stderr
    tokens, epochs = re.search(r"train +(\d+) +100.0% +(\S+)", table).groups()
    # Each of the two changes passes over less than a block of 48 tokens, which all three lengths divide.
    assert 304 <= float(epochs) * int(tokens) < 304 + 2 * 48
    assert place.column("a", "flops") == spent
    assert place.column("a", "tokens") == [64, 128, 176, 224, 272, 288, 304]
    assert [len(place.batch("a", step)[0]) for step in (2, 3, 6)] == [17, 25, 9]
    status = json.loads(call("status", place.folder / "a", "--json").stdout)
    assert (status["flops"], status["tokens"], status["parameters"]) == (spent[-1], 304, WEIGHTS + 257 * 16)
    assert set(place.column("a", "parameters")) == {status["parameters"]}

    place.train("b", *keys, "train.stop_at=4")
    place.resume("b")
    assert place.state("b") == place.state("a") and place.column("b", "flops") == spent


def test_flops_that_were_spent_at_another_length_count_as_they_were(place):
    budget = (f"train.flops={2 * flops(4, 16) + 3 * flops(4, 64)}", "train.steps=null", "schedule=constant")
    place.train("a", *budget, "train.stop_at=2")
    place.resume("a", "data.seq_len=64", "run.allow_change=[data.seq_len]")
    assert place.column("a", "flops")[-1] == place.run("a").config().train.flops
    assert place.column("a", "step") == [1, 2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.cp=2", "parallel.pp=2", "parallel.tp=2"])
def test_stages_of_length_train_alike_on_two_ranks(place, layout):
    place.train("one", STAGES, "model.layers=2")
    result = run_cli(*place.words("two", STAGES, "model.layers=2", layout), ranks=2)
    assert result.status == 0, result.stderr
    assert place.column("two", "grad_norm") == pytest.approx(place.column("one", "grad_norm"), abs=1e-10)


def test_a_planned_length_goes_on_with_its_epoch(place):
    keys = ("data.stages=[{start:3,seq_len:8}]", "train.stop_at=0", "data.max_epochs=1")
    assert "read again" not in place.train("a", *keys).stderr


def test_lengths_that_cannot_work_are_refused(place):
    assert "639 or less" in told_once(place.train("a", "data.stages=[{start:3,seq_len:9999}]", status=2))
    assert "too many steps" in told_once(place.train("a", "train.steps=null", "train.flops=1e300", status=2))
    staged = small_config(**{"data.stages": [{"start": 2, "seq_len": 26}], "model.moe.experts": 2})
    for key, value in {"model.learned_positions": 13, "model.moe.capacity": 1.0}.items():
        with pytest.raises(UserError, match=key):
            staged.replace({key: value})


@pytest.mark.parametrize(
    ("shape", "rates"),
    [
        ("linear", [0.75, 0.5, 0.25]),
        ("sqrt", [0.5, 1 - math.sqrt(0.5), 1 - math.sqrt(0.75)]),
        ("cosine", [0.5 + math.sqrt(0.125), 0.5, 0.5 - math.sqrt(0.125)]),
    ],
)
def test_the_shapes_of_a_decay(shape, rates):
    config = small_config(**{"schedule": {"warmup": 0, "decay": 3, "shape": shape}, "optim.lr": 1.0})
    assert [learning_rate(config, step) for step in range(1, 6)] == pytest.approx([1, 1, *rates])


def test_the_initial_weights_are_validated_in_the_first_steps_line(place):
    place.train("a", "data.holdout=2", "train.stop_at=0")
    initial = json.loads(call("eval", place.folder / "a", "--json").stdout)["loss"]
    assert f"step 0/8  val_loss {initial:.4f}" in place.resume("a", "train.stop_at=2").stderr
    place.resume("a")
    assert place.column("a", "initial/val_loss") == [initial, *[None] * 7]
    place.train("b", "data.holdout=2", "eval.every=0")
    assert place.state("b") == place.state("a") and not any(place.column("b", "initial/val_loss"))
