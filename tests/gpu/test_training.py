"""Real training steps, and every layout over NCCL, for which one GPU is enough.

CUDA starts only in the ranks' processes.
"""

import hashlib
import logging
import multiprocessing
from contextlib import contextmanager, nullcontext
from logging.handlers import BufferingHandler
from typing import NamedTuple

import pytest
import torch

from pretrain import kernels
from pretrain.config.newton_schulz import coefficients
from pretrain.engine.engine import Engine
from pretrain.model.ends import Head
from pretrain.optim.optimizer import Optimizer
from pretrain.verify.compare import verify, without_hard_choices
from tests.support.configs import random_batch, small_config
from tests.support.layouts import layout
from tests.support.ranks import gpu_environment, run_ranks

pytestmark = pytest.mark.gpu

SHAPE = {"model.dim": 128, "model.heads": 4, "model.head_dim": 64, "model.ffn_dim": 176, "data.seq_len": 160}
PLAIN = {"data.mask_documents": False}
MASKED = {"data.mask_documents": True, "model.window": [48, 0], "model.qk_norm": True, "model.dropout": 0.1}
SPARSE = {"model.moe.experts": 4, "model.moe.top_k": 2}
MOBA = {"model.sparse_attention.block": 16, "model.sparse_attention.top_k": 2}
EAGER = {"train.graph": False}
PARTS = {
    "model.activation": "relu2",
    "model.attention_gate": True,
    "model.attention_sinks": True,
    "model.attention_softcap": 20.0,
    "model.logit_softcap": 15.0,
    "model.norm_placement": "sandwich",
    "model.qk_norm": "across_heads",
    "model.residual_scalars": True,
    "model.value_embeddings_every": 2,
}
MODELS = pytest.mark.parametrize(
    "model", [PLAIN, MASKED, SPARSE, PARTS], ids=["plain", "masked", "sparse", "parts"]
)
LAYOUTS = {  # ranks, and the config's changes
    "dp": (2, PLAIN),
    "shard": (2, PLAIN | layout(shard="parameters")),
    "replicas": (2, PLAIN | layout(shard_size=1)),
    "cp": (2, PLAIN | layout(cp=2)),
    "cp-masked": (2, MASKED | layout(cp=2)),
    "tp": (2, MASKED | layout(tp=2)),
    "pp": (2, MASKED | layout(pp=2)),
    "tp-pp": (4, MASKED | layout(tp=2, pp=2)),
    "ep": (2, SPARSE | layout(ep=2)),
    "zero-bubble": (2, MASKED | layout(pp=2, pp_schedule="zero_bubble")),
    "zbv": (2, MASKED | layout(pp=2, pp_schedule="zbv") | {"model.layers": 4}),
    "ulysses": (2, MASKED | layout(cp=2, cp_method="ulysses")),
    "moba": (2, MASKED | MOBA | layout(cp=2)),
    "parts": (2, PARTS | layout(tp=2)),
}
CAPTURED = {
    "alone": (1, {}),
    "experts-recomputed": (1, SPARSE | {"train.recompute": "full"}),
    **{name: LAYOUTS[name] for name in ("dp", "shard", "replicas", "cp", "tp", "pp", "tp-pp")},
    **{name: LAYOUTS[name] for name in ("zbv", "ulysses", "moba", "parts")},
    "coded": (2, PLAIN | layout(compress_gathers=True)),
    "rounded": (2, PLAIN | layout(reduce_dtype="bf16", shard_size=1)),
    "frozen": (2, PLAIN | {"model.freeze": ["embedding", "layers.0.*", "*.up"]}),
}


