"""Nemotron-H and Nemotron 3: Mamba-2, attention without RoPE, and ReLU² layers, dense or sparse.

Each of their layers is one of these alone. Our block takes a mixer with the feed-forward layer after it.
"""

from typing import Any

from pretrain.arch.specs import TensorSpec
from pretrain.config.model import NONE, ModelConfig, shortest_pattern
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.experts import BIAS_RATE, SparseLlamaLike
from pretrain.convert.hf.families.hybrid import Hybrid
from pretrain.convert.hf.families.layers import LEGACY_LAYER_TYPES
from pretrain.convert.hf.families.mamba2 import MAMBA2_NAMES, read_step_limits, write_step_limits
from pretrain.convert.hf.families.rope import NO_ROPE, without_rope
from pretrain.errors import UserError

_KINDS = {"M": "mamba2", "*": "gqa", "-": "mlp", "E": "moe"}  # by their letter in the pattern
_LETTERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
_MAMBA2 = {
    "heads": "mamba_num_heads",
    "head_dim": "mamba_head_dim",
    "state_dim": "ssm_state_size",
    "groups": "n_groups",
    "conv_size": "conv_kernel",
    "conv_bias": "use_conv_bias",
    "bias": "use_bias",
}
_MOE = {
    "experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "ffn_dim": "moe_intermediate_size",
    "shared_ffn_dim": "moe_shared_expert_intermediate_size",
    "latent_dim": "moe_latent_size",
    "groups": "n_group",
    "top_groups": "topk_group",
    "normalize": "norm_topk_prob",
    "gate_scale": "routed_scaling_factor",
}
_IN_A_LAYER = {
    **dict.fromkeys(("attention_norm", "mlp_norm"), "norm.weight"),
    **{f"attention.{part}": f"mixer.{part[0]}_proj.weight" for part in ("query", "key", "value", "output")},
    **{f"mlp.{part}": f"mixer.{part}_proj.weight" for part in ("up", "down")},
    **{f"mlp.{part}_bias": f"mixer.{part}_proj.bias" for part in ("up", "down")},
    **{f"moe.experts.{part}": f"mixer.experts.{{expert}}.{part}_proj.weight" for part in ("up", "down")},
    **{f"moe.shared.{part}": f"mixer.shared_experts.{part}_proj.weight" for part in ("up", "down")},
    "moe.router": "mixer.gate.weight",
    "moe.balance": "mixer.gate.e_score_correction_bias",
    "moe.to_latent": "mixer.fc1_latent_proj.weight",
    "moe.from_latent": "mixer.fc2_latent_proj.weight",
}
_LAYER = "backbone.layers.{layer}."


def _read_pattern(fields: Fields) -> str:
    if kinds := fields["layers_block_type"]:
        kinds = [LEGACY_LAYER_TYPES.get(kind, kind) for kind in kinds]
        if other := set(kinds) - _LETTERS.keys():
            name = "layers_block_type (layer_types)"
            raise UserError(f"{name} has {min(other)!s:.80}, which has no counterpart here.")
        return "".join(_LETTERS[kind] for kind in kinds)
    pattern = fields["hybrid_override_pattern"]
    if not pattern or set(pattern) - _KINDS.keys():
        raise UserError(f"hybrid_override_pattern={pattern!s:.80} should consist of M, *, - and E.")
    return pattern


def _blocks_of(pattern: str) -> list[list[str]]:
    """The mixer and the feed-forward layer of each of our blocks."""
    blocks: list[list[str]] = []
    for kind in map(_KINDS.__getitem__, pattern):
        if kind in ("mamba2", "gqa"):
            blocks.append([kind, NONE])
        elif blocks and blocks[-1][1] == NONE:
            blocks[-1][1] = kind
        else:
            blocks.append([NONE, kind])
    return blocks


def _feed_forwards(model: ModelConfig) -> list[str]:
    return ["moe" if model.is_sparse(i) else model.feed_forward_of(i) for i in range(model.layers)]


def _pattern_of(model: ModelConfig, blocks: int) -> str:
    """Of the first blocks. A kind that they lack gets another's letter, and so does not survive reading."""
    pattern = ""
    for layer in range(blocks):
        pattern += {NONE: "", "mamba2": "M"}.get(model.attention_of(layer), "*")
        pattern += "E" if model.is_sparse(layer) else "-" if model.is_dense(layer) else ""
    return pattern


