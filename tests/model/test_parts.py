"""The parts of today's architectures, in drawn combinations."""

import dataclasses
import random

import numpy as np
import pytest
import torch

from pretrain.arch.fp8 import fp8_specs
from pretrain.arch.model import model_specs
from pretrain.arch.rope import rotation
from pretrain.arch.specs import matrix_shape
from pretrain.arch.traits import differing_traits
from pretrain.convert.init_from import open_source
from pretrain.errors import UserError
from pretrain.evaluate.generate import Sampling, generate
from pretrain.model.cache import KeyValueCache
from pretrain.model.whole import LanguageModel
from pretrain.sharding.checks import working_layouts
from pretrain.verify.shrink import shrink
from tests.support import plain
from tests.support.checkpoints import command, saved
from tests.support.configs import random_batch, slow_but, small_config
from tests.support.layouts import assert_trains_as_one_process
from tests.support.parts import Formulas, draw_parts

MLA = {"model.attention": "mla", "model.kv_heads": 6, "model.rope_dim": 2, "model.mla.kv_rank": 7}
LONGROPE = {
    "rope_type": "longrope",
    "factor": 4.0,
    "original_max_position_embeddings": 8,
    "short_factor": [1.0, 1.5],
    "long_factor": [3.0, 7.0],
}


def started(changes):
    """With every tensor random: a bias of 0 or a gain of 1 would hide a fault."""
    engine, _ = plain.started(small_config(**changes))
    generator = torch.Generator().manual_seed(0)
    for shard in engine.shards:
        shard.master.add_(0.2 * torch.randn(shard.master.shape, generator=generator))
    engine.copy_master_to_params()
    return engine


def whole_model(engine):
    model = LanguageModel(engine.config, torch.float64)
    model.load_state_dict({piece.name: piece.data for piece in engine.pieces()})
    return model


@pytest.mark.parametrize("seed", range(18))
def test_the_loss_and_gradients_follow_the_formulas(seed):
    kernels = {"train.kernels": ["auto", "reference"][seed % 2], "model.moe.balance_loss": 0.0}
    engine = started(draw_parts(seed) | kernels | {"train.global_batch": 2})
    weights, batch = plain.leaves(engine), random_batch(engine.config, 1, range(2))
    ids = torch.from_numpy(batch.tokens)
    loss, later = sum(Formulas(engine.config.model, weights).losses(row) for row in ids) / 26
    result = engine.forward_backward(batch)
    assert result.loss == pytest.approx(loss.item(), rel=1e-10)
    assert result.statistics.get("mtp/3/loss", 0) == pytest.approx(later.item() * 26 / 24, rel=1e-10)
    found = plain.tensors(engine, "gradient"), plain.gradients(weights, loss + 0.3 * later)
    plain.assert_close(
        *({name: each[name] for name in each if ".balance" not in name} for each in found), 1e-8
    )


@pytest.mark.parametrize("seed", range(18))
def test_no_logit_depends_on_a_later_token_and_the_cache_changes_none(seed):
    engine = started(draw_parts(seed))
    model, ids = (
        whole_model(engine),
        torch.from_numpy(random_batch(engine.config, 1, range(2)).tokens[:, :-1]),
    )
    logits, changed = model(ids), model(torch.cat([ids[:, :8], ids[:, 8:] // 2], 1))
    torch.testing.assert_close(changed[:, :8], logits[:, :8], rtol=0, atol=1e-11)
    assert not torch.allclose(changed[:, 8:], logits[:, 8:], atol=1e-3)
    cache = KeyValueCache()
    cached = [engine.logits(part, cache) for part in (ids[:, :3], *ids[:, 3:].split(1, 1))]
    torch.testing.assert_close(torch.stack(cached, 1), logits[:, 2:], rtol=0, atol=1e-10)


@pytest.mark.parametrize("seed", slow_but(range(12), 0, 4))
def test_drawn_parts_on_a_drawn_layout_train_as_one_process(seed):
    choose, ranks = random.Random(f"layout {seed}").choice, 2 if seed in (0, 4) else 3 if seed == 3 else 4
    parts = draw_parts(seed) | {"train.steps": 2}
    axis = ["tp", "cp", "ep", "tp", "tp", "pp"][seed % 6]  # so that every one has its turn
    layouts = [each.parallel for each in working_layouts(small_config(**parts), ranks)]
    layout = choose([each for each in layouts if getattr(each, axis) > 1]).model_dump()
    layout |= {"sequence": seed % 4 != 3, "shard": choose([layout["shard"], "parameters"])}
    options = {"train.recompute": choose(["none", "selective", "full"]), "optim.split_heads": seed % 2 == 0}
    assert_trains_as_one_process(ranks, parts, options, {"parallel": layout, "optim.eps": 1e-5})


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"pp": 3}, {"pp": 2, "interleave": 2}, {"shard": "parameters"}], ids=str)
def test_multi_token_prediction_shares_the_tables_between_stages(layout):
    changes = {"model.mtp": True, "model.tie_embeddings": "interleave" in layout, "train.steps": 2}
    assert_trains_as_one_process(layout.get("pp", 2), changes, {"parallel": layout})


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear"},
        {"rope_type": "yarn", "truncate": False},
        {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7},
        {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [3.0, 5.0, 7.0, 9.0]},
    ],
    ids=lambda scaling: "-".join(scaling),
)
@pytest.mark.parametrize("length", [256, 257])
@pytest.mark.slow
def test_the_angles_are_transformers(scaling, length):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = scaling | {"factor": 4.0, "original_max_position_embeddings": 256}
    keys = {"head_dim": 16, "rope_dim": 8, "rope_theta": 100.0, "rope_scaling": scaling}
    cos, sin = rotation(small_config(model=keys).model, np.arange(length)).values()
    rope = scaling | {"rope_theta": 100.0, "partial_rotary_factor": 0.5}
    theirs = LlamaConfig(head_dim=16, max_position_embeddings=1024, rope_parameters=rope)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](theirs, seq_len=length)
    np.testing.assert_allclose(cos[1] + 1j * sin[1], magnitude * np.exp(1j * frequencies.numpy()), rtol=1e-6)


