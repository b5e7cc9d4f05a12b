"""`model.init_from` with more layers, or with some of the source's."""

import json
import re
import shlex

import numpy as np
import pytest
import torch

import pretrain
from pretrain.comm.world import World
from pretrain.convert.init_from import load_weights, open_source, resolve_init_from
from pretrain.data.batch import Batch
from pretrain.engine.engine import Engine
from pretrain.errors import UserError
from pretrain.evaluate.loss import own_rows
from pretrain.optim.optimizer import Optimizer
from tests.support import plain
from tests.support.checkpoints import assemble, saved
from tests.support.configs import as_preset, random_batch, slow_but, small_config
from tests.support.layouts import layout
from tests.support.parts import draw_parts
from tests.support.plugins import EXAMPLES, place
from tests.support.pretrained import tiny_model
from tests.support.ranks import run_ranks
from tests.support.runs import call, told_once

__all__ = ["place"]

TOKENS = np.random.default_rng(0).integers(301, size=(3, 14))


def resolved(source, **keys):
    return resolve_init_from(as_preset().replace({"model.init_from": str(source)} | keys))


def started(source, world=None, **keys):
    config = resolved(source, **keys)
    engine = Engine(config, world or World.alone())
    engine.initialize()
    load_weights(str(source), config.model, engine.pieces(), engine.world)
    engine.copy_master_to_params()
    return engine


def losses(engine):
    return engine.score(own_rows(engine, Batch(0, 3, 0, TOKENS, np.zeros(3, np.int64)))).losses


def assert_new_layers_learn(engine, layers):
    """After two steps with no decay, every tensor of theirs has moved."""
    optimizer, before = Optimizer(engine), plain.tensors(engine)
    for step in (1, 2):
        optimizer.step(
            0.01, engine.forward_backward(random_batch(engine.config, step, range(7))).grad_norm, step
        )
    new = [name for name in before if name.startswith(tuple(f"layers.{layer}." for layer in layers))]
    after = plain.tensors(engine)
    assert new and not [
        name for name in new if torch.equal(before[name], after[name]) and "balance" not in name
    ]


@pytest.mark.parametrize("seed", slow_but(range(10), 1, 3, 4, 8))
def test_drawn_models_start_at_the_sources_losses_and_their_new_layers_learn(tmp_path, seed):
    source = saved(tmp_path, small_config(**draw_parts(seed)))
    grown = started(source, **{"model.layers": 9 if seed % 2 == 0 else 5, "optim.weight_decay": 0.0})
    np.testing.assert_allclose(losses(grown), losses(started(source)), rtol=1e-12)
    assert_new_layers_learn(grown, range(3, grown.config.model.layers))


PATTERNS = {
    "windows": {"model.window": [3, 0, 5]},
    "placements": {"model.norm_placement": ["pre", "post"], "model.zero_centered_norm": True},
    "absent layers": {"model.feed_forward": ["none", "moe", "mlp"], "model.moe.experts": 3},
    "sparse": {"model.moe": {"experts": 3, "dense_layers": 1, "shared_experts": 1}},
    "periods": {"model.nope_every": 3, "model.value_embeddings_every": 3, "model.residual_scalars": True},
    "hybrid": {"model.attention": ["gdn", "gqa", "mamba2"]},
    "more hybrids": {"model.attention": ["kda", "conv"]},
    "branch convolutions": {"model.branch_conv": 3},
    "tape": {"model.tape": {"entries": 8, "reads": 2}},
    "shared post-norm": {"model.share_layers": True, "model.norm_placement": "sandwich"},
}


@pytest.mark.parametrize("name", PATTERNS)
def test_new_layers_may_go_between_the_old_ones(tmp_path, name):
    source = saved(tmp_path, small_config(**PATTERNS[name]))
    grown = started(source, **{"model.init_layers": [0, 0, 1, 1, 2], "optim.weight_decay": 0.0})
    assert grown.config.model.layers == 5
    np.testing.assert_allclose(losses(grown), losses(started(source)), rtol=1e-12)
    assert_new_layers_learn(grown, [1, 3])


@pytest.mark.parametrize(
    "pattern",
    [
        {"model.attention": ["gqa", "gdn"], "model.kv_heads": 6},  # the matrices of the two have one shape
        {"model.feed_forward": ["mlp", "none"], "model.window": [0, 2]},
    ],
)
def test_the_block_of_multi_token_prediction_keeps_its_kind(tmp_path, pattern):
    source = saved(tmp_path, small_config(**pattern | {"model.mtp": True}))
    shallow = started(source)
    batch = random_batch(shallow.config, 1, range(7))
    wanted = shallow.forward_backward(batch).statistics["mtp/3/loss"]
    for keys in {"model.layers": 4}, {"model.init_layers": [0, 1, 1, 2]}:
        deep = started(source, **keys)
        assert deep.forward_backward(batch).statistics["mtp/4/loss"] == pytest.approx(wanted)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "olmo2", "gpt2", "qwen3_moe"])
def test_a_transformers_model_grows_and_keeps_its_logits(tmp_path, family):
    theirs = tiny_model(family)
    theirs.save_pretrained(tmp_path)
    with torch.no_grad():
        logits = theirs(torch.tensor(TOKENS[:, :-1])).logits
    wanted = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(TOKENS[:, 1:]), reduction="none")
    np.testing.assert_allclose(losses(started(tmp_path, **{"model.layers": 5})), wanted, atol=1e-4)


