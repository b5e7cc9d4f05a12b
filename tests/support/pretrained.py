"""Tiny random models of transformers, with weights large enough for every mistake to show."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 301,
    "max_position_embeddings": 64,
    "rope_theta": 123.0,
    "rms_norm_eps": 1e-3,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": None,
}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4.0}
ORIGINAL = {"original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
LINEAR = {"rope_type": "linear", "factor": 3.0}
LONG = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 5.0]}
ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"head_dim": 10, "query_pre_attn_scalar": 7, "final_logit_softcapping": 3.0}
GROUPS = {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
GROUPS |= {"moe_intermediate_size": 11, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
LATENT = {"q_lora_rank": 13, "kv_lora_rank": 9, "qk_rope_head_dim": 6, "qk_nope_head_dim": 4, "v_head_dim": 5}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
GDN = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
GDN |= {"linear_key_head_dim": 5, "linear_value_head_dim": 7, **HYBRID}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 11}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 13}
LFM2 = {"layer_types": ["conv", "full_attention"], "norm_eps": 1e-3, "conv_L_cache": 4}
FAMILIES = {
    "llama": {"head_dim": 8, "rope_scaling": LLAMA3 | ORIGINAL},
    "mistral": {"sliding_window": 5, "tie_word_embeddings": True},
    "ministral": {"head_dim": 4, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen2": {**WINDOW, "max_window_layers": 1},
    "qwen3": {"head_dim": 8, "rope_scaling": YARN | ORIGINAL},
    "smollm3": {**WINDOW, "no_rope_layer_interval": 2},
    "mixtral": {"num_local_experts": 4, "sliding_window": 5},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 12,
        "decoder_sparse_step": 2,
    },
    "olmo2": {},
    "olmo3": {**ALTERNATING, "head_dim": 8, "rope_scaling": YARN | ORIGINAL},
    "gemma2": {**GEMMA, "sliding_window": 5, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**GEMMA, **ALTERNATING, "rope_local_base_freq": 17.0, "rope_scaling": LINEAR},
    "phi3": {"hidden_size": 48, "partial_rotary_factor": 0.75, "sliding_window": 7},
    "deepseek_v3": {
        **GROUPS,
        **LATENT,
        "num_key_value_heads": 6,
        "rope_scaling": YARN | ORIGINAL | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "glm4_moe": {
        **GROUPS,
        "head_dim": 12,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_shared_experts": 2,
    },
    "gpt_oss": {
        "hidden_size": 70,  # wide enough to reach the GLU's clamp
        "head_dim": 10,
        "sliding_window": 5,
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "rope_scaling": YARN | ORIGINAL | {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.2},
    },
    "ernie4_5": {"head_dim": 10, "use_bias": True},
    "ernie4_5_moe": {"head_dim": 10, "moe_num_experts": 5, "moe_k": 3, "moe_intermediate_size": 11},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 3},
    "glm4_moe_lite": {**GROUPS, **LATENT, "num_key_value_heads": 6},
    "minimax_m2": {"head_dim": 12, "rotary_dim": 4, "num_local_experts": 5, "num_experts_per_tok": 3},
    "qwen3_next": {**GDN, **QWEN_EXPERTS, "head_dim": 16},
    "qwen3_5_text": {**GDN, "head_dim": 16},
    "qwen3_5_moe_text": {**GDN, **QWEN_EXPERTS, "head_dim": 16},
    "olmo_hybrid": GDN,
    "kimi_linear": {
        **LATENT,
        "q_lora_rank": None,
        "num_key_value_heads": 6,
        "num_experts": 6,
        "num_experts_per_token": 3,
        "moe_intermediate_size": 11,
        "linear_attn_config": {"num_heads": 3, "head_dim": 7, "short_conv_kernel_size": 3}
        | {"kda_layers": [1], "full_attn_layers": [2]},
    },
    "nemotron_h": {
        **GROUPS,
        "hybrid_override_pattern": "ME*-",
        "num_hidden_layers": 4,
        "head_dim": 5,
        "layer_norm_epsilon": 1e-3,
        "mamba_num_heads": 6,
        "mamba_head_dim": 5,
        "n_groups": 3,
        "ssm_state_size": 7,
        "chunk_size": 8,
        "moe_shared_expert_intermediate_size": 13,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 6,
        "mamba_d_state": 7,
        "mamba_chunk_size": 8,
        "num_local_experts": 5,
        "shared_intermediate_size": 13,
        "embedding_multiplier": 3,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.3,
        "logits_scaling": 1.7,
    },
    "lfm2": LFM2 | {"block_multiple_of": 5},
    "lfm2_moe": {**LFM2, "num_experts": 5, "moe_intermediate_size": 11, "num_dense_layers": 1},
    "gpt2": {"n_inner": 37, "layer_norm_epsilon": 1e-3},
    "gpt_neox": {"hidden_size": 48, "rotary_pct": 0.5, "rotary_emb_base": 123, "layer_norm_eps": 1e-3},
}
# Other settings of the same families, by name.
VARIANTS = {
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "rope_scaling": LINEAR},
    "qwen3-biases": {"attention_bias": True},
    "phi3-long": {"rope_scaling": LONG, **ORIGINAL},
    "phi3-short": {"rope_scaling": LONG, "original_max_position_embeddings": 32},
    "qwen3_moe-dense_first": {"decoder_sparse_step": 1, "mlp_only_layers": [0], "attention_bias": True},
    "deepseek_v3-dense": {"first_k_dense_replace": 2, "q_lora_rank": None, "rope_scaling": None},
    "qwen3_next-dense_first": {"mlp_only_layers": [0], "norm_topk_prob": False},
    "olmo_hybrid-no_rope": {"rope_parameters": {"rope_theta": None}, "linear_allow_neg_eigval": False},
    "nemotron_h-latent": {"hybrid_override_pattern": "*MEE", "moe_latent_size": 7, "use_bias": True},
    "nemotron_h-dense": {"hybrid_override_pattern": "*--M", "mlp_bias": True, "time_step_limit": [0.6, 1.1]},
    "granitemoehybrid-dense": {"num_local_experts": 0, "position_embedding_type": "rope"},
    "lfm2-biases": {"conv_bias": True, "block_auto_adjust_ff_dim": False, "tie_word_embeddings": False},
    "gpt_neox-serial": {"use_parallel_residual": False, "attention_bias": False},
}


EAGER = {"experts_implementation": "eager", "attn_implementation": "eager"}


def tiny_model(family, **changes):
    config = AutoConfig.for_model(family, **copy.deepcopy(SIZES | FAMILIES[family] | changes))
    torch.manual_seed(0)
    return randomized(AutoModelForCausalLM.from_config(config, **EAGER))


def randomized(model):
    is_zero_centered = model.config.model_type.startswith(("gemma", "qwen3_next", "qwen3_5"))
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            is_gain = ("norm" in name or ".ln_" in name) and name.endswith("weight")
            weight.normal_(float(is_gain and (not is_zero_centered or "linear_attn" in name)), 0.3)
    return model.eval()


def reopened(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **EAGER)
    assert not any(report.values()), report
    return model
