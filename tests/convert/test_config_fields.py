"""Each field of each family's config is honoured, with transformers' logits, or is refused by name."""

import copy
import inspect
import itertools
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from pretrain import load_model
from pretrain.convert.hf.families import from_transformers
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.errors import UserError
from tests.support.checkpoints import command, refusal
from tests.support.pretrained import (
    EAGER,
    FAMILIES,
    LINEAR,
    LLAMA3,
    ORIGINAL,
    SIZES,
    YARN,
    randomized,
    reopened,
    tiny_model,
)

TOKENS = torch.randint(0, 250, (2, 24), generator=torch.Generator().manual_seed(0))
# Other values for the fields whose own value suggests none. The first that differs is tried.
OTHER_VALUES = {
    **dict.fromkeys(["hidden_act", "hidden_activation", "activation_function"], ("gelu", "gelu_new")),
    **dict.fromkeys(["bos_token_id", "pad_token_id", "n_inner", "sliding_window", "q_lora_rank"], (7, 9)),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping"], (1.5,)),
    **dict.fromkeys(["head_dim", "qk_head_dim"], (16, 8)),
    **dict.fromkeys(["use_bidirectional_attention", "is_causal"], (True, False)),
    "num_key_value_heads": [3],
    "num_nextn_predict_layers": [1, 2],
    **dict.fromkeys(["num_attention_heads", "n_head"], (2,)),
    **dict.fromkeys(["summary_type", "summary_activation"], ("mean",)),
    **dict.fromkeys(["rotary_pct", "partial_rotary_factor"], (0.5, 1.0)),
    "rope_parameters": [LINEAR | {"rope_theta": 77.0}],
    "layer_types": [["full_attention", "sliding_attention"], ["sliding_attention", "sliding_attention"]],
    "layers_block_type": [["full_attention", "linear_attention"]],
    "mlp_layer_types": [["sparse", "sparse"]],
    "mtp_layers_block_type": [["moe"]],
    "full_attn_idxs": [[0]],
    "linear_attn_config": [{"num_heads": 2, "head_dim": 4, "kda_layers": [2], "full_attn_layers": [1]}],
    **dict.fromkeys(["mlp_hidden_act", "mamba_hidden_act"], ("gelu",)),
    "time_step_limit": [[0.6, 1.1]],
    "mamba_ssm_cache_dtype": ["bfloat16"],
    "moe_latent_size": [7],
    "position_embedding_type": ["rope"],
    "clip_qkv": [0.5],
    "num_mtp_layers": [1, 2],
    "no_rope_layers": [[0, 0]],
    "mlp_only_layers": [[1]],
    "moe_layer_end_index": [0],
    "moe_layer_start_index": [0],
    "first_k_dense_replace": [0],
    "max_window_layers": [0],
    **dict.fromkeys(["n_group", "num_expert_group", "topk_group"], (1, 2)),
    "architectures": [["Other"]],
    "dtype": ["float32"],
    "problem_type": ["regression"],
    "cache_implementation": ["dynamic"],
    "id2label": [{"0": "no", "1": "yes"}],
    "label2id": [{"no": 0, "yes": 1}],
    "_name_or_path": ["other"],
    "transformers_version": ["4.40.0"],
}
ROPES = [
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 2.0},
    YARN | ORIGINAL | {"attention_factor": 0.8},
    YARN | ORIGINAL | {"mscale": 0.7},
    YARN | ORIGINAL | {"mscale": 0.7, "mscale_all_dim": 1.3, "beta_slow": 0.5, "truncate": False},
    LLAMA3 | ORIGINAL,
    {"rope_type": "default", "partial_rotary_factor": 0.5},
]
SUBJECTS = [
    "layer|window|dense",
    "rope_(scaling|param|theta)|rotary|position",
    "head|hidden_size|n_embd",
    "experts|group|moe_k",
    "label|problem",
]


