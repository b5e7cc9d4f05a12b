"""`model.base_dim` and its kin, against the published tables written out by hand."""

import json

import numpy as np
import pytest
import torch

from pretrain import load_model
from pretrain.convert.cut import cut_out
from pretrain.convert.init_from import resolve_init_from
from pretrain.errors import UserError
from pretrain.optim.schedules import learning_rate
from tests.support import plain
from tests.support.checkpoints import command, saved
from tests.support.configs import as_preset, random_batch, slow_but, small_config
from tests.support.plugins import place as place
from tests.support.pretrained import reopened
from tests.support.runs import Workplace, call, told_once

WIDE = {"model.base_dim": 6, "model.layers": 2, "model.moe": {"experts": 2, "every": 2}}  # m = 4
QUERY, DOWN, ROUTER = "layers.0.attention.query", "layers.1.moe.experts.down", "layers.1.moe.router"
TOKENS = torch.from_numpy(np.random.default_rng(0).integers(0, 301, (2, 13)))


def first_update(changes):
    """On the same weights and gradients whatever the config, and so far from eps that it does not count."""
    engine, optimizer = plain.started(
        small_config(**WIDE | {"optim.weight_decay": 0.0, "optim.eps": 1e-30} | changes)
    )
    generator = torch.Generator().manual_seed(0)
    for shard in engine.shards:
        shard.gradient.copy_(torch.randn(shard.gradient.shape, generator=generator))
    before = plain.tensors(engine)
    optimizer.step(0.01, 1.0, 1)
    return {name: (after - before[name]).norm().item() for name, after in plain.tensors(engine).items()}


@pytest.mark.parametrize(
    ("changes", "query", "down"),
    [
        ({}, 1 / 2, 1 / 2),
        ({"optim.scale": "aspect"}, 1, 1),
        ({"optim.scale": "tall"}, 1, 1),
        ({"optim.split_heads": True}, 1 / 4, 1 / 2),
        ({"optim.split_heads": True, "optim.scale": "tall"}, 1 / 2, 1),
        ({"optim.split_heads": True, "optim.scale": "aspect"}, 1, 1),
        ({"optim.name": "adamw"}, 1 / 4, 1 / 4),
    ],
    ids=str,
)
def test_updates_follow_the_width(changes, query, down):
    ours, without = first_update(changes), first_update(changes | {"model.base_dim": None})
    wanted = {QUERY: query, DOWN: down, ROUTER: 1 / 4, "embedding": 1, "head": 1, "layers.0.mlp_norm": 1}
    assert {name: ours[name] / without[name] for name in wanted} == pytest.approx(wanted)


def test_hyperball_keeps_its_rate_since_its_weights_have_shrunk():
    ours, without = (first_update({"optim.hyperball": True, "model.base_dim": base}) for base in (6, None))
    assert ours[QUERY] / without[QUERY] == pytest.approx(1 / 2)


def test_below_an_exponent_of_one_the_blocks_rates_fall_with_depth():
    ours, without = (
        first_update({"model.base_layers": base, "model.depth_exponent": 0.5}) for base in (0.5, None)
    )
    wanted = {QUERY: 1 / 2, "layers.0.mlp_norm": 1 / 2, "embedding": 1, "final_norm": 1}
    assert {name: ours[name] / without[name] for name in wanted} == pytest.approx(wanted)


def test_initial_matrices_shrink_and_tables_do_not():
    ours, without = (
        plain.tensors(plain.started(small_config(**WIDE | {"model.base_dim": base}))[0]) for base in (6, None)
    )
    for name, factor in {
        QUERY: 0.5,
        DOWN: 0.5,
        ROUTER: 0.5,
        "embedding": 1,
        "head": 1,
        "final_norm": 1,
    }.items():
        torch.testing.assert_close(ours[name], factor * without[name])


def test_adamw_is_torchs_with_completeps_groups():
    config = small_config(
        **WIDE | {"optim.name": "adamw", "optim.eps": 0.01, "model.base_layers": 1, "optim.clip": 0.0}
    )
    engine, optimizer = plain.started(config)
    weights, groups = plain.leaves(engine), []
    for name, weight in weights.items():
        inner, decay = name.startswith("layers."), 0.1 * (weight.dim() > 1)
        m = 4 if inner and weight.dim() > 1 else 1
        groups.append(
            {"params": [weight], "lr": 0.02 / m, "weight_decay": decay * m, "eps": 0.01 / 4 / (1 + inner)}
        )
    theirs = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step in (1, 2):
        norm = engine.forward_backward(random_batch(config, step, range(7))).grad_norm
        for name, gradient in plain.tensors(engine, "gradient").items():
            weights[name].grad = gradient
        optimizer.step(0.02, norm, step)
        theirs.step()
    plain.assert_close(plain.tensors(engine), {name: weight.detach() for name, weight in weights.items()})


