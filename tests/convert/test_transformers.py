import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pretrain import load_model
from pretrain.arch.attention import AttentionSpec
from pretrain.arch.model import parameter_count
from pretrain.arch.specs import tensor
from pretrain.arch.traits import traits
from pretrain.compose.arguments import compose_config
from pretrain.config.options import ModelOptions
from pretrain.convert.cut import cut_out
from pretrain.convert.hf.families import FAMILIES as REGISTRY
from pretrain.convert.hf.families import family_named, from_transformers, to_transformers
from pretrain.convert.hf.families.base import Place
from pretrain.convert.hf.families.llama import Llama
from pretrain.convert.init_from import open_source, resolve_init_from
from pretrain.data.tokenizer.loading import load_tokenizer, open_tokenizer
from pretrain.errors import UserError
from pretrain.model.cache import KeyValueCache
from pretrain.registry import ATTENTIONS, BLOCKS, OPTIONS
from pretrain.sharding.boxes import Box
from tests.support import pretrained
from tests.support.checkpoints import command, engine_of, losses_on, refusal, saved
from tests.support.configs import as_preset, small_config
from tests.support.pretrained import FAMILIES, VARIANTS, reopened, tiny_model
from tests.support.ranks import run_ranks

TOKENS = np.random.default_rng(0).integers(0, 301, (3, 24))
GEMMA = {"model.norm_placement": "sandwich", "model.zero_centered_norm": True, "model.scale_embedding": True}
GEMMA |= {"model.activation": "geglu"}
NEOX = {"model.norm": "layer", "model.activation": "gelu", "model.mlp_bias": True, "model.kv_heads": 6}


def our_logits(source, **changes):
    return engine_of(source, **changes).logits(torch.from_numpy(TOKENS), KeyValueCache()).float()


def their_logits(model):
    with torch.no_grad():
        return model(torch.from_numpy(TOKENS), use_cache=False).logits[:, -1]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def tensors_in(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def backward(logits):
    tokens = torch.from_numpy(TOKENS)
    torch.nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:]).backward()
    return logits.detach()


