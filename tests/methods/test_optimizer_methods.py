"""Each optimizer option against its formula, and on several ranks against one process."""

import math

import pytest
import torch

from tests.support import plain
from tests.support.configs import random_batch, small_config
from tests.support.layouts import assert_trains_as_one_process, layout

LR, DECAY = 0.02, 0.1
BASE = {"model.init_std": 0.3, "optim.clip": 0.0, "model.layers": 2, "model.moe": {"experts": 2, "every": 2}}


def steps(changes):
    """For two steps: the config, the batch, and the weights before, gradients and weights after."""
    config = small_config(**BASE, **changes)
    engine, optimizer = plain.started(config)
    for step in (1, 2):
        batch = random_batch(config, step, range(7))
        result = engine.forward_backward(batch)
        before, gradients = plain.tensors(engine), plain.tensors(engine, "gradient")
        optimizer.step(LR, result.grad_norm, step)
        yield config, batch, before, gradients, plain.tensors(engine)


def plain_step(weight, update, state):
    return weight - LR * (DECAY * weight + 0.2 * math.sqrt(max(weight.shape)) * update)


def scaled_by(ratio):
    return lambda w, update, state: w - LR * (DECAY * w + 0.2 * math.sqrt(ratio(*w.shape)) * update)


def hyperball(weight, update, state):
    moved = weight - LR * weight.norm() * update / update.norm()
    return weight.norm() * moved / moved.norm()


def normuon(weight, update, state):
    state["v"] = 0.95 * state.get("v", 0) + 0.05 * update.square().mean(1, keepdim=True)
    evened = update / (state["v"].sqrt() + 1e-10)
    return plain_step(weight, evened * update.norm() / evened.norm(), state)


def cautious(weight, update, state):
    update = 0.2 * math.sqrt(max(weight.shape)) * update
    return weight - LR * (update + DECAY * (update * weight >= 0) * weight)


@pytest.mark.parametrize(
    ("changes", "formula"),
    [
        ({"optim.scale": "tall"}, scaled_by(lambda out, into: max(1, out / into))),
        ({"optim.scale": "aspect"}, scaled_by(lambda out, into: out / into)),
        ({"optim.split_heads": True}, plain_step),
        ({"optim.hyperball": True}, hyperball),
        ({"optim.hyperball": True, "optim.split_heads": True}, hyperball),
        ({"optim.normuon": True}, normuon),
        ({"optim.cautious": True}, cautious),
    ],
)
def test_a_matrix_follows_the_formula(changes, formula):
    states = {}
    for config, _, before, gradients, after in steps(changes):
        for name in (
            "layers.0.attention.query",
            "layers.0.attention.key",
            "layers.0.mlp.up",
            "layers.1.moe.experts.down",
        ):
            height = 4 if config.optim.split_heads and "attention" in name else before[name].shape[-2]
            slices = (
                each[name].view(-1, height, each[name].shape[-1]) for each in (before, gradients, after)
            )
            for index, (weight, gradient, result) in enumerate(zip(*slices, strict=True)):
                state = states.setdefault((name, index), {"momentum": 0})
                state["momentum"] = 0.95 * state["momentum"] + 0.05 * gradient
                update = plain.newton_schulz(0.05 * gradient + 0.95 * state["momentum"])
                torch.testing.assert_close(result, formula(weight, update, state), rtol=0, atol=1e-10)


@pytest.mark.parametrize("kv_heads", [2, 6])
def test_qk_clip_shrinks_only_the_heads_above_the_limit(kv_heads):
    shape = {"model.kv_heads": kv_heads, "model.qkv_bias": True, "data.mask_documents": True}
    config, batch, before, _, unclipped = next(steps(shape))
    largest = plain.objective(before, config, batch)[2]["logits", 1].amax(0)
    limit = largest.median().item()
    clipped = next(steps(shape | {"optim.qk_clip": limit}))[-1]
    gamma = (limit / largest).clamp(max=1).repeat_interleave(4)
    for name, power in (
        {"query": 1, "key": 0}.items() if kv_heads == 2 else {"query": 0.5, "key": 0.5}.items()
    ):
        name, factor = f"layers.1.attention.{name}", gamma**power if power else torch.ones(8)
        torch.testing.assert_close(clipped[name], unclipped[name] * factor[:, None])
        torch.testing.assert_close(clipped[f"{name}_bias"], unclipped[f"{name}_bias"] * factor)


def test_cowclip_caps_each_rows_gradient_before_adamw():
    weight = adamw = None
    for _, batch, before, gradients, after in steps({"optim.cowclip": 0.02}):
        if adamw is None:
            weight = before["embedding"].clone()
            adamw = torch.optim.AdamW([weight], LR, (0.9, 0.95), weight_decay=DECAY)
        counts = torch.tensor(batch.tokens[:, :-1]).flatten().bincount(minlength=301)
        limit, norms = counts * 0.02 * weight.norm(dim=1).clamp(min=1e-5), gradients["embedding"].norm(dim=1)
        assert 0 < (norms > limit).sum() < (counts > 0).sum()
        weight.grad = gradients["embedding"] * torch.where(norms > limit, limit / norms, 1)[:, None]
        adamw.step()
        torch.testing.assert_close(after["embedding"], weight, rtol=0, atol=1e-10)


FIRST = {"optim.hyperball": True, "optim.normuon": True, "optim.split_heads": True, "optim.scale": "aspect"}
SECOND = {"optim.cautious": True, "optim.qk_clip": 1.0, "optim.cowclip": 0.01, "model.qk_norm": False}


@pytest.mark.parametrize(
    ("ranks", "axes", "options"),
    [
        (3, {}, FIRST),
        (3, {}, SECOND),
        (2, layout(tp=2), FIRST),
        (3, layout(tp=3), SECOND | {"model.kv_heads": 6}),
        (4, layout(pp=2, shard="parameters", ep=2), SECOND | {"optim.normuon": True, "model.moe.experts": 4}),
        (2, layout(cp=2, shard_size=1), FIRST),
    ],
)
def test_options_are_exact_on_a_layout(ranks, axes, options):
    assert_trains_as_one_process(
        ranks, axes, options, {"model.tie_embeddings": False, "model.layers": 2, "train.steps": 3}
    )