def test_growth_goes_with_upcycling_and_more_ids(tmp_path):
    source = saved(tmp_path, small_config())
    keys = {"model.moe.experts": 3, "model.vocab_size": 305}
    grown = started(source, **keys | {"model.layers": 4})
    np.testing.assert_allclose(losses(grown), losses(started(source, **keys)), rtol=1e-12)


def _on_layouts(world, source, layouts):
    return [losses(started(source, world, **keys | {"model.layers": 4})) for keys in layouts]


@pytest.mark.slow
def test_every_layout_starts_at_the_sources_losses(tmp_path):
    keys = {"model.moe": {"experts": 4, "every": 2}, "model.norm_placement": ["pre", "pre", "sandwich"]}
    source = saved(tmp_path, small_config(**keys | {"model.output_bias": True}))
    layouts = [layout(shard="parameters"), layout(tp=2), layout(cp=2), layout(pp=2), layout(ep=2)]
    wanted = losses(started(source))
    for found in run_ranks(2, _on_layouts, source, layouts)[0]:
        np.testing.assert_allclose(found, wanted, rtol=1e-10)


def test_a_student_has_the_chosen_layers_as_they_were(tmp_path):
    keys = {"model.layers": 4, "model.window": [3, 0], "model.moe": {"experts": 3, "dense_layers": 2}}
    source = saved(tmp_path, small_config(**keys | {"model.mtp": True, "model.base_layers": 2}))
    student = started(source, **{"model.init_layers": [1, 2]})
    model, theirs = student.config.model, assemble(source)
    assert (model.window_of(0), model.window_of(1), model.sparse_layers, model.branch_scale) == (
        None,
        3,
        [1],
        0.5,
    )
    for name, weight in plain.tensors(student).items():
        origin = re.sub(r"layers\.(\d)", lambda match: f"layers.{[1, 2, 4][int(match[1])]}", name)
        assert np.array_equal(weight, theirs[f"model.{origin}"]), name
    dense = saved(tmp_path / "b", small_config(**keys))
    assert not started(dense, **{"model.init_layers": [1, 0]}).config.model.moe.experts


REFUSALS = [
    ({}, {"model.layers": 2}, r"use model.layers=3. For a smaller .* 'model.init_layers=\[0,2\]'"),
    ({}, {"model.init_layers": [0, 3]}, "Its layers are 0 to 2"),
    ({}, {"model.init_layers": [0, 1], "model.layers": 3}, "use model.layers=2"),
    ({"model.nope_every": 2}, {"model.init_layers": [1, 0]}, "pattern that model.nope_every has"),
    ({"model.moe": {"experts": 2, "every": 2}, "model.mtp": True}, {"model.layers": 4}, "Use model.layers=5"),
    ({"model.value_embeddings_every": 4}, {"model.layers": 4}, "value_embedding, .* Use model.layers=3"),
    ({"model.base_layers": 3}, {"model.layers": 6, "model.base_layers": 3}, "use model.base_layers=6.0"),
    ({"model.share_layers": True}, {"model.layers": 4}, "model.share_layers .* Use model.layers=3"),
    ({"model.hold_zeros": True}, {"model.layers": 4}, "Use model.hold_zeros=false"),
    ({}, {"model.init_layers": [0, 0], "optim.hyperball": True}, "Use optim.hyperball=false"),
]


@pytest.mark.parametrize(("trained", "asked", "message"), REFUSALS)
def test_what_cannot_be_right_is_refused_by_name(tmp_path, trained, asked, message):
    with pytest.raises(UserError, match=message):
        resolved(saved(tmp_path, small_config(**trained)), **asked)


def test_a_plugins_layer_is_refused(place):
    gated = (f"plugins={EXAMPLES / 'gated_attention.py'}", "model.attention=gated")
    place.train("a", *gated, "train.steps=1")
    refusal = told_once(place.train("b", *gated, "model.init_from=a", "model.layers=2", status=2))
    assert "model.attention=gated. Use model.layers=1." in refusal

    mixed = (gated[0], "model.attention=[gated,gqa]")
    place.train("c", *mixed, "model.layers=2", "train.steps=1")
    place.train("d", gated[0], "model.init_from=c", "model.layers=3", "model.init_layers=[0,1,1]")


def test_a_grown_run_resumes_and_is_then_a_model_like_any_other(place):
    place.train("a", "model.layers=2", "train.steps=2")
    keys = ("model.init_from=a", "model.layers=3", "model.init_layers=[1,0,0]")
    assert "Layers [2] are new" in place.train("whole", *keys).stderr
    place.train("parts", *keys, "train.stop_at=3")
    place.train("parts", *keys)
    assert place.state("whole") == place.state("parts")

    # None of these may apply the list again, to the grown run's own layers.
    weights = pretrain.load_model("whole").state_dict()
    call("train", "--resume", "whole", "run.dir=next", "model.init_from=whole", "optim.lr=0", "train.steps=1")
    plain.assert_close(pretrain.load_model("next").state_dict(), weights, 0)
    assert open_source("next").config.model.init_layers is None
    call("export", "whole", "--out", "out", "--dtype", "float32")
    scores = [
        json.loads(call("eval", name, f"data.validation={place.text}", "--json").stdout)["loss"]
        for name in ("whole", "out")
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-2)
    assert "use model.layers=3" in told_once(call("generate", "whole", "model.layers=4", status=2))
    advice = told_once(place.train("c", "model.init_from=whole", "model.layers=2", status=2))
    place.train("c", "model.init_from=whole", "model.layers=2", "train.steps=1", shlex.split(advice)[-1])
