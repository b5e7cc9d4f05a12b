"""`model.branch_conv`: a short residual convolution on each branch's output."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pretrain.convert.hf.families import to_transformers
from pretrain.data.batch import Batch
from pretrain.errors import UserError
from pretrain.model.cache import KeyValueCache
from pretrain.model.whole import LanguageModel
from tests.support import plain
from tests.support.configs import random_batch, small_config
from tests.support.layouts import assert_all_train_as_one_process, layout
from tests.support.parts import Formulas, draw_parts
from tests.support.runs import Workplace, told_once

CONV = {"model.branch_conv": 4}


def started(**changes):
    """With random taps, since at zero they do nothing."""
    engine, _ = plain.started(small_config(**CONV | {"model.init_std": 0.2} | changes))
    generator = torch.Generator().manual_seed(0)
    for shard in engine.shards:
        if shard.spec.kind == "conv":
            shard.master.normal_(0, 0.5, generator=generator)
    engine.copy_master_to_params()
    return engine


def test_it_starts_as_the_model_without_it():
    configs = small_config(), small_config(**CONV)
    batch = random_batch(configs[0], 1, range(7))
    assert len({plain.started(config)[0].forward_backward(batch).loss for config in configs}) == 1


@pytest.mark.parametrize("seed", [0, 2, 4])
def test_the_loss_and_gradients_are_those_of_torchs_conv1d(monkeypatch, seed):
    norm = Formulas.norm

    def norm_and_conv(formulas, name, x, *rest):
        y = norm(formulas, name, x, *rest)
        if not name.endswith("_post_norm"):  # which `Formulas` takes after every branch
            return y
        taps = formulas.w[name.replace("post_norm", "conv")]
        return y + F.conv1d(F.pad(y.T, (3, 0)), taps[:, None], groups=len(taps)).T

    monkeypatch.setattr(Formulas, "norm", norm_and_conv)
    engine = started(**draw_parts(seed) | {"train.global_batch": 2, "model.moe.balance_loss": 0.0})
    weights, batch = plain.leaves(engine), random_batch(engine.config, 1, range(2))
    rows = torch.from_numpy(batch.tokens)
    loss, later = sum(Formulas(engine.config.model, weights).losses(row) for row in rows) / 26
    assert engine.forward_backward(batch).loss == pytest.approx(loss.item(), rel=1e-10)
    found = plain.tensors(engine, "gradient"), plain.gradients(weights, loss + 0.3 * later)
    plain.assert_close(
        *({name: each[name] for name in each if ".balance" not in name} for each in found), 1e-8
    )


def test_a_packed_document_has_the_losses_that_it_has_alone():
    engine = started(**{"data.mask_documents": True})
    tokens = np.random.default_rng(0).integers(301, size=14)
    starts = np.array([[0] * 5 + [5] * 8, [0] * 8 + [8] * 5], np.int32)
    batch = Batch(0, 2, 0, np.stack([tokens, np.roll(tokens, -5)]), np.zeros(2, np.int64), starts)
    packed, alone = engine.score(batch).losses
    np.testing.assert_allclose(packed[5:], alone[:8], rtol=1e-10)


def test_a_cached_pass_gives_the_logits_of_a_full_one():
    engine, cache = started(), KeyValueCache()
    model = LanguageModel(engine.config, torch.float64)
    model.load_state_dict({piece.name: piece.data for piece in engine.pieces()})
    ids = torch.from_numpy(random_batch(engine.config, 1, range(2)).tokens)
    cached = [engine.logits(part, cache) for part in (ids[:, :2], *ids[:, 2:].split(1, 1))]
    torch.testing.assert_close(torch.stack(cached, 1), model(ids)[:, 1:], rtol=0, atol=1e-10)


LAYOUTS = {
    2: {
        "tp": layout(tp=2, sequence_chunks=2) | {"train.recompute": "full"},
        "tp on whole sequences": layout(tp=2, sequence=False),
        "cp": layout(cp=2) | {"train.recompute": "selective"},
        "zbv": layout(pp=2, pp_schedule="zbv"),
    },
    4: {
        "tp and cp": layout(tp=2, cp=2, shard="parameters"),
        "chunks shorter than the taps": layout(cp=4),
        "ulysses": layout(cp=2, cp_method="ulysses", ep=2) | {"model.moe.experts": 2},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", LAYOUTS)
def test_layouts_train_as_one_process(ranks):
    assert_all_train_as_one_process(ranks, LAYOUTS[ranks], CONV, {"train.steps": 2})


def test_transformers_has_no_such_model():
    with pytest.raises(UserError, match=r"model\.branch_conv"):
        to_transformers(small_config(**CONV).model)


def test_a_speedrun_that_began_without_it_goes_on_by_the_same_command(tmp_path):
    place, keys = Workplace(tmp_path), ("+experiment=speedrun", "model.layers=2")
    place.train("whole", *keys, "model.branch_conv=0", "train.steps=8")
    place.train("parts", *keys, "model.branch_conv=0", "train.stop_at=2")
    assert "model.branch_conv: 0 -> 4" in told_once(
        place.train("parts", *keys, "model.branch_conv=4", status=2)
    )
    place.train("parts", *keys)
    assert place.state("whole") == place.state("parts")
