"""Offloading changes no bit. A CPU makes each copy only when it is waited for, so a missing wait shows."""

from pathlib import Path
from unittest import mock

import pytest
import torch

import pretrain
from pretrain.comm.host_link import CopyStream
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.optim.offload import Offload
from pretrain.optim.optimizer import Optimizer
from pretrain.planner.hardware import this_machine
from pretrain.preflight import host_memory
from tests.engine.test_graphs import replays_exactly
from tests.support.configs import SMALL, random_batch, small_config
from tests.support.layouts import layout
from tests.support.ranks import run_ranks
from tests.support.runs import Workplace, told_once

ALONE = World(0, 1, torch.device("cpu"))
BASE = {"train.precision": "bf16", "model.layers": 2, "train.global_batch": 2}
OFFLOADED = layout(offload="optimizer")
SHAMPOO = Path(pretrain.__file__).parents[1] / "examples" / "shampoo.py"
OPTIONS = {
    "adamw": {"optim.name": "adamw", "model.freeze": ["layers.0.*"]},
    "fp32": {"train.precision": "fp32"},
    "experts": {"model.moe": {"experts": 3, "bias_rate": 0.01}},
    "normuon-cautious": {"optim.normuon": True, "optim.cautious": True, "model.hold_zeros": True},
    "hyperball-cowclip-qk-clip": {"optim.hyperball": True, "optim.cowclip": 0.01, "optim.qk_clip": 1e-3},
}


def train(config, world):
    engine = Engine(config, world)
    optimizer = Optimizer(engine)
    engine.initialize()
    results = []
    for step in 1, 2, 3:
        result = engine.forward_backward(random_batch(config, step, engine.rows(2)))
        results += [result, optimizer.step(0.02, result.grad_norm, step, measure=step == 2)]
    return results, [piece.data.tolist() for piece in (*engine.pieces(), *optimizer.pieces())]


def changes_no_bit(world, cases):
    configs = [small_config(**BASE | changes) for changes in cases]
    return [train(config, world) == train(config.replace(OFFLOADED), world) for config in configs]


@pytest.mark.parametrize("name", OPTIONS)
def test_every_rule_and_method(name):
    assert changes_no_bit(ALONE, [OPTIONS[name]]) == [True]


def test_on_layouts():
    cases = [layout(shard="parameters"), layout(shard_size=1), layout(tp=2) | OPTIONS["normuon-cautious"]]
    assert run_ranks(2, changes_no_bit, cases, strict=True) == [[True] * 3] * 2


def with_slots_at_owners(world):
    keys = [f"{section}.{key}={value}" for section, values in SMALL.items() for key, value in values.items()]
    config = pretrain.load_config(*keys, f"plugins={SHAMPOO}", "optim=shampoo").replace(BASE)
    return train(config, world) == train(config.replace(OFFLOADED), world)


def test_a_plugins_slots_at_their_owners():
    assert run_ranks(2, with_slots_at_owners) == [True, True]


def test_the_update_replays_as_a_graph():
    assert replays_exactly(ALONE, OFFLOADED | {"train.precision": "bf16", "model.hold_zeros": True})


@pytest.mark.parametrize(("name", "copies"), [("muon", 2), ("adamw", 3)])
def test_each_piece_of_state_travels_once_each_way(name, copies):
    engine = Engine(small_config(**BASE | OFFLOADED | {"optim.name": name}), ALONE)
    optimizer = Optimizer(engine)
    with mock.patch.object(CopyStream, "start", autospec=True, side_effect=CopyStream.start) as start:
        optimizer.step(0.1, 1.0, 1)
    moved = sum(tensor.numel() for call in start.call_args_list for tensor in call.args[1])
    state = sum(spec.size * (copies if spec.kind == "matrix" else 3) for spec in engine.plan.specs.values())
    assert moved == 2 * state


def test_the_next_bucket_is_on_its_way_while_one_is_updated():
    offload = Offload(Engine(small_config(**BASE | OFFLOADED), ALONE))
    groups = [[flat] for flat in offload.zeros([(3,), (5,), (2,)])]
    with mock.patch.object(CopyStream, "start", autospec=True, side_effect=CopyStream.start) as start:
        started = []
        for (flat,) in offload.stream(groups):
            started.append(start.call_count)
            flat += len(flat)
    assert started == [2, 4, 5]  # two fetches; one more and a write-back; another write-back
    assert [flat.tolist() for (flat,) in groups] == [[3] * 3, [5] * 5, [2] * 2]


def test_a_run_may_turn_it_on_and_off_when_it_resumes(tmp_path):
    place = Workplace(tmp_path)
    keys = "train.precision=bf16", "train.kernels=auto"
    place.train("plain", *keys)
    place.train("mixed", *keys, "train.stop_at=3")
    place.resume("mixed", "parallel.offload=optimizer", "train.stop_at=6")
    place.resume("mixed", "parallel.offload=none")
    assert place.state("mixed") == place.state("plain")


def test_a_host_must_hold_the_state_and_the_copy_of_a_save(tmp_path, monkeypatch):
    place = Workplace(tmp_path)
    keys = "train.precision=bf16", "parallel.offload=optimizer", "train.stop_at=1"
    place.train("fits", *keys)
    state = sum(file.stat().st_size for file in place.checkpoint("fits", 1).glob("*.safetensors"))
    small = this_machine(1)._replace(memory=1.5 * state)
    monkeypatch.setattr(host_memory, "this_machine", lambda ranks: small)
    assert "of this host's memory" in told_once(place.train("refused", *keys, status=2))
