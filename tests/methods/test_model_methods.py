"""Each method in the model against its formula."""

import math

import numpy as np
import pytest
import torch

from pretrain.arch.model import parameter_count
from pretrain.compose.arguments import compose_config
from pretrain.data.batch import Batch
from pretrain.data.loader import Loader, Origin
from pretrain.data.objectives import with_objective
from pretrain.errors import UserError
from pretrain.methods.elastic.module import draw_sub_model
from pretrain.model.cache import KeyValueCache
from pretrain.sharding.checks import check_layout
from tests.support import plain
from tests.support.configs import random_batch, small_config
from tests.support.data import corpus_of, data_config

BASE = {"model.init_std": 0.3, "train.global_batch": 3}


def our_step(config, step=1):
    engine, _ = plain.started(config)
    batch = random_batch(config, step, range(3))
    return engine, batch, engine.forward_backward(batch), plain.leaves(engine)


def test_training_and_evaluation_each_have_their_capacity_and_drops_are_counted():
    moe = {"experts": 4, "every": 3, "capacity": 0.5, "eval_capacity": 1.0}
    config = small_config(**BASE, **{"model.moe": moe})
    engine, batch, result, weights = our_step(config)
    loss, _, seen = plain.objective(weights, config, batch)
    assert result.loss == pytest.approx(loss)
    loads = seen["load", 2]  # [rows, experts]; each has ⌈0.5 · 2 · 13 / 4⌉ = 4 seats
    assert result.statistics["moe/2/dropped"] == pytest.approx((loads - 4).clamp(min=0).sum() / loads.sum())
    roomy = plain.objective(weights, config.replace({"model.moe.capacity": 1.0}), batch)[0]
    assert engine.score(batch).losses.mean() == pytest.approx(roomy)
    assert roomy != pytest.approx(loss)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_an_indifferent_router_has_the_entropy_of_a_fair_die(score):
    config = small_config(**BASE | {"model.moe": {"experts": 6, "score": score}, "model.init_std": 1e-6})
    assert our_step(config)[2].statistics["moe/0/entropy"] == pytest.approx(math.log(6))


def test_shared_layers_sum_their_gradients_and_keep_their_own_norms():
    config = small_config(**BASE, **{"model.share_layers": True, "model.moe.experts": 4})
    engine, batch, _, weights = our_step(config)
    shared = {name: weight for name, weight in weights.items() if ".attention." in name or ".moe." in name}
    assert len(shared) == 8 and sum(name.endswith("_norm") for name in weights) == 7
    copies = {
        name.replace(".0.", f".{layer}."): weight for name, weight in shared.items() for layer in (1, 2)
    }
    minimised = plain.objective(weights | copies, config, batch)[1]
    plain.assert_close(plain.tensors(engine, "gradient"), plain.gradients(weights, minimised))


def test_the_tape_follows_its_algorithm_a_token_at_a_time():
    tape = {"entries": 30, "reads": 6, "threshold": 2.0, "ponder_loss": 0.5}
    config = small_config(**BASE, **{"model.tape": tape})
    engine, batch, result, weights = our_step(config)
    bank_weight, norm, gate, up, down = (
        weights[f"layers.0.tape.{n}"] for n in ("bank", "norm", "gate", "up", "down")
    )
    lengths = []

    def read(token):
        bank, query = plain.norm(bank_weight, norm), plain.norm(token, norm)[:4]
        unused, halting, added, ponder = list(range(30)), 0, 0, 0
        lengths.append(0)
        while lengths[-1] < 6 and halting < 2:
            chosen = sorted(unused, key=lambda entry: -(bank[entry, :4] @ query).item())[:3]
            shares = (bank[chosen, :4] @ query / math.sqrt(4)).softmax(0)
            emitted = shares @ bank[chosen]
            added, ponder = added + plain.swiglu(emitted, gate, up, down), ponder + 1 - shares.square().sum()
            unused = [entry for entry in unused if entry not in chosen]
            halting, query = halting + shares.max().item(), (query + emitted[:4]) / 2
            lengths[-1] += 1
        return token + added, ponder

    def after_block(layer, x):
        if layer:
            return x, 0
        tokens, ponders = zip(*map(read, x), strict=True)
        return torch.stack(tokens), 0.5 * sum(ponders) / len(x)

    minimised = plain.objective(weights, config, batch, after_block)[1]
    plain.assert_close(plain.tensors(engine, "gradient"), plain.gradients(weights, minimised))
    assert result.statistics["tape/0/length"] == pytest.approx(np.mean(lengths))
    assert len(set(lengths)) > 1


