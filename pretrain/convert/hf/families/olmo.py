"""OLMo 2: norms after each branch, and QK-norm across heads. OLMo 3 adds windows, with their own RoPE."""

from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.layers import read_windows, write_windows
from pretrain.convert.hf.families.llama import ATTENTION_BIAS, LlamaLike
from pretrain.convert.hf.families.rope import read_two_ropes, write_two_ropes


@FAMILIES.register("olmo2")
class Olmo2(LlamaLike):
    architecture = "Olmo2"
    defaults = LlamaLike.defaults | {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
    }
    fixed = {"norm_placement": "post", "qk_norm": "across_heads"}
    switches = ATTENTION_BIAS


@FAMILIES.register("olmo3")
class Olmo3(Olmo2):
    architecture = "Olmo3"
    defaults = Olmo2.defaults | {"rope_theta": 5e5, "sliding_window": 4096, "layer_types": None}

    def read_rope(self, fields: Fields) -> dict[str, Any]:
        return read_two_ropes(fields, local_theta=5e5)

    def read(self, fields: Fields) -> dict[str, Any]:
        return super().read(fields) | {"window": read_windows(fields, lambda layer: layer % 4 != 3)}

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | write_windows(model, unused=4096) | write_two_ropes(model)
