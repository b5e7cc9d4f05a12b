"""Replayed steps have the eager run's every bit. `tests/support/replay.py` stands in for CUDA's graphs."""

import contextlib
import json
import logging
import os
import re
from unittest import mock

import pytest
import torch

from pretrain.comm.world import World
from pretrain.data.length import global_batch
from pretrain.engine import graphs
from pretrain.engine.engine import Engine
from pretrain.kernels.ops import updates
from pretrain.kernels.ops.updates import adamw_, apply_update_
from pretrain.model import ends
from pretrain.optim import optimizer as optimizers
from tests.support import replay
from tests.support.configs import random_batch, slow_but, small_config
from tests.support.layouts import AWKWARD, layout
from tests.support.parts import draw_parts
from tests.support.ranks import run_cli, run_ranks
from tests.support.replay import Recorder

BASE = AWKWARD | {"model.layers": 2, "train.precision": "fp32", "train.global_batch": 4}
EXPERTS = {"model.moe": {"experts": 4, "ffn_dim": 11, "shared_experts": 1, "bias_rate": 0.01}}
UNTIED = {"model.tie_embeddings": False}
STEPS, SKIPPED, MEASURED = 6, 3, 5


def train(world, changes, graph):
    """Every result and the final state, the messages, and whether the run ends on graphs."""
    config = small_config(**BASE | changes | {"train.graph": graph})
    with mock.patch.dict(graphs.RECORDERS, cpu=Recorder), mock.patch.object(graphs, "log") as log:
        engine = Engine(config, world)
        engine.initialize()
        optimizer, results = optimizers.Optimizer(engine), []
        for step in range(1, STEPS + 1):
            batch = random_batch(config, step, engine.rows(global_batch(config, step)))
            results.append(result := engine.forward_backward(batch))
            if step != SKIPPED:
                results.append(optimizer.step(0.02 / step, result.grad_norm, step, step == MEASURED))
            if step == 4:
                results.append(engine.score(batch).losses.tolist())
    state = [piece.data.tolist() for piece in (*engine.pieces(), *optimizer.pieces())]
    messages = [f"{level}: {(args[0] % args[1:])}" for level, args, _ in log.method_calls]
    return (results, state), messages, engine.graphs.replaying


def replays_exactly(world, changes):
    Recorder.replays = 0
    (eager, _, _), (replayed, messages, _) = (train(world, changes, graph) for graph in (False, "auto"))
    assert messages == ["info: Steps are replayed as CUDA graphs."], messages
    assert Recorder.replays >= 4
    return eager == replayed


@pytest.fixture
def alone():
    return World(0, 1, torch.device("cpu"))


OPTIONS = {
    "muon": {},
    "bf16": {"train.precision": "bf16", "model.qk_norm": False},
    "adamw": {"optim.name": "adamw", "train.precision": "fp64"},
    "reference": {"train.kernels": "reference", "optim.nesterov": False, "optim.split_heads": True},
    "normuon-cautious": {"optim.normuon": True, "optim.cautious": True, "log.smoothing": True},
    "hyperball-cowclip": {"optim.hyperball": True, "optim.cowclip": 0.01} | UNTIED,
    "qk-clip": {"optim.qk_clip": 0.5, "model.qk_norm": False, "model.window": [3, None]},
    "experts": EXPERTS | {"train.recompute": "full"},
    "capacity": {"model.moe": {"experts": 4, "capacity": 0.7, "expert_bias": True}},
    "parts": draw_parts(2),
    "momentum": {"optim.momentum_start": 0.5, "optim.momentum_warmup": 3, "optim.momentum_end": 0.2},
    "latent-parts": draw_parts(1),
    "tape-shared": {"model.tape": {"entries": 8, "reads": 2}, "model.share_layers": True},
    "held-zeros": {"model.hold_zeros": True, "model.zero_outputs": True, "guard.replay": True},
    "stage": {"data.stages": [{"start": 4, "global_batch": 3}]},
    "late-dropout": {"model.dropout_start": 4},
    "sparse-attention": {"model.sparse_attention": {"block": 3, "top_k": 1, "start": 3}},
    "objective-ends": {"train.objective": {"name": "ul2", "until": 3}},
}
LAYOUTS = {
    "dp": (3, {"train.objective.name": "ul2", "optim.normuon": True}),
    "parameters": (2, layout(shard="parameters") | {"train.micro_batch": 1} | EXPERTS),
    "replicas": (2, layout(shard_size=1, overlap=False)),
    "tp": (2, layout(tp=2, sequence_chunks=2) | {"train.recompute": "selective", "guard.replay": True}),
    "cp": (2, layout(cp=2) | {"model.window": [3, None]}),
    "tp-pp": (4, layout(tp=2, pp=2, sequence=False)),
}


