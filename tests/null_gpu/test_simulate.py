"""`make simulate`, against arithmetic that needs no clock. Its speed figures belong to the docs."""

import json
import sys

import pytest

from pretrain.planner.estimate import Estimate
from tests.null_gpu import simulate
from tests.null_gpu.job import load_config

DENSE = ["model=llama3_1b", "model.layers=2", "data.seq_len=4096", "train.global_batch=8", "optim=adamw"]


@pytest.fixture
def simulated(monkeypatch, capsys):
    def run(ranks, *overrides):
        monkeypatch.setattr(sys, "argv", ["simulate", "--ranks", str(ranks), *overrides])
        simulate.main()
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run


def test_a_replayed_step_multiplies_and_sends_what_its_shapes_demand(simulated):
    result = simulated(8, *DENSE)

    layer = 2048 * (2 * 2048 + 2 * 512 + 3 * 8192)
    weights = 2 * layer + 128256 * 2048
    assert result["matmul_ms"] == pytest.approx(1e3 * 6 * weights * 4096 / 480e12, rel=1e-3)
    # Gradients leave in fp32, and weights return in bf16.
    assert result["gb_sent"] == pytest.approx((4 + 2) * weights * 7 / 8 / 1e9, rel=1e-2)
    assert result["idle"] == pytest.approx(1 - result["matmul_ms"] / result["step_ms"], abs=1e-3)
    assert result["replayed"] and result["syncs"] == 1
    planned = Estimate(load_config(*DENSE), 8, "cuda").memory()
    planned_tensors = sum(planned.values()) - planned["communicators"]
    assert result["peak_gib"] == pytest.approx(planned_tensors / 2**30, rel=0.03)


def test_an_eager_step_pays_for_each_launch(simulated):
    result = simulated(1, "+experiment=tiny", "train.graph=false")
    assert not result["replayed"]
    assert result["step_ms"] == pytest.approx(0.03 * result["launches"], rel=0.02)


@pytest.mark.parametrize("layout", [[], ["parallel.ep=8"], ["model.moe.capacity=2"]])
def test_experts_multiply_the_rows_of_an_even_routing(simulated, layout):
    shape = ["model=qwen3_30b_a3b", "model.layers=1", "data.seq_len=4096", "train.global_batch=8"]
    result = simulated(8, *shape, "optim=adamw", *layout)
    active_weights = 2048 * (2 * 4096 + 2 * 512 + 8 * 3 * 768 + 151936)
    assert result["matmul_ms"] == pytest.approx(1e3 * 6 * active_weights * 4096 / 480e12, rel=1e-3)


@pytest.mark.parametrize(
    ("ranks", "override", "told"),
    [(0, "model=tiny", "RANKS=8"), (1, "model.dims=8", "model.dim"), (1, "model=llama3_70b", "NULL_GIB")],
)
def test_a_mistake_is_told(simulated, capsys, ranks, override, told):
    with pytest.raises(SystemExit) as stop:
        simulated(ranks, override)
    assert stop.value.code == 2
    assert told in capsys.readouterr().err