def other_value(key, value):
    if key in OTHER_VALUES:
        return next(other for other in OTHER_VALUES[key] if other != value)
    if isinstance(value, bool):
        return not value
    if "drop" in key or "noise" in key:
        return 0.25
    if isinstance(value, int):
        return value + 1 if value < 4 else 2 * value
    assert isinstance(value, float), f"{key} is new. Give it a value in OTHER_VALUES."
    return 0.3 if value < 0.1 else value / 2


def changes_of(family):
    """One for each field of the config class, and for each that the model's code only looks for."""
    model = tiny_model(family)
    source = inspect.getsource(inspect.getmodule(type(model)))
    optional = set(re.findall(r'getattr\((?:self\.)?config, "([a-z]\w+)"', source))
    optional |= {"partial_rotary_factor"}
    values = dict.fromkeys(optional) | model.config.to_dict()
    values |= {alias: values[key] for alias, key in model.config.attribute_map.items() if key in values}
    for key in sorted(values.keys() - {"model_type"}):
        yield key, other_value(key, values[key])
    for rope in ROPES:
        yield "rope_scaling", rope


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=TOKENS, return_dict=True, use_cache=False).logits


def our_logits(folder):
    with torch.no_grad():
        return load_model(folder, f"data.seq_len={TOKENS.shape[1]}")(TOKENS)


def mismatch(folder, family, changes):
    """What is wrong with our reading of this config, if anything."""
    try:
        model = tiny_model(family, **changes)
        expected = logits_of(model)
    except Exception:  # transformers has no such model, so there is nothing to compare with
        return "no model"
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(fields_of(family) | changes))
    try:
        error = (our_logits(folder) - expected).abs().max()
    except UserError as refused:
        return str(refused)
    return None if error < 2e-4 else f"the logits are off by {error:.2g}"


def fields_of(family):
    return SIZES | FAMILIES[family] | {"model_type": family}


def is_a_config(family, changes):
    try:
        AutoConfig.for_model(**copy.deepcopy(fields_of(family) | changes))
    except Exception:
        return False
    return True


def groups_of(changes):
    """Two fields on one subject may hide or contradict each other, so they never share a group."""
    by_subject = {}
    for key, value in changes:
        subject = next((pattern for pattern in SUBJECTS if re.search(pattern, key)), key)
        by_subject.setdefault(subject, []).append((key, value))
    return [list(filter(None, group)) for group in itertools.zip_longest(*by_subject.values())]


def problems_among(folder, family, changes):
    """Changes are tried together, which saves time, and halved until each problem has one cause."""
    problem = mismatch(folder, family, dict(changes))
    if not problem or (problem == "no model" and len(changes) == 1):
        return {}
    if len(changes) == 1:
        return {str(changes[0]): problem}
    problems = problems_among(folder, family, changes[::2]) | problems_among(folder, family, changes[1::2])
    is_wrong_together = problem.startswith("the logits") and not problems
    return {str(changes): problem} if is_wrong_together else problems


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_field_is_honoured_or_refused_by_name(tmp_path, family):
    base = from_transformers(fields_of(family))
    ignored = []
    honoured = []
    for key, value in changes_of(family):
        try:
            model = from_transformers(fields_of(family) | {key: value})
        except UserError as refused:
            is_named = key in str(refused) or (key == "rope_scaling" and "partial_rotary" in str(refused))
            if is_named:
                continue
            model = None  # right only if transformers refuses it too
        if is_a_config(family, {key: value}):
            (ignored if model == base else honoured).append((key, value))
    assert len(ignored) > 10 and len(honoured) > 5

    problems = {}
    for group in [*groups_of(ignored), *groups_of(honoured)]:
        problems |= problems_among(tmp_path, family, group)
    assert mismatch(tmp_path, family, {}) is None
    assert not problems, json.dumps(problems, indent=1)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"attention_dropout": 0.1, "resid_pdrop": 0.1}), ("mixtral", {"router_jitter_noise": 0.1})],
)
def test_noise_that_acts_only_in_training_is_no_obstacle(tmp_path, family, changes):
    assert mismatch(tmp_path, family, changes) is None


