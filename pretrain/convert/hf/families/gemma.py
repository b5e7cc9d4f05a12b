"""Gemma 2: sandwich norms, GEGLU and soft caps. Gemma 3 has QK-norm and a second RoPE."""

from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.layers import read_windows, write_windows
from pretrain.convert.hf.families.llama import ATTENTION_BIAS, LlamaLike
from pretrain.convert.hf.families.rope import read_two_ropes, write_two_ropes

_GELU = "gelu_pytorch_tanh"


class GemmaLike(LlamaLike):
    defaults = LlamaLike.defaults | {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "final_logit_softcapping": None,
        "sliding_window": 4096,
        "layer_types": None,
    }
    only = LlamaLike.only | {"hidden_activation": _GELU, "use_bidirectional_attention": False}
    harmless = (*LlamaLike.harmless, "hidden_act", "cache_implementation", "sliding_window_size")
    names = LlamaLike.names | {"mlp_norm": "model.layers.{layer}.pre_feedforward_layernorm.weight"}
    fixed = {
        "norm_placement": "sandwich",
        "zero_centered_norm": True,
        "scale_embedding": True,
        "activation": "geglu",
    }
    switches = ATTENTION_BIAS

    def suits(self, model: ModelConfig) -> bool:
        return super().suits(model) and model.dim % model.heads == 0  # their configs insist

    def read(self, fields: Fields) -> dict[str, Any]:
        every = fields["sliding_window_pattern"] if "sliding_window_pattern" in self.defaults else 2
        return super().read(fields) | {
            "window": read_windows(fields, lambda layer: (layer + 1) % every != 0),
            "attention_scale": fields["query_pre_attn_scalar"] ** -0.5,
            "logit_softcap": fields["final_logit_softcapping"],
        }

    def write(self, model: ModelConfig) -> Fields:
        scalar = max(1, round(model.attention_scale**-2)) if model.attention_scale else model.head_size
        gemma_fields = {
            "hidden_act": _GELU,
            "hidden_activation": _GELU,
            "query_pre_attn_scalar": scalar,
            "final_logit_softcapping": model.logit_softcap,
        }
        return super().write(model) | write_windows(model, unused=4096) | gemma_fields


@FAMILIES.register("gemma2")
class Gemma2(GemmaLike):
    architecture = "Gemma2"
    defaults = GemmaLike.defaults | {
        "max_position_embeddings": 8192,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }

    def read(self, fields: Fields) -> dict[str, Any]:
        return super().read(fields) | {"attention_softcap": fields["attn_logit_softcapping"]}

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {"attn_logit_softcapping": model.attention_softcap}


@FAMILIES.register("gemma3_text")
class Gemma3(GemmaLike):
    architecture = "Gemma3"
    defaults = GemmaLike.defaults | {
        # The larger models' published configs leave out the sizes that equal these.
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
    }
    only = GemmaLike.only | {"attn_logit_softcapping": None}
    harmless = (*GemmaLike.harmless, "_sliding_window_pattern")
    fixed = GemmaLike.fixed | {"qk_norm": True}

    def read_rope(self, fields: Fields) -> dict[str, Any]:
        return read_two_ropes(fields, fields["rope_local_base_freq"])

    def write(self, model: ModelConfig) -> Fields:
        local = {"rope_local_base_freq": model.local_rope_theta or model.rope_theta}
        return super().write(model) | write_two_ropes(model) | local
