"""A plugin's loss, on chunks of logits."""

import pytest
import torch
import torch.nn.functional as F

import pretrain
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.errors import UserError
from pretrain.model.whole import LanguageModel
from pretrain.verify.compare import verify
from tests.support.configs import random_batch, small_config
from tests.support.layouts import layout
from tests.support.ranks import run_ranks

FOCAL = {"train.loss": "focal", "train.z_loss": 0.1, "model.logit_softcap": 3.0, "model.init_std": 0.3}


def focal(logits, targets):
    nll = F.cross_entropy(logits, targets, reduction="none")
    return (1 - (-nll).exp()) ** 2 * nll + 0.1 * logits.mean(-1)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_its_gradients_are_those_of_plain_torch_and_the_metric_is_cross_entropy(monkeypatch, kernels):
    monkeypatch.setitem(pretrain.kernels.ops.losses.PART_ELEMENTS, "cpu", 5 * 301)
    monkeypatch.setitem(pretrain.kernels.ops.head.CHUNK_TOKENS, "cpu", 12)
    pretrain.register_loss("focal")(focal)
    engine = Engine(small_config(**FOCAL | {"train.kernels": kernels}), World.alone())
    engine.initialize()
    model = LanguageModel(engine.config, torch.float64)
    model.load_state_dict({piece.name: piece.data for piece in engine.pieces()})

    batch = random_batch(engine.config, 1, range(7))
    ids = torch.from_numpy(batch.tokens)
    logits = model(ids[:, :-1]).flatten(0, 1)
    targets = ids[:, 1:].flatten()
    (focal(logits, targets) + 0.1 * logits.logsumexp(-1).square()).mean().backward()
    assert engine.forward_backward(batch).loss == pytest.approx(F.cross_entropy(logits, targets).item())
    assert engine.score(batch).losses.mean() == pytest.approx(F.cross_entropy(logits, targets).item())
    expected = {name: weight.grad.flatten() for name, weight in model.named_parameters()}
    torch.testing.assert_close(
        {f"model.{shard.spec.name}": shard.gradient for shard in engine.shards}, expected
    )


def verify_focal(world):
    pretrain.register_loss("focal")(focal)
    layouts = [layout(tp=2) | {"model.mtp": True}, layout(cp=2), layout(pp=2), {}]
    return [verify(small_config(**FOCAL | keys), world).failure for keys in layouts]


def test_it_trains_as_one_process_on_each_axis():
    assert run_ranks(2, verify_focal)[0] == [None] * 4


def test_a_loss_must_give_a_value_for_each_token():
    pretrain.register_loss("focal")(lambda logits, targets: F.cross_entropy(logits, targets))
    with pytest.raises(UserError, match="one value for each token"):
        Engine(small_config(**FOCAL), World.alone())
