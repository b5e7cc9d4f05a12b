"""GLM-4.5: grouped queries with partial RoPE, and DeepSeek's experts."""

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES
from pretrain.convert.hf.families.experts import GroupRouted
from pretrain.convert.hf.families.rope import PARTIAL


@FAMILIES.register("glm4_moe")
class Glm4Moe(GroupRouted):
    architecture = "Glm4Moe"
    defaults = GroupRouted.defaults | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        PARTIAL: 0.5,
        "attention_bias": False,
        "use_qk_norm": False,
        "n_routed_experts": 128,
        "moe_intermediate_size": 1408,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "first_k_dense_replace": 1,
    }
    switches = {"attention_bias": ("qkv_bias",), "use_qk_norm": ("qk_norm",)}

    def suits(self, model: ModelConfig) -> bool:
        """Also its dense first layers alone, where Phi-3 cannot hold them."""
        return super().suits(model) or bool(model.rope_dim and (model.qkv_bias or model.qk_norm))
