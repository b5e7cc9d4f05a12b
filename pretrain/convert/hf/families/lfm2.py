"""LFM2: gated short convolutions between layers of attention, dense or with experts."""

import math
from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.experts import BIAS_RATE, SparseLlamaLike
from pretrain.convert.hf.families.hybrid import Hybrid, in_the_mixer
from pretrain.convert.hf.families.layers import layers_of
from pretrain.convert.hf.families.llama import in_a_block

_MATRICES = {"gate": "w1", "down": "w2", "up": "w3"}
_PROJECTED = ("key", "gate", "value")  # their B, C and x
_MOE = {
    "experts": "num_experts",
    "top_k": "num_experts_per_tok",
    "ffn_dim": "moe_intermediate_size",
    "dense_layers": "num_dense_layers",
    "normalize": "norm_topk_prob",
    "gate_scale": "routed_scaling_factor",
}


class Lfm2Like(Hybrid):
    mixer = "conv"
    layer_types = ("conv", "full_attention")
    defaults = Hybrid.defaults | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "layer_types": None,
        "conv_L_cache": 3,
        "conv_bias": False,
    }
    aliases = {"tie_embedding": "tie_word_embeddings"}
    names = (
        Hybrid.names
        | {"final_norm": "model.embedding_norm.weight"}
        | in_a_block(
            {
                "attention_norm": "operator_norm.weight",
                "mlp_norm": "ffn_norm.weight",
                "attention.output": "self_attn.out_proj.weight",
                "attention.query_norm": "self_attn.q_layernorm.weight",
                "attention.key_norm": "self_attn.k_layernorm.weight",
                **{f"mlp.{ours}": f"feed_forward.{theirs}.weight" for ours, theirs in _MATRICES.items()},
            }
        )
    )
    mixer_names = in_the_mixer(
        "conv",
        {
            **dict.fromkeys(_PROJECTED, "in_proj.weight"),
            **{f"{part}_bias": "in_proj.bias" for part in _PROJECTED},
            "conv": "conv.weight",
            "conv_bias": "conv.bias",
            "output": "out_proj.weight",
            "output_bias": "out_proj.bias",
        },
    )
    fixed = {"qk_norm": True}

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = super().read(fields | {"rms_norm_eps": fields["norm_eps"]})
        conv = {"size": fields["conv_L_cache"], "bias": fields["conv_bias"]}
        return keys | self.read_mixers(fields, fields["layer_types"] or []) | {"conv": conv}

    def write(self, model: ModelConfig) -> Fields:
        fields = super().write(model)
        del fields["hidden_act"]
        fields["norm_eps"] = fields.pop("rms_norm_eps")
        conv = {"conv_L_cache": model.conv.size, "conv_bias": model.conv.bias}
        return fields | conv | {"layer_types": self.write_mixers(model)}


@FAMILIES.register("lfm2")
class Lfm2(Lfm2Like):
    architecture = "Lfm2"
    defaults = Lfm2Like.defaults | {
        "full_attn_idxs": None,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    aliases = Lfm2Like.aliases | {"block_ff_dim": "intermediate_size"}

    def read(self, fields: Fields) -> dict[str, Any]:
        layers = layers_of(fields)
        attending = layers if fields["full_attn_idxs"] is None else fields["full_attn_idxs"]
        kinds = fields["layer_types"] or [self.layer_types[layer in attending] for layer in layers]
        keys = super().read(fields | {"layer_types": kinds})
        if fields["block_auto_adjust_ff_dim"]:  # Llama's rule, by which a gated layer has two thirds
            keys["ffn_dim"] = int(2 * keys["ffn_dim"] / 3)
            if (multiplier := fields["block_ffn_dim_multiplier"]) is not None:
                multiple = fields["block_multiple_of"]
                keys["ffn_dim"] = multiple * math.ceil(int(multiplier * keys["ffn_dim"]) / multiple)
        return keys

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {"block_auto_adjust_ff_dim": False}


@FAMILIES.register("lfm2_moe")
class Lfm2Moe(SparseLlamaLike, Lfm2Like):
    """Their chosen scores are normalised with an epsilon of 1e-6, and ours with 1e-20."""

    architecture = "Lfm2Moe"
    defaults = Lfm2Like.defaults | {
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "use_expert_bias": True,
    }
    aliases = Lfm2Like.aliases
    names = Lfm2Like.names | in_a_block(
        {
            f"moe.experts.{ours}": f"feed_forward.experts.{{expert}}.{w}.weight"
            for ours, w in _MATRICES.items()
        }
        | {"moe.router": "feed_forward.gate.weight", "moe.balance": "feed_forward.expert_bias"}
    )

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = super().read(fields)
        moe = {ours: fields[theirs] for ours, theirs in _MOE.items()}
        if moe["dense_layers"] >= keys["layers"]:
            return keys
        return keys | {"moe": moe | {"score": "sigmoid", "bias_rate": BIAS_RATE * fields["use_expert_bias"]}}

    def write(self, model: ModelConfig) -> Fields:
        fields = super().write(model) | {theirs: getattr(model.moe, ours) for ours, theirs in _MOE.items()}
        return fields | {
            "moe_intermediate_size": model.expert_width,
            "use_expert_bias": model.moe.has_routing_bias,
        }
