"""Gated DeltaNet, KDA, Mamba-2 and the gated convolution, as layers of a model."""

import random

import torch

from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.model.cache import KeyValueCache
from pretrain.model.whole import LanguageModel
from tests.support.configs import small_config
from tests.support.layouts import assert_all_train_as_one_process, layout

ALL = {
    "model.attention": ["gdn", "kda", "mamba2", "conv", "gqa"],
    "model.layers": 5,
    "model.init_std": 0.3,
    "model.gdn": {"key_heads": 3, "key_dim": 3, "value_dim": 5, "negative_eigenvalues": True},
    "model.mamba2": {"heads": 6, "groups": 3, "state_dim": 7, "bias": True, "max_step": 0.1},
    "model.conv.bias": True,
}


def started(**changes):
    engine = Engine(small_config(**ALL | changes), World.alone())
    engine.initialize()
    model = LanguageModel(engine.config, torch.float64)
    model.load_state_dict({piece.name: piece.data for piece in engine.pieces()})
    return engine, model


def test_a_cached_pass_gives_the_logits_of_a_full_one():
    """Rows of different lengths, one with no prompt, one that is refilled, and one that is dropped."""
    engine, model = started()
    draw = random.Random(0)
    rows = [[draw.randrange(301) for _ in range(length)] for length in (70, 0, 2)]
    cache = KeyValueCache()
    for row, prompt in enumerate(rows):
        cache.refill(row, list(prompt))
    for step in range(6):
        if step == 2:
            rows[0] = [7, 8, 9, 10, 11]
            cache.refill(0, list(rows[0]))
        if step == 4:
            rows = [rows[0], rows[2]]
            cache.keep([0, 2])
        for row in rows:
            row.append(draw.randrange(301))
        cached = engine.logits(torch.tensor([row[-1:] for row in rows]), cache)
        full = torch.stack([model(torch.tensor([row]))[0, -1] for row in rows])
        torch.testing.assert_close(cached, full, rtol=0, atol=1e-10)


def test_two_ranks_train_as_one_process():
    cases = {"tp": layout(tp=2), "cp": layout(cp=2), "ulysses": layout(cp=2, cp_method="ulysses")}
    assert_all_train_as_one_process(2, cases, ALL)
