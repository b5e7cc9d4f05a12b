"""A teacher beside graphs, `torch.compile` and fp8."""

from unittest import mock

import pytest
import torch

from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from tests.engine.test_graphs import replays_exactly
from tests.support.configs import random_batch, small_config
from tests.support.distill import taught_by
from tests.support.layouts import layout
from tests.support.ranks import run_ranks

TEACHER = taught_by(layers=2)


def first_step(**changes):
    engine = Engine(small_config(**TEACHER | changes), World.alone())
    engine.initialize()
    return engine.forward_backward(random_batch(engine.config, 1, range(engine.config.train.global_batch)))


@pytest.mark.slow
def test_a_graph_replays_its_gathers_exactly():
    keys = TEACHER | layout(shard="parameters") | {"train.micro_batch": 1, "guard.replay": True}
    assert all(run_ranks(2, replays_exactly, keys))


@pytest.mark.slow
def test_its_blocks_compile():
    compile_with = torch.compile
    keys = taught_by(layers=2, attention=["gqa", "mamba2"]) | {"model.layers": 1, "train.global_batch": 2}
    with mock.patch(
        "torch.compile", lambda *call, **options: compile_with(*call, backend="aot_eager", **options)
    ):
        compiled = first_step(**keys, **{"train.compile": True})
    eager = first_step(**keys)
    assert compiled.statistics == pytest.approx(eager.statistics, rel=1e-12)
    assert compiled.grad_norm == pytest.approx(eager.grad_norm, rel=1e-12)


def test_it_stays_in_bf16_while_the_student_is_in_fp8():
    wide = {"dim": 128, "head_dim": 32, "heads": 4, "kv_heads": 4, "ffn_dim": 128, "layers": 1}
    keys = {f"model.{key}": value for key, value in wide.items()} | taught_by(**wide)
    keys |= {"model.zero_outputs": True, "train.global_batch": 2}  # so only the teacher's logits count
    in_fp8, in_bf16 = (first_step(**keys | {"train.precision": precision}) for precision in ("fp8", "bf16"))
    assert in_fp8.statistics["distill_loss"] == in_bf16.statistics["distill_loss"] > 0
    assert "underflow/0/inputs" in in_fp8.statistics
