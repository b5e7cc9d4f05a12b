"""What is particular to the hybrid families. test_transformers.py compares their logits and gradients."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from pretrain import load_model
from pretrain.convert.hf.families import from_transformers
from pretrain.errors import UserError
from pretrain.model.cache import KeyValueCache
from tests.support.checkpoints import command, engine_of, refusal, saved
from tests.support.configs import small_config
from tests.support.pretrained import FAMILIES, SIZES, reopened, tiny_model
from tests.support.ranks import run_cli

TOKENS = torch.randint(0, 250, (2, 13), generator=torch.Generator().manual_seed(0))
TRANSFER = {"base_dim": 12, "base_layers": 2}
QWEN = {"attention": ["gdn", "gqa"], "qk_norm": True, "zero_centered_norm": True, "attention_gate": True}
OLMO = {"attention": ["gdn", "gqa"], "norm_placement": ["pre", "post"], "qk_norm": "across_heads"}
SHARED = {"experts": 4, "ffn_dim": 10, "shared_experts": 2}
BIASED = SHARED | {"score": "sigmoid", "bias_rate": 0.01}
NEMOTRON = {"attention": ["mamba2", "gqa"], "activation": "relu2", "nope_every": 2}
KIMI = {"attention": ["kda", "mla"], "kv_heads": 6, "rope_dim": 2, "mla.kv_rank": 5, "nope_every": 1}


def ours(keys):
    return small_config(**{f"model.{key}": value for key, value in keys.items()})


def assert_same_logits(path, theirs):
    with torch.no_grad():
        expected = theirs(TOKENS, use_cache=False).logits
        torch.testing.assert_close(load_model(path)(TOKENS).float(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("keys", "architecture"),
    [
        (QWEN | {"rope_dim": 2}, "Qwen3_5"),
        (QWEN | {"moe": SHARED | {"shared_gate": True}}, "Qwen3_5Moe"),
        (QWEN | {"moe": SHARED | {"shared_gate": True, "every": 2}}, "Qwen3Next"),
        (OLMO | {"nope_every": 1, "rope_theta": 77.0}, "OlmoHybrid"),
        (KIMI, "KimiLinear"),
        (NEMOTRON | {"moe": BIASED | {"every": 2, "latent_dim": 7}}, "NemotronH"),
        (NEMOTRON | {"feed_forward": ["none", "mlp"], "mamba2.max_step": 0.05}, "NemotronH"),
        ({"attention": ["mamba2", "gqa"], "moe": SHARED, "tie_embeddings": True}, "GraniteMoeHybrid"),
        ({"residual_multiplier": 0.3, "logit_divisor": 2.0, "embedding_multiplier": 5.0}, "GraniteMoeHybrid"),
        ({"attention": ["conv", "gqa"], "qk_norm": True, "conv.bias": True}, "Lfm2"),
        (
            {"attention": ["conv", "gqa"], "qk_norm": True, "moe": {"experts": 3, "score": "sigmoid"}},
            "Lfm2Moe",
        ),
        ({"qk_norm": "across_heads", "moe": {"experts": 3}}, "Olmoe"),
        ({"qk_norm": "across_heads", "moe": BIASED | {"shared_experts": 0}}, "MiniMaxM2"),
    ],
)
def test_our_own_models_go_out_with_their_multipliers_in_the_weights(tmp_path, capsys, keys, architecture):
    path = saved(tmp_path, ours(keys | TRANSFER))
    report = command(capsys, "export", path, "--out", tmp_path / "out")
    assert report["architecture"] == f"{architecture}ForCausalLM"
    assert_same_logits(path, reopened(tmp_path / "out"))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (QWEN | {"gdn.negative_eigenvalues": True}, "model.gdn.negative_eigenvalues"),
        (QWEN | {"attention": ["gdn", "conv", "gqa"]}, "model.attention"),
        ({"attention": ["kda", "gqa"]}, "no counterpart of model.attention=['kda', 'gqa']."),
        (OLMO | {"norm_placement": "post"}, "model.norm_placement"),
        (KIMI | {"nope_every": 0}, "model.nope_every"),
        (KIMI | {"tie_embeddings": True}, "model.tie_embeddings"),
        (NEMOTRON | {"tie_embeddings": True, "feed_forward": ["none", "mlp"]}, "model.tie_embeddings"),
        ({"attention": ["mamba2", "gqa"], "mamba2.head_dim": 5}, "model.mamba2.head_dim"),
        ({"feed_forward": ["mlp", "none"]}, "model.feed_forward"),
    ],
)
def test_export_names_what_no_family_holds(tmp_path, capsys, keys, named):
    assert named in refusal(capsys, "export", saved(tmp_path, ours(keys)), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("keys", [QWEN, {"logit_divisor": 2.0}])
def test_gguf_refuses_them(tmp_path, capsys, keys):
    pytest.importorskip("gguf")
    out = tmp_path / "model.gguf"
    assert "Llama-shaped" in refusal(
        capsys, "export", saved(tmp_path, ours(keys)), "--format=gguf", "--out", out
    )
    assert not out.exists()


@pytest.mark.parametrize(
    ("family", "shapes"),
    [
        (
            "olmo_hybrid",
            {
                "0.linear_attn.q_conv1d.weight": (15, 1, 3),
                "0.linear_attn.v_conv1d.weight": (42, 1, 3),
                "0.feedforward_layer_norm.weight": (24,),
                "1.post_attention_layernorm.weight": (24,),
            },
        ),
        ("kimi_linear", {"0.mlp.up_proj.weight": (37, 24), "0.self_attn.A_log": (1, 1, 3, 1)}),
    ],
)
def test_an_export_has_the_published_layout_where_transformers_saves_another(
    tmp_path, capsys, family, shapes
):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "in")
    command(capsys, "export", tmp_path / "in", "--out", tmp_path / "out")
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    assert {key: tensors[f"model.layers.{key}"].shape for key in shapes} == shapes
    assert_same_logits(tmp_path / "out", model)


def test_nemotrons_layers_pair_up_into_blocks():
    pattern = {"model_type": "nemotron_h", "hybrid_override_pattern": "-MEM*-E"}
    model = from_transformers(SIZES | FAMILIES["nemotron_h"] | pattern)
    assert [(model.attention_of(layer), model.feed_forward_of(layer)) for layer in range(model.layers)] == [
        ("none", "mlp"),
        ("mamba2", "moe"),
        ("mamba2", "none"),
        ("gqa", "mlp"),
        ("none", "moe"),
    ]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "MX"}),
        ("nemotron_h", {"layers_block_type": ["mamba", "conv"]}),
        ("granitemoehybrid", {"mamba_n_heads": 5}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
        ("lfm2_moe", {"layer_types": ["conv"]}),
    ],
)
def test_a_config_with_no_counterpart_is_refused_by_its_field(family, changes):
    with pytest.raises(UserError, match=next(iter(changes))):
        from_transformers(SIZES | FAMILIES[family] | {"model_type": family} | changes)


def test_the_log_says_what_is_left_out(tmp_path):
    model = tiny_model("qwen3_5_text", mtp_num_hidden_layers=1)
    model.save_pretrained(tmp_path / "in")
    tensors = load_file(tmp_path / "in" / "model.safetensors")
    tensors = {key.replace("model.", "model.language_model."): value for key, value in tensors.items()}
    tensors |= {"mtp.fc.weight": torch.ones(2), "model.visual.pos_embed.weight": torch.ones(2)}
    save_file(tensors, tmp_path / "in" / "model.safetensors")
    assert_same_logits(tmp_path / "in", model)

    config = tmp_path / "in" / "config.json"
    config.write_text(f'{{"model_type": "qwen3_5", "text_config": {config.read_text()}}}')
    said = "Left out: the vision tower (visual) and the layers for multi-token prediction."
    assert run_cli("export", tmp_path / "in", "--out", tmp_path / "out").stderr.count(said) == 1
    keys = [f"model.init_from={tmp_path / 'in'}", "data.seq_len=16"]
    assert run_cli("plan", "--world-size=1", "--device=h100", *keys).stderr.count(said) == 1


@pytest.mark.parametrize(
    "keys", [{"gdn.key_heads": 3, "gdn.key_dim": 8}, {"mamba2.groups": 2, "mamba2.state_dim": 2}]
)
def test_trained_matrices_are_not_cut_into_other_heads(tmp_path, keys):
    path = saved(tmp_path, ours({"attention": ["gdn", "mamba2"], "gdn.value_dim": 4}))
    with pytest.raises(UserError, match="contradicts the weights"):
        engine_of(path, **{f"model.{key}": value for key, value in keys.items()})


def test_upcycling_leaves_blocks_without_a_feed_forward_layer_alone(tmp_path):
    model = tiny_model("nemotron_h", hybrid_override_pattern="M*-")
    model.save_pretrained(tmp_path)
    sparse = engine_of(tmp_path, **{"model.moe.experts": 3})
    assert sparse.config.model.sparse_layers == [1]
    expected = model(TOKENS, use_cache=False).logits[:, -1]
    torch.testing.assert_close(sparse.logits(TOKENS, KeyValueCache()).float(), expected, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match=r"model\.moe\.latent_dim=null"):
        engine_of(tmp_path, **{"model.moe.experts": 3, "model.moe.latent_dim": 5})
