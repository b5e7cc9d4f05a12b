"""What `+experiment=speedrun` adds. `test_parts.py` has its parts' formulas, among all the others."""

import pytest
import torch

from pretrain.arch.model import unit_flops
from pretrain.compose.arguments import compose_config
from pretrain.convert.init_from import load_weights
from pretrain.optim.schedules import learning_rate
from tests.support import plain
from tests.support.checkpoints import saved
from tests.support.configs import random_batch, slow_but, small_config
from tests.support.layouts import assert_trains_as_one_process, layout
from tests.support.runs import Workplace

PARTS = {"model.value_embeddings_every": 2, "model.residual_scalars": True}
LAYOUTS = {
    "interleaved": (2, layout(pp=2, interleave=2) | {"log.smoothing": True, "model.mtp": True}),
    "cut-heads": (3, layout(tp=3) | {"model.tape": {"entries": 8, "reads": 2}, "model.elastic.depth": 0.5}),
    "zbv": (2, layout(pp=2, pp_schedule="zbv") | {"model.zero_outputs": True, "optim.eps": 1e-5}),
    "shared": (2, layout(shard="parameters") | {"model.share_layers": True}),
}


@pytest.mark.parametrize("name", slow_but(LAYOUTS))
def test_its_parts_combine_with_the_methods_on_a_layout(name):
    ranks, changes = LAYOUTS[name]
    assert_trains_as_one_process(ranks, PARTS, {"train.steps": 2, "model.base_dim": 8}, changes)


def test_outputs_start_at_zero_and_the_scalars_fall_with_depth():
    changes = {"model.zero_outputs": True, "model.moe": {"experts": 2, "every": 3}}
    weights = plain.tensors(plain.started(small_config(**PARTS | changes))[0])
    zero = {name.split(".", 2)[-1] for name, weight in weights.items() if not weight.any()}
    assert zero == {"head", "attention.output", "mlp.down", "moe.experts.down"}
    for name, wanted in {"stream": [1.15, 1.1, 1.05], "embedding": [0.2, 0.125, 0.05]}.items():
        assert [weights[f"layers.{n}.residual_scalars.{name}"].item() for n in range(3)] == pytest.approx(
            wanted
        )


def test_the_embeddings_scalar_learns_a_hundred_times_as_fast():
    config = small_config(**PARTS | {"optim.eps": 1e-30})
    engine, optimizer = plain.started(config)
    before = plain.tensors(engine)
    optimizer.step(1e-3, engine.forward_backward(random_batch(config, 1, range(7))).grad_norm, 1)
    names = [f"layers.1.residual_scalars.{name}" for name in ("stream", "embedding")]
    assert [(plain.tensors(engine)[name] - before[name]).abs().item() for name in names] == pytest.approx(
        [1e-3, 0.1]
    )


def test_the_momentum_rises_holds_and_falls_with_the_rate():
    changes = {
        "optim.momentum_start": 0.5,
        "optim.momentum": 0.9,
        "optim.momentum_end": 0.6,
        "optim.clip": 0.0,
    }
    changes |= {"optim.momentum_warmup": 2, "train.steps": 6, "schedule.warmup": 2, "schedule.decay": 2}
    config = small_config(**changes)
    (engine, optimizer), wanted = plain.started(config), 0
    momentum = next(piece.data for piece in optimizer.pieces() if piece.name.endswith(".momentum"))
    for step, beta in enumerate([0.5, 0.7, 0.9, 0.9, 0.8, 0.7], 1):
        for shard in engine.shards:
            shard.gradient.fill_(step)
        optimizer.step(learning_rate(config, step), 1.0, step)
        wanted = beta * wanted + (1 - beta) * step
        assert momentum.unique().tolist() == pytest.approx([wanted])


def test_a_larger_vocabulary_gets_rows_in_every_table(tmp_path):
    path = saved(tmp_path, small_config(**PARTS))
    engine, _ = plain.started(small_config(**PARTS | {"model.vocab_size": 303}))
    load_weights(str(path), engine.config.model, engine.pieces(), engine.world)
    table = plain.tensors(engine)["layers.1.attention.value_embedding"]
    torch.testing.assert_close(table[301:], table[:301].mean(0).expand(2, -1))


def test_the_preset_costs_no_more_flops_than_the_plain_one():
    ours, theirs = (
        sum(unit_flops(compose_config([f"+experiment={name}", "model.vocab_size=2048"]).model, 128))
        for name in ("speedrun", "tiny")
    )
    assert 0.9 * theirs < ours < theirs


def test_a_run_says_at_its_start_that_it_cannot_be_exported(tmp_path):
    said = (
        Workplace(tmp_path).train("run", "+experiment=speedrun", "model.layers=2", "train.stop_at=0").stderr
    )
    assert "`pretrain export` will refuse" in said
    assert "model.residual_scalars" in said and "model.value_embeddings_every" in said
