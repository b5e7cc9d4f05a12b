"""OLMoE: experts in every layer, and QK-norm across heads."""

from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.experts import SparseLlamaLike
from pretrain.convert.hf.families.llama import ATTENTION_BIAS


@FAMILIES.register("olmoe")
class Olmoe(SparseLlamaLike):
    architecture = "Olmoe"
    defaults = SparseLlamaLike.defaults | {
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }
    only = SparseLlamaLike.only | {"clip_qkv": None, "sliding_window": None}
    fixed = {"qk_norm": "across_heads"}
    switches = ATTENTION_BIAS

    def suits(self, model: ModelConfig) -> bool:
        return super().suits(model) and model.heads * model.head_size == model.dim  # their norms assume it

    def read(self, fields: Fields) -> dict[str, Any]:
        moe = self.read_routing(fields) | {"normalize": fields["norm_topk_prob"]}
        return super().read(fields) | {"moe": moe}

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {
            "intermediate_size": model.expert_width,
            "num_experts": model.moe.experts,
            "num_experts_per_tok": model.moe.top_k,
            "norm_topk_prob": model.moe.normalize,
        }