@FAMILIES.register("nemotron_h")
class NemotronH(SparseLlamaLike, Hybrid):
    architecture = "NemotronH"
    mixer = "mamba2"
    defaults = Hybrid.defaults | {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "mlp_bias": False,
        "layers_block_type": None,
        "hybrid_override_pattern": "ME*-",
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "use_bias": False,
        "time_step_limit": None,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "moe_latent_size": None,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }
    aliases = {
        "layer_types": "layers_block_type",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_dt_limit": "time_step_limit",
    }
    only = Hybrid.only | {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "sliding_window": None}
    harmless = (
        *SparseLlamaLike.harmless,
        *("hidden_act", "partial_rotary_factor", "norm_eps", "hidden_dropout", "num_logits_to_keep"),
        *("expand", "chunk_size", "use_mamba_kernels", "mamba_proj_bias", "mamba_ssm_cache_dtype"),
        *(
            "time_step_min",
            "time_step_max",
            "time_step_floor",
            "rescale_prenorm_residual",
            "residual_in_fp32",
        ),
        *(
            "n_shared_experts",
            "moe_shared_expert_overlap",
            "num_nextn_predict_layers",
            "mtp_layers_block_type",
        ),
    )
    names = {
        "embedding": "backbone.embeddings.weight",
        "final_norm": "backbone.norm_f.weight",
        "head": "lm_head.weight",
        **{ours: _LAYER + theirs for ours, theirs in _IN_A_LAYER.items()},
    }
    mixer_names = {f"attention.{ours}": f"{_LAYER}mixer.{theirs}" for ours, theirs in MAMBA2_NAMES.items()}
    fixed = {"activation": "relu2", "tie_embeddings": False}  # their class never ties its head
    switches = {"mlp_bias": ("mlp_bias",)}

    def suits(self, model: ModelConfig) -> bool:
        return True

    def read(self, fields: Fields) -> dict[str, Any]:
        pattern = _read_pattern(fields)
        mixers, feed_forwards = map(list, zip(*_blocks_of(pattern), strict=True))
        as_llama = {"num_hidden_layers": len(mixers), "rms_norm_eps": fields["layer_norm_epsilon"]}
        mamba2 = {ours: fields[theirs] for ours, theirs in _MAMBA2.items()}
        keys = super().read(fields | as_llama) | {
            "attention": shortest_pattern(mixers),
            "feed_forward": shortest_pattern(feed_forwards),
            "mamba2": mamba2 | read_step_limits(fields["time_step_limit"]),
        }
        if "E" not in pattern:
            return keys
        if fields["mlp_bias"]:  # their shared expert would have biases, and their routed ones none
            raise UserError("mlp_bias=True has no counterpart here in a model with experts.")
        moe = {ours: fields[theirs] for ours, theirs in _MOE.items()}
        return keys | {"moe": moe | {"shared_experts": 1, "score": "sigmoid", "bias_rate": BIAS_RATE}}

    def read_rope(self, fields: Fields) -> dict[str, Any]:
        return NO_ROPE

    def write(self, model: ModelConfig) -> Fields:
        fields = without_rope(super().write(model))
        del fields["hidden_act"]
        pattern = _pattern_of(model, model.layers)
        mamba2 = model.mixer_keys("mamba2")
        fields |= {theirs: getattr(mamba2, ours) for ours, theirs in _MAMBA2.items()}
        fields |= write_step_limits(model) | {
            "hybrid_override_pattern": pattern,
            "num_hidden_layers": len(pattern),
            "layer_norm_epsilon": fields.pop("rms_norm_eps"),
            "mlp_hidden_act": "relu2",
        }
        if model.moe.experts:
            fields |= {theirs: getattr(model.moe, ours) for ours, theirs in _MOE.items()}
            fields["moe_intermediate_size"] = model.expert_width
            fields["moe_shared_expert_intermediate_size"] = model.shared_width or model.expert_width
        return fields

    def lost_traits(self, model: ModelConfig) -> list[str]:
        """Their pattern lists the sparse layers, however our keys chose them."""
        moe = model.moe.model_copy(update={"every": 1, "dense_layers": 0})
        listed = {"feed_forward": shortest_pattern(_feed_forwards(model)), "moe": moe}
        return super().lost_traits(model.model_copy(update=listed))

    def their_layer(self, spec: TensorSpec, model: ModelConfig) -> int:
        layer = spec.units[0] - 1
        if spec.name.startswith(f"layers.{layer}.attention"):
            return len(_pattern_of(model, layer))
        return len(_pattern_of(model, layer + 1)) - 1

    def published_key(self, key: str, model: ModelConfig) -> str:
        return "backbone." + key.removeprefix("model.") if key.startswith("model.") else key

    def ignores(self, key: str, model: ModelConfig) -> bool:
        return key.startswith("mtp.")