def test_an_elastic_step_trains_exactly_the_drawn_sub_model():
    elastic = {"depth": 1.0, "width": 1.0, "sparsity": 1.0}
    moe = {"experts": 8, "top_k": 3, "normalize": False, "capacity": 1.0}
    config = small_config(**BASE, **{"model.elastic": elastic, "model.moe": moe})
    engine, batch, _, weights = our_step(config)
    layers, pool, top_k = draw_sub_model(config, 1)
    assert (layers, len(pool)) == (2, 4) and top_k < 3
    kept = {name: w[pool] if ".moe." in name else w for name, w in weights.items() if "layers.2." not in name}
    small = config.replace({"model.elastic": {}, "model.moe.experts": 4, "model.moe.top_k": top_k})
    plain.assert_close(
        plain.tensors(engine, "gradient"), plain.gradients(weights, plain.objective(kept, small, batch)[1])
    )
    assert engine.score(batch).losses.mean() == pytest.approx(plain.objective(weights, config, batch)[0])


def test_elastic_draws_come_at_their_rates():
    config = compose_config(["+experiment=elastic"])
    draws = [draw_sub_model(config, step) for step in range(3000)]
    rates = np.mean([(layers < 4, pool is not None, top_k < 2) for layers, pool, top_k in draws], 0)
    assert rates == pytest.approx([0.25, 0.2, 0.2], abs=0.025)


def test_dropout_waits_for_its_step():
    config = small_config(**BASE, **{"model.dropout": 0.2, "model.dropout_start": 3})
    for step in (2, 3):
        _, batch, result, weights = our_step(config, step)
        assert (result.loss == pytest.approx(plain.objective(weights, config, batch)[0])) == (step < 3)


def test_every_epoch_repeats_the_first_unique_tokens(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(100, dtype="<u2"))
    keys = {"tokenizer": None, "seq_len": 4, "unique_tokens": 21, "train.global_batch": 5}
    config = data_config(tmp_path, tmp_path / "ids.npy", **keys)
    loader = Loader(config, corpus_of(config), Origin(1, {}))
    for step in (1, 2, 3):
        assert sorted(loader.read(step).tokens[:, :-1].flat) == list(range(20))


def test_the_deep_and_the_wide_models_have_as_many_parameters():
    words = ["+experiment=deep_narrow", "model.vocab_size=1024"]
    models = [compose_config([*words, f"model=micro_{name}"]).model for name in ("deep", "square", "wide")]
    deep, *others = map(parameter_count, models)
    assert others == pytest.approx([deep, deep], rel=1e-3)
    assert [model.layers for model in models] == [12, 6, 2]


def test_smoothing_is_the_mean_cosine_and_spread_of_a_sequences_tokens():
    config = small_config(**BASE, **{"log.smoothing": True})
    _, batch, result, weights = our_step(config)
    hidden = plain.objective(weights, config, batch)[2]["hidden", 1]
    cosines = torch.cosine_similarity(hidden[:, :, None], hidden[:, None], dim=-1)
    assert result.statistics["smoothing/1/cosine"] == pytest.approx(cosines[:, ~torch.eye(13).bool()].mean())
    assert result.statistics["smoothing/1/spread"] == pytest.approx(hidden.std(1, correction=0).mean())


def counting_batch(rows, length, step=1):
    return Batch(step, rows, 0, np.tile(np.arange(length + 1), (rows, 1)), np.zeros(rows, np.int64))


