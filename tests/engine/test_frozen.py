"""Frozen tensors have no gradient, no optimizer state and no traffic, and the others train as ever."""

import random
from collections import Counter

import pytest
import torch

from pretrain.arch.model import model_specs, unit_flops
from pretrain.comm.group import Group
from pretrain.engine.engine import Engine
from pretrain.kernels.registry import Kernels
from pretrain.optim.optimizer import Optimizer
from tests.engine.test_devices_and_compile import verify_compiled
from tests.engine.test_graphs import replays_exactly
from tests.support import plain
from tests.support.configs import random_batch, small_config
from tests.support.layouts import assert_all_train_as_one_process, layout
from tests.support.parts import draw_parts
from tests.support.ranks import run_ranks

# All of the first block, one of three joined matrices, one of two, and a bias of a trained matrix.
SOME = ["embedding", "layers.0.*", "layers.1.attention.key", "*.up", "layers.2.*query_bias", "head"]


def weights_of(engine):
    return {piece.name.removeprefix("model."): piece.data.clone() for piece in engine.pieces()}


@pytest.mark.parametrize(
    "changes",
    [
        {"model.freeze": SOME, "model.qkv_bias": True},
        {"model.freeze": ["*.query", "*.key", "*.value", "*norm"], "model.qkv_bias": True},
        {"model.freeze": ["embedding", "*.gate", "*.router"], "model.tie_embeddings": True}
        | {"model.moe": {"experts": 3, "shared_experts": 1}},
    ],
)
def test_training_equals_plain_torch_with_requires_grad_off(changes):
    config = small_config(**changes, **{"optim.clip": 0.0, "train.global_batch": 2})
    engine, optimizer = plain.started(config)
    specs = model_specs(config.model)
    weights = weights_of(engine)
    trained = {name: weight.requires_grad_() for name, weight in weights.items() if not specs[name].frozen}
    theirs = plain.optimizers(trained, lambda name: specs[name].kind == "matrix", 0.02)
    for step in 1, 2:
        batch = random_batch(config, step, range(2))
        result = engine.forward_backward(batch)
        gradients = plain.gradients(trained, plain.objective(weights, config, batch)[1])
        plain.assert_close(plain.tensors(engine, "gradient"), gradients)
        assert result.grad_norm == pytest.approx(torch.nn.utils.get_total_norm(gradients.values()).item())
        optimizer.step(0.02, result.grad_norm, step)
        for name, weight in trained.items():
            weight.grad = gradients[name]
        for each in theirs:
            each.step()
        plain.assert_close(weights_of(engine), weights, 1e-8)
    with_state = {piece.name.removeprefix("optimizer.").rpartition(".")[0] for piece in optimizer.pieces()}
    assert with_state == trained.keys() != weights.keys()


@pytest.mark.parametrize("freeze", [["*.key", "*.down", "head"], SOME[:3]])
def test_the_matmuls_that_are_spared_are_those_that_the_flops_leave_out(freeze, monkeypatch):
    counted = []
    stated = []
    run = Kernels.run

    def counting(self, name, call):
        if name in ("matmul", "matmul_into_"):
            a, b = call[:2] if name == "matmul" else call[1:3]
            counted[-1] += 2 * a.numel() * b.shape[1]
        return run(self, name, call)

    monkeypatch.setattr(Kernels, "run", counting)
    for globs in [], freeze:
        config = small_config(**{"model.freeze": globs, "train.global_batch": 1, "model.dim": 96})
        engine, _ = plain.started(config)
        counted.append(0)
        engine.forward_backward(random_batch(config, 1, range(1)))
        stated.append(13 * sum(unit_flops(config.model, 13)))
    # The stated FLOPs also have the norms and attention's scores.
    assert counted[0] - counted[1] == pytest.approx(stated[0] - stated[1], rel=0.05)
    assert stated[1] < 0.9 * stated[0]


OTHER_PARTS = [
    {"model.attention": ["gdn", "mamba2", "conv"], "model.mtp": True},
    {"model.residual_scalars": True, "model.value_embeddings_every": 1, "train.recompute": "full"},
]


@pytest.mark.parametrize("seed", range(5))
def test_freezing_any_tensors_leaves_the_other_gradients_alone(seed):
    parts = OTHER_PARTS[seed] if seed < len(OTHER_PARTS) else draw_parts(seed)
    config = small_config(**parts | {"train.global_batch": 2})
    names = list(model_specs(config.model))
    frozen = random.Random(seed).sample(names, len(names) // 2)
    gradients = []
    for globs in [], frozen:
        engine, _ = plain.started(config.replace({"model.freeze": globs}))
        engine.forward_backward(random_batch(config, 1, range(2)))
        gradients.append(plain.tensors(engine, "gradient"))
    plain.assert_close(gradients[1], {name: gradients[0][name] for name in names if name not in frozen})


@pytest.mark.slow
def test_compiled_blocks():
    changes = {"model.layers": 2, "model.value_embeddings_every": 1, "train.steps": 1}
    changes["model.freeze"] = [*SOME, "*value_embedding*"]
    [(failure, graphs)] = run_ranks(1, verify_compiled, changes, "aot_eager")
    assert failure is None and graphs


def test_steps_replay_and_gather_frozen_weights_outside_the_graph():
    assert run_ranks(2, replays_exactly, {"model.freeze": SOME}) == [True, True]


def test_every_layout_trains_as_one_process():
    early = {"model.freeze": ["embedding", "layers.[0-2].*"], "model.tie_embeddings": False}
    late = {"model.freeze": ["layers.[1-3].*", "head", "final_norm"], "model.tie_embeddings": False}
    cases = {
        "dp": {},
        "parameters": layout(shard="parameters"),
        "tp": layout(tp=2, sequence_chunks=2) | {"train.recompute": "full"},
        "pp-tied-and-frozen": layout(pp=2, shard="parameters"),
        "pp-frozen-first-stage": layout(pp=2, pp_schedule="zero_bubble") | early,
        "pp-interleaved": layout(pp=2, interleave=2) | early,
        "pp-frozen-last-stage": layout(pp=2) | late,
        "ep": layout(ep=2) | {"model.moe.experts": 2},
    }
    assert_all_train_as_one_process(2, cases, {"model.freeze": SOME, "train.steps": 2})


def elements_sent_in_a_second_step(world, cases):
    sent = []
    for changes in cases:
        config = small_config(**changes)
        engine = Engine(config, world)
        optimizer = Optimizer(engine)
        engine.initialize()
        counts = Counter()

        def count(group, operation, counts=counts):
            counts[operation.kind] += sum(tensor.numel() for tensor in operation.inputs)

        for step in 1, 2:
            counts.clear()
            Group.observer = count
            result = engine.forward_backward(random_batch(config, step, engine.rows(7)))
            optimizer.step(0.01, result.grad_norm, step)
        Group.observer = None
        sent.append(counts)
    return sent


def test_only_what_is_trained_travels():
    all_but_one = {"model.freeze": ["embedding", "layers.*", "head"], "optim.hyperball": True}
    data, pipeline = run_ranks(2, elements_sent_in_a_second_step, [all_but_one, all_but_one | layout(pp=2)])[
        1
    ]
    assert data["all_gather"] == 64 and data["reduce_scatter"] == 128  # the final norm, padded
    assert pipeline["exchange"] == 0  # the last stage sends no gradient back
