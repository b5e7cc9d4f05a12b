"""Distillation's loss and gradients, against plain torch in float64, in one process and on each axis."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pretrain
from pretrain.arch.teacher import teacher_config
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.kernels.ops import head, losses
from pretrain.sharding.checks import layout_problem
from tests.support import plain
from tests.support.configs import random_batch, small_config
from tests.support.distill import taught_by
from tests.support.layouts import assert_all_train_as_one_process, layout
from tests.support.ranks import run_ranks

STUDENT = {
    "model.layers": 4,
    "model.init_std": 0.3,
    "data.mask_documents": True,
    "train.global_batch": 5,
    "train.z_loss": 0.01,
    "train.distill.weight": 0.7,
    "train.distill.temperature": 1.7,
}
SPARSE = {"moe": {"experts": 4, "top_k": 2}}
PADDED = taught_by(
    ids=140, vocab_size=333, logit_softcap=2.0, tie_embeddings=True
)  # tp's rank 1 compares none


def squared_error(logits, targets):
    return (logits.softmax(-1) - F.one_hot(targets, logits.shape[1])).square().sum(-1)


def plain_logits(weights, config, batch):
    model = config.model
    last = []

    def note(layer, x):
        last.extend([x] * (layer == model.layers - 1))
        return x, 0

    plain.objective(weights, config, batch, note)
    logits = plain.norm(torch.cat(last), weights["final_norm"]) @ weights.get("head", weights["embedding"]).T
    cap = model.logit_softcap
    return cap * (logits / cap).tanh() if cap else logits


def whole(pieces):
    return {piece.name.removeprefix("model."): piece.data.clone() for piece in pieces}


def masked_batch(config, rows):
    """Unscored tokens lie unevenly, so a mean of means would show."""
    scored = np.random.default_rng(0).random((config.train.global_batch, config.data.seq_len)) < 0.7
    return replace(random_batch(config, 1, rows), scored=scored[rows.start : rows.stop])


def expected(config):
    """The cross-entropy, the divergence and all gradients, from the formula."""
    config = config.replace({"parallel": {}})
    engine = Engine(config, World(0, 1, torch.device("cpu")))
    engine.initialize()
    weights = {name: tensor.requires_grad_() for name, tensor in whole(engine.pieces()).items()}
    batch = masked_batch(config, range(config.train.global_batch))
    scored = torch.tensor(batch.scored).flatten()
    targets = torch.tensor(batch.tokens)[:, 1:].flatten()[scored]
    logits = plain_logits(weights, config, batch)[scored]
    teacher = plain_logits(whole(engine.teacher.pieces()), teacher_config(config), batch)[scored]

    distill = config.train.distill
    soft = [
        (each[:, : distill.resolved.ids] / distill.temperature).log_softmax(-1) for each in (logits, teacher)
    ]
    divergence = F.kl_div(*soft, log_target=True, reduction="batchmean")
    cross_entropy = F.cross_entropy(logits, targets)
    hard = squared_error(logits, targets).mean() if config.train.loss == "squared" else cross_entropy
    loss = (1 - distill.weight) * hard + distill.weight * distill.temperature**2 * divergence
    loss = loss + config.train.z_loss * logits.logsumexp(-1).square().mean()
    return cross_entropy.item(), divergence.item(), plain.gradients(weights, loss)


def assert_matches_plain_torch(world, changes):
    config = small_config(**STUDENT | taught_by() | changes)
    assert layout_problem(config, world.size) is None
    cross_entropy, divergence, gradients = expected(config)
    engine = Engine(config, world)
    engine.initialize()
    batch = masked_batch(config, engine.rows(config.train.global_batch))
    first = engine.forward_backward(batch)
    assert first.redone == (config.parallel.expert_buffer == 1)  # the teacher's tokens overflow even shares
    result = engine.forward_backward(batch)  # which finds the teacher gathered or freed, and buffers grown
    assert (result.loss, result.statistics, result.redone) == (first.loss, first.statistics, False)
    assert result.loss == pytest.approx(cross_entropy, rel=1e-12)
    assert result.statistics["distill_loss"] == pytest.approx(divergence, rel=1e-11)
    assert divergence > 0.01
    for shard in engine.shards:
        for name, box, gradient, _ in shard.pieces(shard.spec.name, shard.gradient):
            part = gradients[name][tuple(map(slice, box.start, box.stop))]
            torch.testing.assert_close(gradient, part, rtol=1e-10, atol=1e-12, msg=f"{name} with {changes}")


def all_match_plain_torch(world, cases):
    pretrain.register_loss("squared")(squared_error)
    with pytest.MonkeyPatch.context() as patch:  # several chunks, each of several parts
        patch.setitem(head.CHUNK_TOKENS, "cpu", 22)
        patch.setattr(head, "WANTS_PADDING", {"cpu"})
        patch.setitem(losses.PART_ELEMENTS, "cpu", 5 * 301)
        for changes in cases:
            assert_matches_plain_torch(world, changes)


@pytest.mark.parametrize("seed", range(6))
def test_one_process_matches_plain_torch(place, seed):
    choose = random.Random(seed).choice
    changes = [taught_by(), PADDED, taught_by(**SPARSE, window=4, qk_norm=True)][seed % 3] | {
        "train.kernels": "reference" if seed == 4 else "auto",
        "train.loss": "squared" if seed in (1, 5) else "cross_entropy",
        "train.distill.weight": [0.3, 0.6, 1.0, 0.0, 0.5, 0.9][seed],
        "train.distill.temperature": choose([0.5, 1.0, 3.0]),
        "model.logit_softcap": choose([None, 3.0]),
        "model.tie_embeddings": choose([False, True]),
        "model.freeze": choose([[], ["embedding", "layers.0.*"]]),
    }
    all_match_plain_torch(World.alone(), [changes])


def test_each_axis_matches_plain_torch():
    cases = [
        layout(),
        layout(shard="parameters") | PADDED,
        layout(tp=2) | {"model.logit_softcap": 3.0},
        layout(tp=2, sequence=False) | PADDED,
        layout(tp=2) | PADDED | {"train.loss": "squared"},
        layout(cp=2),
        layout(pp=2) | PADDED,
        layout(pp=2, pp_schedule="zbv"),
        layout(ep=2, expert_buffer=1.0) | taught_by(**SPARSE),  # only the teacher has experts
    ]
    run_ranks(2, all_match_plain_torch, cases, strict=True)


@pytest.mark.slow
def test_axes_together_match_plain_torch():
    cases = [
        layout(tp=2, pp=2, interleave=2, sequence_chunks=2) | PADDED,
        layout(pp=2, pp_schedule="zero_bubble", shard="parameters") | PADDED,
        layout(pp=4) | {"model.freeze": ["embedding", "layers.[01].*"]},
        layout(cp=2, cp_method="ulysses", shard="parameters", shard_size=2) | {"train.recompute": "full"},
    ]
    run_ranks(4, all_match_plain_torch, cases, strict=True)


@pytest.mark.slow
def test_other_architectures_train_as_one_process():
    scalars = taught_by(
        residual_scalars=True, value_embeddings_every=2, sparse_attention={"block": 3, "top_k": 1}
    )
    cases = {
        "streams": layout(pp=2) | scalars | {"model.mtp": True},
        "latent": layout(tp=2)
        | taught_by(attention=["mla", "gqa"], rope_dim=2, kv_heads=4, window=[4, None], local_rope_theta=9.0),
        "experts": layout(ep=2, expert_buffer=1.2) | taught_by(**SPARSE) | {"model.moe.experts": 6},
        "hybrid": layout(cp=2) | taught_by(attention=["gdn", "mamba2", "conv", "gqa"]),
    }
    assert_all_train_as_one_process(2, cases, {"train.steps": 2})


@pytest.mark.parametrize("precision", ["fp64", "fp32", "bf16"])
def test_a_student_that_equals_its_teacher_has_no_divergence_and_learns_nothing(precision):
    config = small_config(
        **{"model.init_std": 0.3, "train.precision": precision, "train.distill.weight": 1.0}
    )
    config = config.replace(taught_by(base=config.model.model_dump(mode="json")))
    engine = Engine(config, World.alone())
    engine.initialize()
    batch = random_batch(config, 1, range(7))
    assert engine.forward_backward(batch).statistics["distill_loss"] > 0.1

    weights = {piece.name: piece.data for piece in engine.pieces()}
    for piece in engine.teacher.pieces():
        piece.data.copy_(weights[piece.name])
    engine.teacher.weights_written()
    result = engine.forward_backward(batch)
    assert result.statistics["distill_loss"] == 0
    assert result.grad_norm == 0


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize(
    ("keys", "rows"),
    [(taught_by(vocab_size=128256), 256), ({"train.loss": "squared"}, 512), ({}, 512)],
    ids=["teacher", "plugin", "plain"],
)
def test_a_micro_batchs_logits_never_exist(place, monkeypatch, keys, rows):
    monkeypatch.setitem(head.CHUNK_TOKENS, "meta", head.CHUNK_TOKENS["cpu"])
    pretrain.register_loss("squared")(squared_error)
    sizes = {"model.vocab_size": 128256, "model.layers": 1, "data.seq_len": 1024, "train.global_batch": 2}
    config = small_config(**sizes | keys | {"train.precision": "fp32"})
    engine = Engine(config, World(0, 1, torch.device("meta")))
    with LargestTensor() as largest:
        engine.accumulate(random_batch(config, 1, range(2)))
    assert largest.elements == rows * 128256