def test_kimi_k2_is_a_deepseek_v3(tmp_path):
    model = tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(fields_of("deepseek_v3") | {"model_type": "kimi_k2"}))
    torch.testing.assert_close(our_logits(tmp_path), logits_of(model), atol=1e-4, rtol=0)

    load_tokenizer("bytes").save(tmp_path / "ours")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "ours" / name).rename(tmp_path / name)
    assert load_tokenizer(tmp_path).encode("a boat") == list(b"a boat")


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [2, 1, 1]}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 24}
QWEN_TOWER |= {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
WRAPPED = {
    "gemma3": {
        "text_config": fields_of("gemma3_text"),
        "vision_config": TOWER | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "mistral3": {
        "text_config": fields_of("mistral") | {"tie_word_embeddings": False},
        "vision_config": TOWER | {"model_type": "pixtral", "image_size": 28, "patch_size": 14, "head_dim": 8},
        "tie_word_embeddings": False,
    },
    "qwen3_vl": {
        "text_config": SIZES | {"model_type": "qwen3_vl_text", "head_dim": 8, "rope_scaling": MROPE},
        "vision_config": QWEN_TOWER,
        "tie_word_embeddings": True,
    },
    "qwen3_vl_moe": {
        "text_config": fields_of("qwen3_moe")
        | {
            "model_type": "qwen3_vl_moe_text",
            "head_dim": 8,
            "rope_scaling": MROPE,
            "moe_intermediate_size": 11,
        },
        "vision_config": QWEN_TOWER,
        "tie_word_embeddings": False,
    },
    "qwen3_5": {
        "text_config": fields_of("qwen3_5_text") | {"head_dim": 32, "rope_scaling": MROPE},
        "vision_config": QWEN_TOWER,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": {
        "text_config": fields_of("qwen3_5_moe_text") | {"mtp_num_hidden_layers": 1},
        "vision_config": QWEN_TOWER,
    },
    "kimi_k25": {
        "text_config": fields_of("deepseek_v3") | {"model_type": "kimi_k2"},
        "vision_config": TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
        "projection_hidden_size": 16,
        "tie_word_embeddings": False,
    },
}


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_the_language_model_beside_a_vision_tower_comes_in_and_goes_out(tmp_path, capsys, wrapper):
    published = json.dumps(WRAPPED[wrapper] | {"model_type": wrapper, "eos_token_id": [256, 257]})
    config = AutoConfig.for_model(**json.loads(published))
    model = randomized(AutoModelForImageTextToText.from_config(config, **EAGER))
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "config.json").write_text(published)
    torch.testing.assert_close(our_logits(tmp_path / "in"), logits_of(model), atol=1e-4, rtol=0)

    command(capsys, "export", tmp_path / "in", "--out", tmp_path / "out")
    exported = reopened(tmp_path / "out")
    torch.testing.assert_close(logits_of(exported), logits_of(model), atol=1e-4, rtol=0)
    assert exported.config.eos_token_id == [256, 257]


def test_qwen3_vl_is_published_with_its_experts_transposed(tmp_path):
    model = tiny_model("qwen3_moe", moe_intermediate_size=11)
    model.save_pretrained(tmp_path, save_original_format=False)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors |= {key: value.mT.contiguous() for key, value in tensors.items() if ".experts." in key}
    save_file(tensors, tmp_path / "model.safetensors")
    torch.testing.assert_close(our_logits(tmp_path), logits_of(model), atol=1e-4, rtol=0)


def test_a_wrapper_may_leave_the_language_models_sizes_to_their_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}  # as Gemma 3 4B does
    ours = from_transformers({"model_type": "gemma3", "text_config": text})
    theirs = AutoConfig.for_model("gemma3", text_config=text).text_config
    assert ours == from_transformers(theirs.to_dict())


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "deepseek_v32"}, "model_type=deepseek_v32"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mamba"}}, "model_type=mamba"),
        ({"model_type": "gemma3"}, "text_config"),
        ({"model_type": "gemma3", "text_config": {}, "quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_what_cannot_come_in_is_named_and_no_other_family_is_suggested(tmp_path, capsys, fields, named):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    message = refusal(capsys, "export", tmp_path, "--out", tmp_path / "out")
    assert named in message and "Did you mean" not in message
