"""MiniMax-M2: Mixtral's layout with biased sigmoid scores, QK-norm across heads, and partial RoPE."""

from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.experts import BIAS_RATE
from pretrain.convert.hf.families.llama import in_a_block
from pretrain.convert.hf.families.mixtral import Mixtral
from pretrain.convert.hf.families.rope import PARTIAL


@FAMILIES.register("minimax_m2")
class MiniMaxM2(Mixtral):
    architecture = "MiniMaxM2"
    defaults = Mixtral.defaults | {
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e6,
        PARTIAL: None,
        "rotary_dim": None,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    only = Mixtral.only | {
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "use_routing_bias": True,
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
    }
    harmless = (*Mixtral.harmless, "use_mtp", "num_mtp_modules", "mtp_transformer_layers")
    names = Mixtral.names | in_a_block({"moe.balance": "block_sparse_moe.e_score_correction_bias"})
    fixed = {"qk_norm": "across_heads"}

    def read(self, fields: Fields) -> dict[str, Any]:
        share = fields[PARTIAL] or (fields["rotary_dim"] or fields["head_dim"]) / fields["head_dim"]
        keys = super().read(fields | {PARTIAL: share, "sliding_window": None})
        return keys | {"moe": keys["moe"] | {"score": "sigmoid", "normalize": True, "bias_rate": BIAS_RATE}}

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {"rotary_dim": model.rope_size}