@pytest.mark.parametrize("length", [8, 13, 600])
def test_ul2_rows_can_be_put_back_together_and_follow_the_mix(length):
    config = small_config(**{"train.objective": {"name": "ul2", "until": 5}, "model.vocab_size": 1032})
    batch, kinds = with_objective(config, counting_batch(1000, length)), []
    for tokens, scored in zip(batch.tokens.tolist(), batch.scored, strict=True):
        cue = scored.argmax()
        assert scored[cue:].all()
        if max(tokens) < 1000:
            assert tokens == list(range(length + 1))
            continue
        spans, restored = [], []
        for token in tokens[cue:]:
            spans += [[token]] if token >= 1000 else []
            spans[-1] += [token] if token < 1000 else []
        count, hidden = len(spans), sum(map(len, spans)) - len(spans)
        for token in tokens[:cue]:
            assert token < 1000 or spans[0][0] == token
            restored += [token] if token < 1000 else spans.pop(0)[1:]
        assert restored == list(range(length + 1 - 2 * count))
        kinds.append((hidden / count, hidden / len(restored)))
    assert len(kinds) == pytest.approx(500, abs=50)
    if length == 600:
        expected = [(3, 0.15), (8, 0.15), (3, 0.5), (8, 0.5), (64, 0.5)]
        assert [sum(kind == pytest.approx(e, rel=0.1) for kind in kinds) for e in expected] == pytest.approx(
            [100] * 5, abs=30
        )
    assert with_objective(config, counting_batch(2, length, step=6)).scored is None


def test_parity_scores_only_its_answer():
    batch = with_objective(small_config(**{"train.objective.name": "parity"}), counting_batch(200, 9))
    signs = batch.tokens[:, :-1] - 1
    assert set(signs.flat) == {-1, 0, 1}
    assert (batch.tokens[:, -1] - 3 == (signs == 1).sum(1) % 2).all()
    assert batch.scored.sum(0).tolist() == [0] * 8 + [200]


@pytest.mark.parametrize(
    "changes",
    [
        {"model.tape.entries": 64},
        {"model.moe": {"experts": 4, "capacity": 0.5, "shared_experts": 1}, "model.share_layers": True},
        {"model.moe.experts": 4, "model.elastic": {"depth": 1.0, "width": 1.0}, "log.smoothing": True},
    ],
)
def test_a_later_token_or_another_row_never_changes_an_earlier_prediction(changes):
    config = small_config(**BASE, **changes, **{"train.micro_batch": 3})
    engine, batch, *_ = our_step(config)
    before = engine.score(batch).losses[1]
    batch.tokens[[0, 2]] //= 2
    batch.tokens[1, 8:] //= 2
    after = engine.score(batch).losses[1]
    assert after[:7] == pytest.approx(before[:7], abs=1e-12)
    assert after[8:] != pytest.approx(before[8:], abs=1e-3)


def test_generating_a_token_at_a_time_gives_the_predictions_of_the_whole_sequence():
    methods = {"model.tape.entries": 64, "model.share_layers": True, "model.moe.experts": 4}
    config = small_config(**BASE, **methods)
    dropless, batch, *_ = our_step(config)
    engine, _ = plain.started(config.replace({"model.moe.capacity": 0.1}))  # which generation ignores
    tokens, cache = torch.tensor(batch.tokens), KeyValueCache()
    logits = torch.stack([engine.logits(token, cache) for token in tokens[:, :-1].split(1, 1)], -1)
    losses = torch.nn.functional.cross_entropy(logits, tokens[:, 1:], reduction="none")
    assert losses.numpy() == pytest.approx(dropless.score(batch).losses, abs=1e-10)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("+experiment=widenet parallel.pp=2", "model.share_layers"),
        ("optim.qk_clip=100 parallel.cp=2", "optim.qk_clip"),
        ("optim.qk_clip=100 model.qk_norm=true", "model.qk_norm"),
        ("optim=adamw optim.normuon=true", "optim.normuon"),
        ("optim.hyperball=true optim.cautious=true", "optim.cautious"),
        ("optim.cowclip=1 model.tie_embeddings=true", "model.tie_embeddings"),
        ("+experiment=elastic model.moe.experts=0", "model.elastic.width"),
        ("+experiment=adatape model.tape.entries=10", "model.tape.entries=50"),
    ],
)
def test_what_cannot_work_is_refused_by_name(words, named):
    with pytest.raises(UserError, match=named):
        check_layout(compose_config(words.split()), 2)