@pytest.mark.parametrize("name", slow_but(OPTIONS, "muon", "adamw", "experts", "capacity", "stage"))
def test_each_option_replays_exactly(alone, name):
    assert replays_exactly(alone, OPTIONS[name])


@pytest.mark.parametrize("name", slow_but(LAYOUTS, "parameters", "tp-pp"))
def test_each_layout_replays_exactly(name):
    ranks, changes = LAYOUTS[name]
    assert all(run_ranks(ranks, replays_exactly, changes))


def test_a_rate_that_is_baked_in_shows(alone, monkeypatch):
    step, update = optimizers.Optimizer.step, apply_update_
    lr = []

    def noting(optimizer, rate, *arguments):
        lr[:] = [rate]
        return step(optimizer, rate, *arguments)

    def baked(master, direction, rates, lr_scale, *others):
        update(master, direction, torch.ones_like(rates), lr_scale * lr[0], *others)

    monkeypatch.setattr(optimizers.Optimizer, "step", noting)
    monkeypatch.setattr(updates, "apply_update_", baked)
    assert not replays_exactly(alone, {})


def test_graphs_make_way_for_eager_work_where_memory_is_short(alone, monkeypatch):
    monkeypatch.setattr(Recorder, "captures", 0)
    train(alone, {}, "auto")
    assert Recorder.captures == 3  # the update's dry run, and the two that stay
    monkeypatch.setattr(Recorder, "roomy", False)
    assert replays_exactly(alone, {})
    assert Recorder.captures > 6


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model.elastic.depth": 0.5}, "model.elastic"),
    ],
)
@pytest.mark.parametrize(("graph", "level"), [("auto", "info"), (True, "warning")])
def test_steps_with_no_fixed_shape_run_eagerly_and_say_why_once(alone, changes, named, graph, level):
    _, [message], replaying = train(alone, changes, graph)
    assert message.startswith(f"{level}: Steps run eagerly") and named in message and not replaying


def test_a_cpu_says_nothing_unless_graphs_were_asked_for(alone, caplog):
    with mock.patch.object(graphs, "log", logging.getLogger("graphs")), caplog.at_level("INFO"):
        for graph in "auto", True:
            Engine(small_config(**{"train.graph": graph}), alone)
    assert caplog.messages == ["Steps run eagerly: CUDA graphs need a GPU."]


def _faulty_head(fault):
    forward = ends.Head.forward

    def faulty(head, x, inputs):
        if fault == "reads":
            x.sum().item()
        if fault == "raises" and torch._C._len_torch_dispatch_stack():
            raise RuntimeError("not while capturing")
        capturing = fault == "differs" and torch._C._len_torch_dispatch_stack()
        return forward(head, 1.5 * x.flip(0) if capturing else x, inputs)

    return mock.patch.object(ends.Head, "forward", faulty)


def falls_back(world, fault):
    changes = layout(shard="parameters")
    with _faulty_head(fault) if world.rank == 1 else contextlib.nullcontext():
        (eager, _, _), (found, [message], replaying) = (train(world, changes, g) for g in (False, "auto"))
    assert eager == found and not replaying
    return message


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("reads", r"info: Forward and backward will run eagerly: .*test_graphs.py:\d+ reads a value"),
        ("raises", r"warning: .* its capture failed \(RuntimeError: not while capturing\)"),
        ("differs", r"warning: .* its first replay differed from an eager run"),
    ],
)
def test_one_ranks_fault_takes_all_back_to_eager_steps_with_nothing_lost(fault, told):
    first, second = run_ranks(2, falls_back, fault)
    assert first == second and re.match(told, first)


def test_a_graph_that_does_nothing_fails_its_check(alone, monkeypatch):
    monkeypatch.setattr(Recorder, "capture", lambda recorder, work: lambda: None)
    (eager, _, _), (replayed, messages, _) = (train(alone, {}, graph) for graph in (False, "auto"))
    assert eager == replayed
    assert messages == [
        f"warning: {part} will run eagerly: its first replay differed from an eager run."
        for part in ("The update", "Forward and backward")
    ]