def test_the_rate_follows_the_batch_and_the_horizon_and_a_token_decays_as_much():
    base = {"schedule.name": "constant", "train.global_batch": 8, "data.seq_len": 16, "train.steps": 100}
    config = small_config(**base | {"optim.transfer": {"base_batch": 32}})
    assert learning_rate(config, 50) == pytest.approx(0.02 * 2)
    engine, optimizer = plain.started(config)
    before = plain.tensors(engine)[QUERY]
    optimizer.step(learning_rate(config, 50), 0.0, 1)
    torch.testing.assert_close(plain.tensors(engine)[QUERY], (1 - 4 * 0.02 * 0.1) * before)
    longer = config.replace({"optim.transfer.base_tokens": 800, "optim.transfer.horizon_exponent": 0.75})
    assert learning_rate(longer, 50) == pytest.approx(0.02 * 2 / 8)


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_at_the_base_a_run_has_every_bit_of_one_without_transfer(tmp_path, name):
    place, words = Workplace(tmp_path), [f"optim={name}", "train.precision=fp32", "train.steps=4"]
    base = ["model.base_dim=16", "model.base_layers=1", "optim.transfer={base_batch:64,base_tokens:256}"]
    assert "Transfer" not in place.train("plain", *words).stderr
    assert f": {name}, rate 0.02, decay 0.1" in place.train("base", *words, *base).stderr
    assert place.state("plain") == place.state("base")


def test_a_run_logs_its_groups_resumes_and_hands_its_multipliers_on(tmp_path):
    place, words = (
        Workplace(tmp_path),
        ["model.base_dim=4", "model.base_layers=2", "model.tie_embeddings=true"],
    )
    words += ["optim.transfer.base_tokens=512", "optim.momentum_start=0.5", "optim.momentum_end=0.3"]
    said = place.train("whole", *words).stderr
    assert "logits × 0.25, branches × 2" in said and "will refuse" not in said
    assert "mlp.down: muon, rate 0.01, decay 0.2, initial std 0.01" in said
    place.train("broken", *words, "train.stop_at=3")
    assert "model.base_dim: 4 -> 8" in told_once(place.resume("broken", "model.base_dim=8", status=2))
    assert "other learning rates" in told_once(place.resume("broken", "train.steps=20", status=2))
    place.resume("broken")
    assert place.state("whole") == place.state("broken")

    place.train("next", f"model.init_from={tmp_path / 'whole'}", "train.stop_at=0")
    logits = [load_model(tmp_path / name)(TOKENS % 256) for name in ("whole", "next")]
    assert torch.equal(*logits)
    refused = place.train("other", f"model.init_from={tmp_path / 'whole'}", "model.base_dim=8", status=2)
    assert "use model.base_dim=4" in told_once(refused)
    branch = [f"checkpoint.load={tmp_path / 'whole'}", "model.base_dim=null"]
    assert "Use model.base_dim=4 model.base_layers=2" in told_once(place.train("other", *branch, status=2))
    call("export", tmp_path / "whole", "--out", tmp_path / "out")
    samples = [
        call("generate", tmp_path / name, "--prompt", "mu", "--temperature", 0, "--max-new-tokens", 8)
        for name in ("whole", "out")
    ]
    assert samples[0].stdout == samples[1].stdout


def test_a_model_without_multipliers_cannot_be_given_any(tmp_path):
    config = as_preset(**{"model.init_from": str(saved(tmp_path, small_config())), "model.base_dim": 6})
    assert resolve_init_from(config).model.base_dim is None
    with pytest.raises(UserError, match=r"model\.base_dim=6 contradicts"):
        resolve_init_from(config.replace({"model.base_dim": 6}))


GEMMA = {
    "norm_placement": "sandwich",
    "zero_centered_norm": True,
    "scale_embedding": True,
    "activation": "geglu",
}
EXPORTS = {
    "llama": {"mlp_bias": True, "qkv_bias": True, "output_bias": True},
    "gemma": GEMMA | {"tie_embeddings": True},
    "neox": {"norm": "layer", "activation": "gelu", "mlp_bias": True, "kv_heads": 6, "tie_embeddings": True},
    "deepseek": {"attention": "mla", "kv_heads": 6, "rope_dim": 2, "mla.kv_rank": 5}
    | {"moe": {"experts": 4, "shared_experts": 1, "score": "sigmoid", "bias_rate": 0.1, "dense_layers": 1}},
}


@pytest.mark.parametrize("name", slow_but(EXPORTS, "llama", "gemma"))
def test_export_folds_the_multipliers_into_the_weights(tmp_path, capsys, name):
    keys = EXPORTS[name] | {"base_dim": 8, "base_layers": 2}
    path = saved(tmp_path, small_config(**{f"model.{key}": value for key, value in keys.items()}))
    command(capsys, "export", path, "--out", tmp_path / "out")
    theirs = reopened(tmp_path / "out")(TOKENS).logits
    torch.testing.assert_close(load_model(path)(TOKENS).float(), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_a_cut_keeps_the_branches_multiplier_and_the_dense_first_layers(tmp_path, capsys, layers):
    keys = {
        "model.layers": 4,
        "model.base_layers": 2,
        "model.qk_norm": True,
        "model.moe": {"experts": 4, "dense_layers": 2},
    }
    config = small_config(**keys)
    path, cut = saved(tmp_path, config), ["--layers", layers, "--experts", 4]
    assert cut_out(config, layers, None, None).model.branch_scale == 0.5
    command(capsys, "export", path, "--out", tmp_path / "out", *cut)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["num_hidden_layers"] == layers
    whole = load_model(path)
    del whole._units[1 + layers : -1]
    torch.testing.assert_close(
        whole(TOKENS).float(), reopened(tmp_path / "out")(TOKENS).logits, atol=1e-4, rtol=0
    )