def their_gradients(model, folder):
    """By our names: they are saved as a model, and imported."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(0 if weight.grad is None else weight.grad)
    model.save_pretrained(folder)
    return {name: each.detach() for name, each in load_model(folder).named_parameters() if each.requires_grad}


@pytest.mark.parametrize("case", [*FAMILIES, *VARIANTS])
def test_import_and_export_keep_logits_gradients_and_tensors(tmp_path, capsys, case):
    model, tokens = tiny_model(case.partition("-")[0], **VARIANTS.get(case, {})), torch.from_numpy(TOKENS)
    model.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    short = {"data.seq_len": TOKENS.shape[1]}  # LongRoPE goes by it
    assert_close(our_logits(tmp_path / "in", **short), their_logits(model))

    command(capsys, "export", tmp_path / "in", "--out", tmp_path / "out", "--file-gb", 3e-5)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    exported = reopened(tmp_path / "out")
    assert type(exported) is type(model)
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=0, rtol=0)
    if not case.startswith(("olmo_hybrid", "kimi_linear")):  # which transformers saves unlike the published
        torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"), atol=0, rtol=0)

    ours = load_model(tmp_path / "in", f"data.seq_len={TOKENS.shape[1]}")
    logits = backward(ours(tokens))
    gradients = {name: weight.grad for name, weight in ours.named_parameters() if weight.requires_grad}
    for name, theirs in ("imported", model), ("exported", exported):
        assert_close(logits, backward(theirs(tokens).logits))
        assert_close(gradients, their_gradients(theirs, tmp_path / name))


@pytest.mark.parametrize("family", FAMILIES)
def test_keys_that_are_left_out_take_transformers_defaults(family):
    sizes = {"hidden_size": 256, "intermediate_size": 8, "num_hidden_layers": 32, "num_attention_heads": 32}
    sizes |= {"num_attention_heads": 128} if family == "deepseek_v3" else {}  # as many as its keys
    sizes |= {"num_attention_heads": 20} if family == "glm4_moe_lite" else {}
    sizes |= {"layer_types": ["conv", "full_attention"] * 16} if family == "lfm2_moe" else {}  # no default
    for more in ({}, {"use_sliding_window": True}):
        fields = sizes | more | {"model_type": family, "vocab_size": 200_000}
        assert traits(from_transformers(fields)) == traits(
            from_transformers(AutoConfig.for_model(**fields).to_dict())
        )


@pytest.mark.parametrize(
    "family",
    [
        *("mixtral", "qwen3_moe", "ernie4_5_moe", "minimax_m2", "qwen3_5_moe_text", "olmo_hybrid"),
        *("kimi_linear", "nemotron_h", "granitemoehybrid", "lfm2_moe"),
    ],
)
def test_tensors_saved_as_transformers_holds_them_are_read_too(tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith(("up_proj", ".conv1d.weight")) for key in tensors_in(tmp_path))
    assert_close(our_logits(tmp_path), their_logits(model))


@pytest.mark.parametrize(
    ("changes", "architecture"),
    [
        ({"model.rope_scaling": pretrained.YARN | pretrained.ORIGINAL | {"attention_factor": 1.5}}, "Llama"),
        ({"model.tie_embeddings": True, "model.dropout": 0.5, "checkpoint.compress": True}, "Llama"),
        ({"model.dim": 20}, "Mistral"),
        ({"model.window": 4}, "Mistral"),
        ({"model.window": [4, 0]}, "Ministral"),
        ({"model.qkv_bias": True, "model.head_dim": 8}, "Qwen2"),
        ({"model.qk_norm": True, "model.window": [0, 4]}, "Qwen3"),
        ({"model.nope_every": 2, "model.head_dim": 8, "model.window": 4}, "SmolLM3"),
        ({"model.moe": {"experts": 3, "ffn_dim": 10}}, "Mixtral"),
        ({"model.qk_norm": True, "model.moe": {"experts": 3, "every": 2, "normalize": False}}, "Qwen3Moe"),
        ({"model.rope_scaling": pretrained.LINEAR, "model.mlp_bias": True}, "Llama"),
        ({"model.norm_placement": "post", "model.qk_norm": "across_heads"}, "Olmo2"),
        (GEMMA, "Gemma2"),
        (GEMMA | {"model.qk_norm": True}, "Gemma3"),
        ({"model.rope_dim": 2}, "Phi3"),
        ({"model.moe": {"experts": 3, "bias_rate": 0.1}}, "Ernie4_5_Moe"),
        (
            {"model.attention": "mla", "model.kv_heads": 6, "model.rope_dim": 2, "model.mla.kv_rank": 5},
            "DeepseekV3",
        ),
        (NEOX, "GPTNeoX"),
    ],
)
def test_export_picks_the_architecture_that_computes_the_same(tmp_path, capsys, changes, architecture):
    text = "Café,  twice: 12345, IT'S 12345\n"
    (tmp_path / "text.txt").write_text(text * 9)
    data = {"data.tokenizer": "bpe:290", "data.train": str(tmp_path / "text.txt")}
    config = small_config(**changes, **data, **{"model.rope_theta": 77.0})
    path, out = saved(tmp_path, config), tmp_path / "out"
    assert command(capsys, "export", tmp_path, "--out", out)["architecture"] == f"{architecture}ForCausalLM"
    assert_close(our_logits(path), their_logits(reopened(out)))
    assert AutoTokenizer.from_pretrained(out).encode(text) == open_tokenizer(config).encode(text)
    assert load_tokenizer(out).encode(text) == open_tokenizer(config).encode(text)
    fields = json.loads((out / "config.json").read_text())
    rope = fields["rope_parameters"].get("full_attention", fields["rope_parameters"])
    assert fields["rope_theta"] == rope["rope_theta"] == 77.0
    assert fields["eos_token_id"] == open_tokenizer(config).eos_id


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"model.window": [3, 5]}, "model.window"),
        ({"model.activation": "geglu"}, "model.activation"),
        ({"model.qk_norm": True, "model.nope_every": 2}, "model.nope_every"),
        ({"model.moe": {"experts": 2, "score": "sigmoid"}}, "model.moe.score"),
        ({"model.moe": {"experts": 2, "shared_experts": 1}}, "model.moe.shared_experts"),
        ({"model.moe": {"experts": 2, "capacity": 1.0}}, "model.moe.capacity"),
        ({"model.qk_norm": True, "model.moe": {"experts": 2, "bias_rate": 0.1}}, "model.moe.bias_rate"),
        (GEMMA | {"model.attention_scale": 0.3}, "model.attention_scale"),
        ({"model.attention_gate": True}, "model.attention_gate"),
    ],
)
def test_export_names_the_key_that_has_no_counterpart(tmp_path, capsys, changes, key):
    saved(tmp_path, small_config(**changes))
    assert key in refusal(capsys, "export", tmp_path, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("preset", "family", "billions"),
    [
        ("qwen3_8b", "qwen3", 8.19),
        ("qwen3_30b_a3b", "qwen3_moe", 30.53),
        ("olmo2_7b", "olmo2", 7.30),
        ("gemma3_1b", "gemma3_text", 1.00),
        ("gpt_oss_20b", "gpt_oss", 20.91),
        ("ernie4_5_21b_a3b", "ernie4_5_moe", 21.83),
        ("deepseek_v3", "deepseek_v3", 671.03),
        ("qwen3_5_35b_a3b", "qwen3_5_moe_text", 34.66),
        ("olmo_hybrid_7b", "olmo_hybrid", 7.43),
        ("nemotron3_nano", "nemotron_h", 31.58),
    ],
)
def test_a_preset_has_as_many_parameters_as_in_transformers(preset, family, billions):
    model = compose_config([f"model={preset}"]).model
    fields = to_transformers(model)
    assert fields["model_type"] == family
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields))
    count = sum(each.numel() for name, each in theirs.named_parameters() if "correction_bias" not in name)
    assert parameter_count(model) == count and round(count / 1e9, 2) == billions


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("gpt2", "h.0.attn.bias"),
        ("gpt_neox", "gpt_neox.layers.0.attention.masked_bias"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
        ("ernie4_5_moe", "model.mtp_linear_proj.0.weight"),
    ],
)
def test_published_files_may_hold_masks_and_layers_for_further_tokens(tmp_path, family, extra):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    tensors = {key.removeprefix("transformer."): value for key, value in tensors_in(tmp_path).items()}
    save_file(tensors | {extra: torch.ones(3, dtype=torch.bool)}, tmp_path / "model.safetensors")
    assert_close(our_logits(tmp_path), their_logits(model))


def test_routing_biases_are_never_rounded(tmp_path, capsys):
    tiny_model("deepseek_v3").save_pretrained(tmp_path / "in")
    command(capsys, "export", tmp_path / "in", "--out", tmp_path / "half", "--dtype", "bfloat16")
    key = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert torch.equal(reopened(tmp_path / "half").state_dict()[key], tensors_in(tmp_path / "in")[key])
    assert open_source(str(tmp_path / "half")).all_blocks


def test_bfloat16_is_rounded_as_torch_rounds_it(tmp_path, capsys):
    tiny_model("llama").save_pretrained(tmp_path / "in")
    command(capsys, "export", tmp_path / "in", "--out", tmp_path / "half", "--dtype", "bfloat16")
    command(capsys, "export", tmp_path / "half", "--out", tmp_path / "full")
    rounded = {key: value.bfloat16() for key, value in tensors_in(tmp_path / "in").items()}
    torch.testing.assert_close(tensors_in(tmp_path / "half"), rounded, atol=0, rtol=0)
    torch.testing.assert_close(tensors_in(tmp_path / "full"), rounded, atol=0, rtol=0, check_dtype=False)
    assert reopened(tmp_path / "half").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("qwen2", 3, {"parallel.tp": 3}),
        ("mixtral", 4, {"parallel.ep": 2, "parallel.pp": 2}),
        pytest.param("deepseek_v3", 3, {"parallel.tp": 3}, marks=pytest.mark.slow),
        ("nemotron_h", 3, {"parallel.tp": 3}),
        pytest.param("qwen3_next", 2, {"parallel.tp": 2}, marks=pytest.mark.slow),
        (
            "llama",
            4,
            {"parallel.ep": 2, "parallel.tp": 2, "model.moe.experts": 4, "model.moe.shared_experts": 1},
        ),
    ],
    ids=["dense", "sparse", "latent", "mamba2", "gdn", "upcycled"],
)
def test_import_on_a_layout(tmp_path, family, ranks, changes):
    model = tiny_model(family)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    tokens = torch.from_numpy(TOKENS)
    with torch.no_grad():
        expected = torch.nn.functional.cross_entropy(
            model(tokens[:, :-1]).logits.mT, tokens[:, 1:], reduction="none"
        )
    assert_close(
        torch.from_numpy(run_ranks(ranks, losses_on, tmp_path, TOKENS, changes)[0]).float(), expected
    )


def test_an_upcycled_checkpoint_starts_as_the_dense_model_with_a_seeded_router(tmp_path):
    path, sparse = saved(tmp_path, small_config()), {"model.moe.experts": 8, "model.moe.every": 2}
    assert_close(our_logits(path, **sparse), our_logits(path))
    engine = engine_of(path, **sparse)
    (router,) = [piece.data for piece in engine.pieces() if piece.name == "model.layers.1.moe.router"]
    loaded = router.clone()
    engine.initialize()
    assert torch.equal(router, loaded) and loaded.std() > 0


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_new_ids_start_as_the_mean_of_the_old(tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    old = their_logits(model)
    grown = torch.cat([old, old.mean(-1, keepdim=True).expand(-1, 400)], -1)
    assert_close(our_logits(tmp_path, **{"model.vocab_size": 701}), grown)
    for size in (300, None):
        with pytest.raises(UserError, match=r"use model\.vocab_size=301 or more"):
            engine_of(tmp_path, **{"model.vocab_size": size})


@pytest.mark.slow
def test_new_ids_are_the_same_on_a_layout(tmp_path):
    path, grown = saved(tmp_path, small_config()), {"model.vocab_size": 701}
    split = run_ranks(3, losses_on, path, TOKENS * 2, grown | {"parallel.tp": 3})[0]
    np.testing.assert_allclose(split, losses_on(None, path, TOKENS * 2, grown), atol=1e-8)


def test_upcycling_keeps_biases(tmp_path):
    path, sparse = saved(tmp_path, small_config(**{"model.mlp_bias": True})), {"model.moe.experts": 3}
    with pytest.raises(UserError, match=r"model\.moe\.expert_bias=true"):
        our_logits(path, **sparse)
    assert_close(our_logits(path, **sparse, **{"model.moe.expert_bias": True}), our_logits(path))


def test_hyperball_is_refused_where_it_would_hold_new_shared_experts_at_zero(tmp_path):
    changes = {"model.moe.experts": 3, "model.moe.shared_experts": 1, "optim.hyperball": True}
    with pytest.raises(UserError, match=r"optim\.hyperball=false"):
        engine_of(saved(tmp_path, small_config()), **changes)


@pytest.mark.parametrize("family", ["gpt_oss", "ernie4_5_moe", "glm4_moe", "kimi_linear"])
def test_export_cuts_out_a_transformers_models_first_layer(tmp_path, capsys, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "in")
    command(capsys, "export", tmp_path / "in", "--out", tmp_path / "out", "--layers", 1)
    del model.model.layers[1]
    assert_close(their_logits(reopened(tmp_path / "out")), their_logits(model))


def test_experts_that_are_too_few_for_their_groups_are_cut_out_without_groups():
    config = small_config(**{"model.moe": {"experts": 12, "groups": 3, "top_groups": 1, "top_k": 3}})
    cuts = [cut_out(config, None, experts, None).model.moe for experts in (3, 6, 9, 10)]
    assert [moe.groups for moe in cuts] == [1, 1, 3, 1]


def test_init_from_gives_the_shape_and_keeps_what_may_be_overridden(tmp_path):
    source = small_config(**{"model.rope_theta": 5.0, "model.window": 3, "model.dropout": 0.3})
    path = saved(tmp_path, source)

    def resolved(**changes):
        start = {"model": {"init_from": str(path), "dim": 64, "qk_norm": True}}
        return resolve_init_from(as_preset(**start).replace(changes))

    assert traits(resolved().model) == traits(source.model) and resolved().model.dropout == 0
    assert resolved().data.tokenizer == str(path / "tokenizer")
    changed = resolved(**{"model.rope_theta": 9.0, "model.layers": 3, "data.tokenizer": "bytes"})
    assert (changed.model.rope_theta, changed.data.tokenizer) == (9.0, "bytes")
    with pytest.raises(UserError, match=r"model\.dim=64"):  # as after `model=NAME`
        resolve_init_from(small_config(model={"init_from": str(path), "dim": 64}))
    with pytest.raises(UserError, match=r"model.layers=2 contradicts .* use model.layers=3"):
        resolved(**{"model.layers": 2})
    with pytest.raises(UserError, match=r"use model\.moe\.ffn_dim=37"):
        resolved(**{"model.moe.experts": 2, "model.moe.ffn_dim": 8})


def test_init_from_neither_drops_nor_adds_a_method_unasked(tmp_path):
    plain, taped = saved(tmp_path / "a", small_config()), {"model.tape.entries": 64, "model.tape.reads": 4}
    for key, value in ("model.share_layers", True), ("model.tape.entries", 64):  # as in an experiment's file
        with pytest.raises(UserError, match=f"{key}={value} contradicts"):
            resolve_init_from(as_preset(**{"model.init_from": str(plain), key: value}))
    start = {"model.init_from": str(saved(tmp_path / "b", small_config(**taped))), "model.tape.threshold": 3}
    tape = resolve_init_from(as_preset().replace(start)).model.tape
    assert (tape.entries, tape.reads, tape.threshold) == (64, 4, 3)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "bert"},
        {"hidden_act": "gelu"},
        {"attention_bias": True, "model_type": "deepseek_v3"},
        {"rope_interleave": False, "model_type": "deepseek_v3"},
        {"num_key_value_heads": 2, "model_type": "deepseek_v3", "head_dim": None},
        {"use_bidirectional_attention": True, "model_type": "gemma2"},
        {"attn_logit_softcapping": 5.0, "model_type": "gemma3_text"},
        {"swiglu_limit": 5.0, "model_type": "gpt_oss"},
        {"use_bias": True, "model_type": "ernie4_5_moe"},
        {"moe_layer_end_index": 5, "model_type": "ernie4_5_moe"},
        {"scale_attn_by_inverse_layer_idx": True, "model_type": "gpt2"},
        {"hidden_act": "relu", "model_type": "gpt_neox"},
        {"partial_rotary_factor": 0.5},
        {"quantization_config": {"bits": 4}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"hidden_size": "wide"},
        {"is_causal": False},
        {"per_layer_config": {"0": {"intermediate_size": 8}}},
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(tmp_path, changes):
    AutoConfig.for_model("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=f"config.json: {next(iter(changes))}"):
        open_source(str(tmp_path))


def test_weights_that_do_not_fit_their_config_are_refused(tmp_path, capsys):
    folder = tmp_path / "in"
    tiny_model("llama").save_pretrained(folder)
    original, tensors = (folder / "config.json").read_text(), tensors_in(folder)

    def message():
        return refusal(capsys, "export", folder, "--out", tmp_path / "out")

    for changes, expected in [
        ({"intermediate_size": 36}, "has shape [37, 24]"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has a tensor model.layers.1"),
        ({"tie_word_embeddings": True}, "different lm_head"),
    ]:
        edit_config(folder, **changes)
        assert expected in message()
        (folder / "config.json").write_text(original)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "ends before" in message()
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, weights)
    assert "I8" in message()
    weights.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 12\n")
    assert "model.safetensors, line 1: this is a Git LFS pointer" in message()
    weights.rename(folder / "tokenizer.json")
    assert "tokenizer.json, line 1: this is a Git LFS pointer" in message()
    (folder / "tokenizer.json").rename(folder / "pytorch_model.bin")
    assert "Pickled" in message()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    assert "not a file in its folder" in message()


@pytest.mark.parametrize("name", list(REGISTRY))
def test_every_field_of_transformers_is_classified(name):
    family, known = family_named(name), AutoConfig.for_model(name)
    assert {*known.to_dict(), *known.attribute_map} <= family.classified
    assert name in FAMILIES  # so the tests above cover it


def test_an_unclassified_field_is_refused_unless_transformers_ignores_it_too(monkeypatch):
    fields = AutoConfig.for_model("llama").to_dict()
    notes = {"unsloth_fixed": True, "sliding_window": 4, "use_bfloat16": False, "top_k": 50}
    assert from_transformers(fields | notes) == from_transformers(fields)
    monkeypatch.setattr(Llama, "only", {key: only for key, only in Llama.only.items() if key != "hidden_act"})
    with pytest.raises(UserError, match="hidden_act=relu is a field of LlamaConfig"):
        from_transformers(fields | {"hidden_act": "relu"})


def test_a_tensor_that_a_family_cannot_name_is_refused(monkeypatch):
    plain = AttentionSpec.tensors
    monkeypatch.setattr(AttentionSpec, "tensors", lambda self: [*plain(self), tensor("sink", "bias", dim=2)])
    with pytest.raises(UserError, match=r"no counterpart of the tensor layers\.0\.attention\.sink"):
        to_transformers(small_config().model)


class Rearranged(Llama):
    """Gate and up are transposed and fused, and the two halves of each query head are interleaved."""

    def places(self, spec, model):
        (place,), whole = super().places(spec, model), Box.whole(spec.shape)
        if spec.name.endswith(("mlp.gate", "mlp.up")):
            key, first = place.key.replace("up_proj", "gate_proj"), int(spec.name.endswith("up"))
            return [Place(key, (model.dim, 2 * model.ffn_dim), whole, lambda t: t[:, first::2].T)]
        if spec.name.endswith("query"):
            return [place._replace(view=lambda t: t.reshape(model.heads, -1, 2, model.dim).swapaxes(1, 2))]
        return [place]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_family_may_fuse_transpose_and_permute(tmp_path, capsys, monkeypatch, dtype):
    path = saved(tmp_path / "run", small_config())
    command(capsys, "export", path, "--out", tmp_path / "plain", "--dtype", dtype)
    expected, plain = our_logits(tmp_path / "plain"), tensors_in(tmp_path / "plain")
    monkeypatch.setitem(REGISTRY._choices, "llama", Rearranged)
    command(capsys, "export", path, "--out", tmp_path / "out", "--dtype", dtype)
    key = "model.layers.0.mlp.{}_proj.weight".format
    fused = torch.stack([plain[key("gate")].T, plain[key("up")].T], -1).flatten(1)
    assert torch.equal(tensors_in(tmp_path / "out")[key("gate")], fused)
    assert torch.equal(our_logits(tmp_path / "out"), expected)


class Sinks(ModelOptions):
    count: int = 1
    scale: float = 1.0


class WithSinks(AttentionSpec):
    def tensors(self):
        return [*super().tensors(), tensor("sinks", "bias", out=Sinks.of(self.model).count)]


def test_init_from_takes_the_kinds_of_layer_and_their_options(tmp_path, monkeypatch):
    for registry, name, choice in [
        (ATTENTIONS, "sinks", WithSinks),
        (BLOCKS, "other", BLOCKS["pre_norm"]),
        (OPTIONS, "sinks", Sinks),
    ]:
        monkeypatch.setitem(registry._choices, name, choice)
    special = {"activation": "relu2", "attention": "sinks", "block": "other"}
    special = {f"model.{key}": value for key, value in special.items()}
    special["model.options"] = {"sinks": {"count": 2, "scale": 3.0}}

    def resolved(source, in_files, **given):
        stored = small_config(**source)
        reader = SimpleNamespace(config=stored, trained_config=stored, tokenizer=None)
        monkeypatch.setattr("pretrain.convert.init_from.open_source", lambda _: reader)
        config = as_preset(**{"model.init_from": str(tmp_path)}, **in_files).replace(given)
        return resolve_init_from(config).model

    assert traits(resolved(special, {})) == traits(small_config(**special).model)
    assert traits(resolved({}, special)) == traits(small_config().model)
    assert resolved({}, {}, **{"model.activation": "geglu"}).activation == "geglu"
    assert Sinks.of(resolved(special, {}, **{"model.options.sinks.scale": 5.0})) == Sinks(count=2, scale=5.0)
    for source, given, needed in [
        ({}, {"model.activation": "relu2", "model.rope_theta": 9.0}, "model.activation=swiglu"),
        ({}, {"model.qk_norm": True}, "model.qk_norm=False"),
        (special, {"model.attention": "gqa"}, "model.attention=sinks"),
        (special, {"model.options.sinks.count": 3}, "model.options=.*'count': 2.*"),
        ({"model.moe.experts": 2}, {"model.moe.experts": 0}, "model.moe.experts=2"),
        ({"model.moe.experts": 2}, {"model.moe.shared_experts": 1}, "model.moe.shared_experts=0"),
    ]:
        with pytest.raises(UserError, match=rf"contradicts .* use {needed}\.$"):
            resolved(source, {}, **given)
