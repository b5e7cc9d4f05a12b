"""Llama, and the fields and names that most families take from it."""

from typing import Any, ClassVar

from pretrain.arch.traits import traits
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Family, Fields
from pretrain.convert.hf.families.rope import PARTIAL, ROPE_DEFAULTS, ROPE_ONLY, read_rope, write_rope
from pretrain.errors import UserError

_RENAMED = {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
_REQUIRED = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")
_QKV = ("query", "key", "value")
_IN_A_BLOCK = {
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "attention_post_norm": "post_attention_layernorm.weight",
    "mlp_post_norm": "post_feedforward_layernorm.weight",
    "attention.output": "self_attn.o_proj.weight",
    "attention.output_bias": "self_attn.o_proj.bias",
    **{f"attention.{part}": f"self_attn.{part[0]}_proj.weight" for part in _QKV},
    **{f"attention.{part}_bias": f"self_attn.{part[0]}_proj.bias" for part in _QKV},
    **{f"attention.{part}_norm": f"self_attn.{part[0]}_norm.weight" for part in ("query", "key")},
    **{f"mlp.{part}": f"mlp.{part}_proj.weight" for part in ("gate", "up", "down")},
    **{f"mlp.{part}_bias": f"mlp.{part}_proj.bias" for part in ("gate", "up", "down")},
}
ATTENTION_BIAS: dict[str, tuple[str, ...]] = {"attention_bias": ("output_bias", "qkv_bias")}
ALL_BIASES = ATTENTION_BIAS | {"mlp_bias": ("mlp_bias",)}


def in_a_block(names: dict[str, str]) -> dict[str, str]:
    return {ours: f"model.layers.{{layer}}.{theirs}" for ours, theirs in names.items()}


class LlamaLike(Family):
    defaults = (
        Family.defaults
        | dict.fromkeys(_RENAMED.values())
        | ROPE_DEFAULTS
        | {"rms_norm_eps": 1e-6, "tie_word_embeddings": False}
    )
    only = (
        Family.only
        | ROPE_ONLY
        | {
            "hidden_act": "silu",
            "attention_bias": False,
            "mlp_bias": False,
        }
    )
    harmless = (*Family.harmless, "pretraining_tp", "attention_dropout", "resid_pdrop")
    names = {
        "embedding": "model.embed_tokens.weight",
        "final_norm": "model.norm.weight",
        "head": "lm_head.weight",
        **in_a_block(_IN_A_BLOCK),
    }
    unused_tensors = ("rotary_emb.inv_freq",)
    fixed: ClassVar[dict[str, Any]] = {}  # our keys that have one value in the whole family
    switches: ClassVar[dict[str, tuple[str, ...]]] = {}  # their true-or-false fields, and our keys for each

    def suits(self, model: ModelConfig) -> bool:
        return not model.moe.experts

    def read(self, fields: Fields) -> dict[str, Any]:
        for key in _REQUIRED:
            if type(fields[key]) is not int:
                raise UserError(f"{key} should be a whole number.")
        keys = {ours: fields[theirs] for ours, theirs in _RENAMED.items()}
        keys |= {key: bool(fields[theirs]) for theirs, ours in self.switches.items() for key in ours}
        return keys | self.fixed | self.read_rope(fields)

    def read_rope(self, fields: Fields) -> dict[str, Any]:
        head_size = fields["head_dim"] or fields["hidden_size"] // max(1, fields["num_attention_heads"])
        return read_rope(fields, head_size if PARTIAL in self.defaults else None)

    def write(self, model: ModelConfig) -> Fields:
        described = traits(model) | {"ffn_dim": model.ffn_dim}
        return (
            {"hidden_act": "silu"}
            | {theirs: described[ours] for ours, theirs in _RENAMED.items()}
            | {theirs: bool(getattr(model, ours[0])) for theirs, ours in self.switches.items()}
            | write_rope(model, PARTIAL in self.defaults)
        )


@FAMILIES.register("llama")
class Llama(LlamaLike):
    architecture = "Llama"
    defaults = LlamaLike.defaults | {"max_position_embeddings": 2048} | dict.fromkeys(ALL_BIASES, False)
    switches = ALL_BIASES
    harmless = (*LlamaLike.harmless, "is_llama_config")

    def suits(self, model: ModelConfig) -> bool:
        return super().suits(model) and model.dim % model.heads == 0  # LlamaConfig insists