def test_an_update_that_replays_wrongly_runs_eagerly_and_the_passes_keep_their_graph(alone, monkeypatch):
    update = adamw_

    def wrong(*call):
        update(*call[:5], call[5] * (2 if torch._C._len_torch_dispatch_stack() else 1), *call[6:])

    monkeypatch.setattr(updates, "adamw_", wrong)
    (eager, _, _), (found, messages, replaying) = (train(alone, {}, graph) for graph in (False, "auto"))
    assert eager == found and replaying
    assert messages == [
        "warning: The update will run eagerly: its first replay differed from an eager run.",
        "info: Steps are replayed as CUDA graphs.",
    ]


def bytes_copied_by_the_checks(world):
    """In the order of a run, which makes its optimizer before its weights."""
    config = small_config(**BASE | layout(shard_size=1))
    copied = []
    move = torch.Tensor.to

    def counting_move(tensor, *arguments, **options):
        if arguments[:1] == ("cpu",):
            copied.append(tensor.nbytes)
        return move(tensor, *arguments, **options)

    with (
        mock.patch.dict(graphs.RECORDERS, cpu=Recorder),
        mock.patch.object(torch.Tensor, "to", counting_move),
    ):
        engine = Engine(config, world)
        optimizer = optimizers.Optimizer(engine)
        assert not any(piece.data.any() for piece in (*engine.pieces(), *optimizer.pieces()))
        engine.initialize()
        for step in 1, 2, 3:
            result = engine.forward_backward(random_batch(config, step, engine.rows(4)))
            optimizer.step(0.01, result.grad_norm, step)
    assert engine.graphs.replaying
    return sum(copied)


def test_the_graphs_are_checked_without_a_copy_of_the_state():
    assert run_ranks(2, bytes_copied_by_the_checks) == [0, 0]


def train_without_graph_mixing(world):
    with mock.patch.dict(os.environ, {"NCCL_GRAPH_MIXING_SUPPORT": "0"} if world.rank == 1 else {}):
        _, messages, replaying = train(world, {}, "auto")
    return messages, replaying


def test_all_ranks_run_eagerly_if_nccl_forbids_collectives_beside_a_graph_on_any():
    for [message], replaying in run_ranks(2, train_without_graph_mixing):
        assert message.startswith("info: Steps run eagerly: NCCL_GRAPH_MIXING_SUPPORT=0")
        assert not replaying


def _spike_once_with_graphs():
    from pretrain.train import guard

    replay.install()
    judge, spiked = guard.Guard._judge, []

    def spiking(self, step, result):
        if step == 9 and not spiked:
            spiked.append(step)
            result = result._replace(loss=1e3)
        return judge(self, step, result)

    guard.Guard._judge = spiking


def test_a_whole_run_with_a_rollback_saves_evaluations_and_measurements(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(str(number**3) for number in range(4000)))
    keys = "+experiment=micro data.tokenizer=bytes model.layers=1 data.seq_len=16 train.global_batch=4 "
    keys += "train.steps=12 model.dropout=0.1 checkpoint.every=3 eval.every=4 eval.tokens=64 log.rms_every=5 "
    keys += "profile.steps=[7] guard.on_spike=rollback guard.rewind=1 data.holdout=0.1"
    runs = {}
    for graph in "false", "auto":
        words = [*keys.split(), f"data.train={tmp_path}/text.txt", f"data.cache={tmp_path}/cache"]
        words += [f"run.dir={tmp_path / graph}", f"train.graph={graph}", "log.ranks_every=3"]
        result = run_cli("train", *words, ranks=2, prepare=_spike_once_with_graphs)
        assert result.status == 0 and "Rolling back" in result.stderr, result.stderr
        assert ("replayed as CUDA graphs" in result.stderr) == (graph == "auto")
        assert list((tmp_path / graph / "profiles").iterdir())
        lines = map(json.loads, (tmp_path / graph / "metrics.jsonl").read_text().splitlines())
        runs[graph] = [{k: v for k, v in line.items() if "loss" in k or "rms" in k} for line in lines]
    assert runs["auto"] == runs["false"] and len(runs["auto"]) == 12