def test_generation_starts_its_cache_anew_where_longrope_changes_its_angles():
    engine = started({"model.rope_scaling": LONGROPE, "model.init_std": 0.5})
    model, ids = whole_model(engine), [5, 6, 7, 8, 9]
    (generated,) = generate(engine, [list(ids)], Sampling(12), lambda tokens: False)
    for _ in range(12):
        ids.append(model(torch.tensor([ids]))[0, -1].argmax().item())
    assert generated == ids[5:]


def test_generation_stops_at_the_end_of_the_learned_positions():
    with pytest.raises(UserError, match=r"14 tokens is longer than model\.learned_positions=13"):
        generate(started({"model.learned_positions": 13}), [[1] * 12], Sampling(3), lambda tokens: False)


def test_multi_token_prediction_never_reaches_across_documents():
    engine = started({"model.mtp": True, "data.mask_documents": True, "train.global_batch": 1})
    batch = random_batch(engine.config, 1, range(1))

    def summed_loss(tokens, starts, targets):
        own = dataclasses.replace(batch, tokens=tokens, document_starts=np.array([starts], np.int32))
        return engine.forward_backward(own).statistics["mtp/3/loss"] * targets

    apart = summed_loss(batch.tokens[:, :6], [0] * 5, 4) + summed_loss(batch.tokens[:, 5:], [0] * 8, 7)
    assert summed_loss(batch.tokens, [0] * 5 + [5] * 8, 11) == pytest.approx(apart, rel=1e-10)


def test_export_leaves_out_the_block_of_multi_token_prediction(tmp_path, capsys):
    path = saved(tmp_path / "run", small_config(**{"model.mtp": True}))
    assert command(capsys, "export", path, "--out", tmp_path / "out")["architecture"] == "LlamaForCausalLM"
    assert len(open_source(str(tmp_path / "out")).shapes) == len(model_specs(small_config().model))


def test_gains_start_at_one_and_biases_at_zero_and_neither_decays():
    changes = {"norm": "layer", "zero_centered_norm": True, "moe": {"experts": 2, "expert_bias": True}}
    engine, optimizer = plain.started(
        small_config(**{f"model.{key}": value for key, value in changes.items()})
    )
    weights = plain.tensors(engine)
    vectors = [name for name in weights if name.endswith(("norm", "bias"))]
    assert "layers.0.moe.experts.up_bias" in vectors
    assert not any(weights[name].any() for name in vectors)
    assert {state.shard.spec.name for state in optimizer._states if not state.weight_decay} == set(vectors)


def test_muon_takes_the_latents_whole_and_their_heads_apart():
    config = small_config(
        **MLA | {"model.mla.query_rank": 9, "model.mla.value_dim": 3, "optim.split_heads": True}
    )
    shapes = {
        name.removeprefix("layers.0.attention."): matrix_shape(spec, config)
        for name, spec in model_specs(config.model).items()
        if name.startswith("layers.0.attention.") and spec.rule(config) == "muon"
    }
    whole = {"query_down": (9, 24), "kv_down": (9, 24), "output": (24, 18)}
    assert shapes == whole | {"query": (4, 9), "key": (2, 7), "value": (3, 7)}


@pytest.mark.parametrize("seed", [0, 1])
def test_fp8_stays_near_bf16(seed):
    wide = {
        "dim": 128,
        "layers": 1,
        "head_dim": 64,
        "heads": 4,
        "kv_heads": 4,
        "ffn_dim": 128,
        "init_std": 0.05,
    }
    wide |= {"moe": {}, "mlp_bias": True, "output_bias": True, "attention_gate": True}
    wide |= {"mla": {"kv_rank": 128, "query_rank": 128}, "rope_dim": 16}
    changes = draw_parts(seed) | {f"model.{key}": value for key, value in wide.items()}
    found = []
    for precision in ("bf16", "fp8"):
        engine, _ = plain.started(small_config(**changes | {"train.precision": precision}))
        engine.forward_backward(random_batch(engine.config, 1, range(7)))
        found.append(torch.cat([shard.gradient for shard in engine.shards]))
    assert set(fp8_specs(engine.config)) == {
        n for n, spec in engine.plan.specs.items() if spec.kind == "matrix"
    }
    assert 0 < (found[1] - found[0]).norm() / found[0].norm() < 0.2


