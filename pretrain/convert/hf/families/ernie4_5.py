"""ERNIE 4.5, dense and sparse: RoPE turns neighbouring features, so queries and keys are permuted."""

from collections.abc import Iterator
from typing import Any

from pretrain.arch.specs import TensorSpec
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields, Place
from pretrain.convert.hf.families.experts import BIAS_RATE, SparseLlamaLike
from pretrain.convert.hf.families.layers import layers_of
from pretrain.convert.hf.families.llama import LlamaLike, in_a_block
from pretrain.convert.hf.families.views import unpaired
from pretrain.errors import UserError

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
}
_ROUTING = {
    "experts": "moe_num_experts",
    "top_k": "moe_k",
    "ffn_dim": "moe_intermediate_size",
    "shared_experts": "moe_num_shared_experts",
    "dense_layers": "moe_layer_start_index",
    "every": "moe_layer_interval",
}


class PairedRope(LlamaLike):
    def places(self, spec: TensorSpec, model: ModelConfig) -> list[Place]:
        places = super().places(spec, model)
        if spec.name.removesuffix("_bias").endswith(("attention.query", "attention.key")):
            return [places[0]._replace(view=unpaired(model.head_size))]
        return places


@FAMILIES.register("ernie4_5")
class Ernie(PairedRope):
    architecture = "Ernie4_5"
    defaults = LlamaLike.defaults | _DEFAULTS | {"num_key_value_heads": 2, "head_dim": 128, "use_bias": False}
    switches = {"use_bias": ("mlp_bias", "qkv_bias", "output_bias")}


@FAMILIES.register("ernie4_5_moe")
class ErnieMoe(PairedRope, SparseLlamaLike):
    architecture = "Ernie4_5_Moe"
    defaults = (
        SparseLlamaLike.defaults
        | _DEFAULTS
        | {
            "num_key_value_heads": 4,
            "moe_num_experts": 64,
            "moe_k": 6,
            "moe_intermediate_size": 1536,
            "moe_num_shared_experts": 2,
            "moe_layer_start_index": 1,
            "moe_layer_end_index": -1,
            "moe_layer_interval": 1,
        }
    )
    aliases = {"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"}
    only = SparseLlamaLike.only | {"use_bias": False, "moe_norm_min": 1e-12}
    harmless = (*SparseLlamaLike.harmless, "num_mtp_layers", "num_nextn_predict_layers")
    names = SparseLlamaLike.names | in_a_block({"moe.balance": "mlp.moe_statics.e_score_correction_bias"})

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = super().read(fields)
        last = fields["moe_layer_end_index"]
        if last != -1 and any(
            (layer + 1) % fields["moe_layer_interval"] == 0 for layer in layers_of(fields) if layer > last
        ):
            raise UserError(f"moe_layer_end_index={last} has no counterpart here. Only -1 is supported.")
        moe = {ours: fields[theirs] for ours, theirs in _ROUTING.items()}
        return keys | {"moe": moe | {"bias_rate": BIAS_RATE}}

    def write(self, model: ModelConfig) -> Fields:
        moe_fields = {theirs: getattr(model.moe, ours) for ours, theirs in _ROUTING.items()}
        return super().write(model) | moe_fields | {"moe_intermediate_size": model.expert_width}

    def places(self, spec: TensorSpec, model: ModelConfig) -> list[Place]:
        places = super().places(spec, model)
        return [places[0]._replace(shape=(1, *spec.shape))] if spec.kind == "balance" else places

    def other_places(self, spec: TensorSpec, model: ModelConfig) -> Iterator[list[Place]]:
        yield from super().other_places(spec, model)
        if spec.kind == "balance":
            yield [
                place._replace(key=place.key.replace("mlp.", "mlp.gate."))
                for place in self.places(spec, model)
            ]

    def ignores(self, key: str, model: ModelConfig) -> bool:
        return super().ignores(key, model) or key.startswith("model.mtp_")
