"""Faults of a layout under which the loss would still fall, and that five plain steps do not reach."""

import dataclasses

import numpy as np
import pytest
import torch

from pretrain import kernels
from pretrain.comm.strict import CollectiveChecker
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.optim.optimizer import Optimizer
from pretrain.verify import compare as verify
from tests.support.configs import random_batch, small_config
from tests.support.layouts import layout
from tests.support.ranks import run_cli, run_ranks
from tests.support.runs import Workplace

SPARSE = {"model.layers": 1, "model.moe.experts": 4, "model.moe.ffn_dim": 11}


def started(world, changes):
    config = small_config(**changes)
    engine = Engine(config, world)
    engine.initialize()
    return engine, random_batch(config, 1, engine.rows(7))


def train_strictly():
    join, leave, checkers = World.join, World.leave, []

    def join_strictly(*arguments):
        checkers.append(CollectiveChecker(world := join(*arguments)))
        return world

    def leave_with_a_verdict(world):
        assert checkers[0].first_fault() is None and checkers[0].queue
        leave(world)

    World.join, World.leave = staticmethod(join_strictly), leave_with_a_verdict


@pytest.mark.parametrize(
    "words",
    [
        ("parallel.ep=2", "model.moe.experts=4"),
        ("parallel.pp=2", "model.layers=2", "parallel.shard=parameters"),
    ],
    ids=["ep", "pp"],
)
def test_a_resumed_layout_keeps_every_bit_with_dropout_ties_evaluations_and_saves(words, tmp_path):
    place = Workplace(tmp_path)
    keys = ["model.dropout=0.2", "model.tie_embeddings=true", "train.precision=bf16", "train.steps=4", *words]
    keys += ["data.holdout=2", "eval.every=1", "checkpoint.every=1"]
    for name, *stop in (["whole"], ["broken", "train.stop_at=2"], ["broken"]):
        result = run_cli(*place.words(name, *keys, *stop), ranks=2, prepare=train_strictly)
        assert result.status == 0, result.stderr
    for key in ("loss", "grad_norm", "val_loss"):
        assert place.column("broken", key) == place.column("whole", key)
    assert place.state("broken") == place.state("whole")


def losses_around_a_load(world):
    """With the first weights, with NaN in their place, and with the first again."""
    engine, batch = started(world, {"train.precision": "bf16", "train.kernels": "reference"})
    first, losses = [piece.data.clone() for piece in engine.pieces()], []
    for state in (first, [data * torch.nan for data in first], first):
        for piece, data in zip(engine.pieces(), state, strict=True):
            piece.data.copy_(data)
        engine.copy_master_to_params()
        losses.append(engine.forward_backward(batch).loss)
    return losses


def test_loaded_weights_reach_every_rank():
    for first, blank, loaded in run_ranks(2, losses_around_a_load, strict=True):
        assert np.isnan(blank) and loaded == first


def verify_with_no_scored_token(world, changes):
    def unscored(*arguments):
        batch = random_batch(*arguments)
        return dataclasses.replace(batch, scored=np.zeros_like(batch.tokens[:, 1:], bool))

    verify.random_batch = unscored
    config = small_config(**changes, **{"train.steps": 1, "model.moe.router_z_loss": 0.1})
    engine, _ = started(World(0, 1, world.device), SPARSE)
    assert engine.forward_backward(unscored(config, 1, range(7))).grad_norm > 0
    return verify.verify(config, world).failure


def test_gradients_of_the_auxiliary_losses_alone_do_not_change_with_the_layout():
    assert run_ranks(4, verify_with_no_scored_token, SPARSE | layout(ep=2, cp=2)) == [None] * 4


def orthogonalised_shapes(world, changes):
    shapes = []
    kernels.newton_schulz_ = lambda matrices, *_: shapes.extend(tuple(each.shape) for each in matrices)
    engine, batch = started(world, changes)
    Optimizer(engine).step(0.01, engine.forward_backward(batch).grad_norm, 1)
    return shapes


def test_each_expert_is_orthogonalised_once_and_whole():
    by_rank = run_ranks(4, orthogonalised_shapes, SPARSE | layout(ep=2, tp=2), strict=True)
    attention, expert = [(24, 24), (8, 24), (8, 24), (24, 24)], [(11, 24), (11, 24), (24, 11)]
    assert sorted(shape for shapes in by_rank for shape in shapes) == sorted(attention + 4 * expert)
    assert all(by_rank)