@pytest.mark.parametrize("seed", range(9))
def test_a_large_model_shrinks_with_all_its_parts(seed):
    large = {"dim": 512, "layers": 12, "head_dim": 96, "rope_dim": 32, "mla.kv_rank": 128}
    large |= {"moe.experts": 96, "moe.groups": 8, "moe.top_groups": 2, "moe.dense_layers": 3}
    large |= {"feed_forward": ["none", "mlp", "mlp"]} if seed % 4 == 0 else {}
    config = small_config(**draw_parts(seed) | {f"model.{key}": value for key, value in large.items()})
    small = shrink(config, 1).model

    def kinds(model):
        return {name.split(".", 2)[-1] for name in model_specs(model)}

    assert kinds(small) == kinds(config.model)
    assert (small.head_size, small.rope_dim, small.moe.experts) == (16, 4, 16)
    assert small.layers == (3 if small.feed_forward == "mlp" else 6)


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({"feed_forward": ["none", "mlp"], "moe.experts": 2}, "A AE A"),
        ({"feed_forward": ["mlp", "moe", "none"], "moe.experts": 2}, "AF AE A"),
        ({"attention": ["none", "gqa"], "moe.experts": 2, "moe.dense_layers": 2}, "F AF E"),
    ],
)
def test_lists_choose_each_blocks_layers(changes, layers):
    specs = model_specs(small_config(**{f"model.{key}": value for key, value in changes.items()}).model)
    marks = {"A": "attention.output", "F": "mlp.up", "E": "moe.router"}
    found = ["".join(mark for mark in marks if f"layers.{i}.{marks[mark]}" in specs) for i in range(3)]
    assert " ".join(found) == layers
    assert sum(spec.kind == "norm" for spec in specs.values()) == len("".join(found)) + 1


def test_two_spellings_of_a_part_are_one_model():
    plain_model = small_config().model
    rendered = {"rope_dim": 4, "attention_scale": 0.5, "local_rope_theta": 5.0, "mla.kv_rank": 3}
    rendered |= {"attention": [*["gqa"] * 3, "none"], "norm_placement": [*["pre"] * 3, "post"]}
    for key, value in rendered.items():
        assert not differing_traits(plain_model, small_config(**{f"model.{key}": value}).model)
    for key, value in {"rope_dim": 2, "attention_scale": 0.6, "norm": "layer"}.items():
        assert differing_traits(plain_model, small_config(**{f"model.{key}": value}).model) == [key]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model.rope_dim": 3}, "model.rope_dim=3"),
        ({"model.rope_dim": 6}, "model.rope_dim=6"),
        ({"model.rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "original_max_position_embeddings"),
        ({"model.rope_scaling": LONGROPE | {"long_factor": [1.0]}}, "model.rope_scaling.long_factor needs 2"),
        ({"model.local_rope_scaling": LONGROPE}, "model.local_rope_theta"),
        ({"model.attention": ["gqa", "none"], "model.feed_forward": ["mlp", "none"]}, "both none in layer 1"),
        ({"model.feed_forward": "none", "model.block": "mine"}, "Use model.block=pre_norm"),
        ({"model.feed_forward": "none", "model.moe.experts": 4}, "model.feed_forward=none leaves none"),
        ({"model.feed_forward": ["moe", "none"], "model.moe": {"experts": 4, "every": 2}}, "moe.every=1"),
        ({"model.learned_positions": 12}, "data.seq_len=13"),
        (MLA | {"model.rope_dim": None}, "model.rope_dim"),
        (MLA | {"model.kv_heads": 2}, "model.kv_heads=6"),
        (MLA | {"model.qk_norm": True}, "model.qk_norm"),
        (MLA | {"model.mla.value_dim": 5}, "model.mla.value_dim=5"),
        (MLA | {"optim.qk_clip": 1.0}, "optim.qk_clip"),
        ({"model.zero_outputs": True, "optim.hyperball": True}, "model.zero_outputs"),
        ({"model.mtp": True, "optim.cowclip": 0.1}, "model.mtp"),
        ({"model.mtp": True, "model.elastic.depth": 0.5}, "model.mtp"),
        ({"model.moe": {"experts": 4, "dense_layers": 3}}, "model.moe.dense_layers=3"),
        ({"model.moe": {"experts": 4, "groups": 3}}, "model.moe.groups=3"),
        ({"model.moe": {"experts": 4, "groups": 9}}, "model.moe.groups=9"),
        ({"model.moe": {"experts": 4, "groups": 2, "top_k": 3}}, "model.moe.top_groups=1"),
        ({"model.moe": {"experts": 4, "groups": 2}, "model.elastic.width": 0.5}, "model.moe.groups"),
    ],
)
def test_what_cannot_work_is_refused_by_name(changes, named):
    with pytest.raises(UserError, match=named):
        small_config(**changes)