@pytest.fixture(autouse=True)
def fresh_processes(monkeypatch, tmp_path_factory):
    """CUDA does not survive a fork. And a verdict from before these tests would spare a kernel its check."""
    monkeypatch.setattr("tests.support.ranks.forkserver", multiprocessing.get_context("spawn"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def on_gpus(ranks, function, *arguments):
    return run_ranks(ranks, function, *arguments, placement=gpu_environment)


def config_of(*changes, precision="bf16"):
    return small_config(**SHAPE, **{"train.precision": precision}).replace(
        {key: value for change in changes for key, value in change.items()}
    )


@contextmanager
def logged_warnings():
    """The list is filled on the way out."""
    handler, messages = BufferingHandler(10**6), []
    handler.setLevel(logging.WARNING)
    logging.getLogger("pretrain").addHandler(handler)
    yield messages
    messages += [record.getMessage() for record in handler.buffer]


def started(world, config):
    engine = Engine(config, world)
    engine.initialize()
    return engine, Optimizer(engine)


def train(world, config):
    """Each step's loss and gradient norm on one repeated batch, and any warning of a kernel or a capture."""
    with logged_warnings() as warnings:
        engine, optimizer = started(world, config)
        batch, steps = random_batch(config, 1, engine.rows(7)), []
        for step in range(1, 6):
            steps.append(engine.forward_backward(batch)[:2])
            optimizer.step(3e-3, steps[-1][1], step)
    return steps, warnings


@MODELS
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("bf16", 5e-2)])
def test_tuned_steps_follow_the_float64_reference(model, precision, tolerance):
    [(found, warnings)] = on_gpus(1, train, config_of(model, precision=precision))
    [(exact, _)] = on_gpus(
        1, train, config_of(model, EAGER, {"train.kernels": "reference"}, precision="fp64")
    )
    assert not warnings
    assert found[-1][0] < found[0][0]
    torch.testing.assert_close(found, exact, rtol=tolerance, atol=0)


@MODELS
def test_deterministic_steps_repeat_bit_for_bit(model):
    config = config_of(model, {"train.deterministic": True})
    assert on_gpus(1, train, config) == on_gpus(1, train, config)


def test_compiled_steps_follow_eager_ones():
    [(compiled, _)] = on_gpus(1, train, config_of(MASKED, {"train.compile": True}))
    [(eager, _)] = on_gpus(1, train, config_of(MASKED, EAGER))
    torch.testing.assert_close(compiled, eager, rtol=5e-2, atol=0)


def step_without_waiting(world, config):
    engine, optimizer = started(world, config)
    batch = random_batch(config, 1, engine.rows(7))
    optimizer.step(3e-3, engine.forward_backward(batch).grad_norm, 1)  # the kernels' checks do wait
    torch.cuda.set_sync_debug_mode("error")
    engine.accumulate(batch)
    optimizer.step(3e-3, 1.0, 2)


@MODELS
def test_the_host_never_waits_inside_a_step(model):
    on_gpus(1, step_without_waiting, config_of(model, EAGER))


def failure_of(world, config):
    return verify(config, world).failure


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_trains_as_one_process(name, precision):
    ranks, changes = LAYOUTS[name]
    config = without_hard_choices(config_of(changes, precision=precision))
    assert on_gpus(ranks, failure_of, config) == ranks * [None]


class Trace(NamedTuple):
    numbers: list  # of each step, and of the evaluation
    state: dict  # a digest of each master weight and optimizer slot
    replaying: list  # after each step
    warnings: list


def train_and_leave(world, config):
    """Batches and rates change with every step. An evaluation and an eager step come between replays."""
    with logged_warnings() as warnings:
        engine, optimizer = started(world, config)
        numbers, replaying = [], []
        for step in range(1, 9):
            batch = random_batch(config, step, engine.rows(7))
            with engine.graphs.paused() if step == 6 else nullcontext():
                result = engine.forward_backward(batch)
                optimizer.step(1e-2 / step, result.grad_norm, step)
            numbers.append((result.loss, result.grad_norm))
            replaying.append(engine.graphs.replaying)
            if step == 4:
                numbers.append(engine.score(batch).losses.tolist())
    state = {
        (piece.name, str(piece.box)): hashlib.sha256(piece.data.cpu().numpy().tobytes()).hexdigest()
        for piece in engine.pieces() + optimizer.pieces()
    }
    world.host.gather_json(None)
    world.leave()  # with the engine alive: this hangs for as long as a graph holds a collective
    return Trace(numbers, state, replaying, warnings)


