"""Phi-3: a Mistral with fused matrices, partial RoPE and LongRoPE."""

from typing import Any

from pretrain.arch.specs import TensorSpec
from pretrain.config.model import ModelConfig, RopeScaling
from pretrain.convert.hf.families.base import FAMILIES, Fields, Place
from pretrain.convert.hf.families.layers import first_window
from pretrain.convert.hf.families.llama import LlamaLike, in_a_block
from pretrain.convert.hf.families.rope import ORIGINAL, PARTIAL, rope_fields
from pretrain.convert.hf.families.views import rows


def _long_rope(scaling: RopeScaling) -> Fields:
    """transformers 4 takes just three keys, and the factor from the two context lengths."""
    original = scaling.original_max_position_embeddings or 0
    longest = round(scaling.factor * original)
    fields: Fields = {ORIGINAL: original, "max_position_embeddings": longest}
    if scaling.attention_factor is None and longest / original == scaling.factor:
        fields["rope_scaling"] = {"type": "longrope"} | scaling.model_dump(
            include={"short_factor", "long_factor"}
        )
    return fields


@FAMILIES.register("phi3")
class Phi3(LlamaLike):
    architecture = "Phi3"
    defaults = LlamaLike.defaults | {
        "max_position_embeddings": 4096,
        ORIGINAL: 4096,
        PARTIAL: 1.0,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    harmless = (*LlamaLike.harmless, "embd_pdrop")
    names = LlamaLike.names | in_a_block(
        dict.fromkeys(("attention.query", "attention.key", "attention.value"), "self_attn.qkv_proj.weight")
        | dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj.weight")
    )

    def read(self, fields: Fields) -> dict[str, Any]:
        rope = rope_fields(fields)
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
            fields = fields | {"rope_scaling": rope | {"rope_type": "longrope"}}
        return super().read(fields) | {"window": fields["sliding_window"]}

    def write(self, model: ModelConfig) -> Fields:
        scaling = model.rope_scaling
        window_fields = {"sliding_window": first_window(model)}
        if scaling and scaling.rope_type == "longrope" and model.head_size == model.dim // model.heads:
            return super().write(model) | window_fields | _long_rope(scaling)
        return (
            super().write(model.model_copy(update={"rope_scaling": None})) | window_fields
        )  # their config takes no other

    def places(self, spec: TensorSpec, model: ModelConfig) -> list[Place]:
        (place,) = super().places(spec, model)
        part = spec.name.rpartition(".")[2]
        queries = model.heads * model.head_size
        keys = model.key_heads * model.head_size
        if "qkv_proj" in place.key:
            total = queries + 2 * keys
            start = {"query": 0, "key": queries, "value": queries + keys}[part]
        elif "gate_up_proj" in place.key:
            total = 2 * model.ffn_dim
            start = model.ffn_dim if part == "up" else 0
        else:
            return [place]
        return [place._replace(shape=(total, model.dim), view=rows(start, spec.shape[0]))]
