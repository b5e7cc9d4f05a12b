"""Mixtral: a Mistral whose every layer is sparse."""

from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.experts import SparseLlamaLike
from pretrain.convert.hf.families.layers import first_window

_MOE = "model.layers.{layer}.block_sparse_moe."


@FAMILIES.register("mixtral")
class Mixtral(SparseLlamaLike):
    architecture = "Mixtral"
    defaults = SparseLlamaLike.defaults | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    aliases = {"num_experts": "num_local_experts"}
    harmless = (*SparseLlamaLike.harmless, "router_jitter_noise")
    names = SparseLlamaLike.names | {
        "moe.router": _MOE + "gate.weight",
        "moe.experts.gate": _MOE + "experts.{expert}.w1.weight",
        "moe.experts.down": _MOE + "experts.{expert}.w2.weight",
        "moe.experts.up": _MOE + "experts.{expert}.w3.weight",
    }

    def read(self, fields: Fields) -> dict[str, Any]:
        return super().read(fields) | {"window": fields["sliding_window"], "moe": self.read_routing(fields)}

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {
            "intermediate_size": model.expert_width,
            "sliding_window": first_window(model),
            "num_local_experts": model.moe.experts,
            "num_experts_per_tok": model.moe.top_k,
        }

    def published_key(self, key: str, model: ModelConfig) -> str:
        return key.replace(".mlp.", ".block_sparse_moe.")