@pytest.mark.parametrize("name", CAPTURED)
def test_replayed_steps_have_the_eager_bits_and_the_ranks_can_leave(name):
    ranks, changes = CAPTURED[name]
    config = config_of(changes, MASKED, {"train.deterministic": True})
    runs = (on_gpus(ranks, train_and_leave, each) for each in (config, config.replace(EAGER)))
    for replayed, eager in zip(*runs, strict=True):
        assert not replayed.warnings
        assert all(replayed.replaying[2:]) and not any(eager.replaying)
        assert replayed.numbers == eager.numbers
        assert replayed.state == eager.state


@pytest.mark.parametrize("graph", ["auto", False])
def test_offloading_changes_no_bit(graph):
    """Only here do its copies really run beside the update."""
    config = config_of(MASKED, {"train.deterministic": True, "train.graph": graph, "optim.normuon": True})
    [resident] = on_gpus(1, train_and_leave, config)
    [offloaded] = on_gpus(1, train_and_leave, config.replace(layout(offload="optimizer")))
    assert offloaded == resident


def has_fp8(world):
    return not torch.version.hip and torch.cuda.get_device_capability(world.device) >= (8, 9)


def skip_without_fp8():
    if not on_gpus(1, has_fp8)[0]:
        pytest.skip("needs a GPU with fp8")


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_default_path_is_replayed(ranks, precision):
    """cuDNN's backward sums in any order, so here the first replay's check has a tolerance."""
    if precision == "fp8":
        skip_without_fp8()
    for trace in on_gpus(ranks, train_and_leave, config_of(PLAIN, precision=precision)):
        assert not trace.warnings and all(trace.replaying[2:])


def test_gathers_in_fp8_give_the_loss_of_whole_weights():
    skip_without_fp8()
    config = config_of(MASKED, {"train.deterministic": True}, precision="fp8")
    whole, sharded = (
        on_gpus(2, train_and_leave, config.replace(layout(shard=shard)))[0]
        for shard in ("optimizer", "parameters")
    )
    assert not sharded.warnings and all(sharded.replaying[2:])
    assert sharded.numbers[0] == pytest.approx(whole.numbers[0], rel=1e-5)


def test_fp8_steps_follow_bf16_ones():
    skip_without_fp8()
    [(found, warnings)] = on_gpus(1, train, config_of(MASKED, precision="fp8"))
    [(wanted, _)] = on_gpus(1, train, config_of(MASKED))
    assert not warnings and found != wanted
    torch.testing.assert_close(found, wanted, rtol=0.1, atol=0)


def train_past_a_failed_capture(world, config):
    forward = Head.forward

    def failing(head, x, inputs):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()  # ruins the capture, which then cannot end
        return forward(head, x, inputs)

    Head.forward = failing
    return train_and_leave(world, config)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_ruined_capture_falls_back_to_the_eager_bits(ranks):
    config = config_of(MASKED, {"train.deterministic": True})
    found = on_gpus(ranks, train_past_a_failed_capture, config)[0]
    eager = on_gpus(ranks, train_and_leave, config.replace(EAGER))[0]
    assert "its capture failed" in found.warnings[0] and not any(found.replaying)
    assert (found.numbers, found.state) == (eager.numbers, eager.state)


def orthogonalised_beside(world, neighbour):
    torch.manual_seed(0)
    matrix = torch.randn(384, 768, device=world.device)
    with kernels.choose("auto", world.device, torch.bfloat16, False).in_use():
        kernels.newton_schulz_(
            [matrix, torch.full_like(matrix, neighbour)], coefficients("simple", None), torch.bfloat16
        )
    return matrix.tolist()


def test_a_matrix_does_not_depend_on_its_neighbours():
    assert on_gpus(1, orthogonalised_beside, 1.0) == on_gpus(1, orthogonalised_beside, float("nan"))


def test_expert_parallelism_is_replayed():
    ranks, changes = LAYOUTS["ep"]
    for trace in on_gpus(ranks, train_and_leave, config_of(changes)):
        assert any(trace.replaying)
