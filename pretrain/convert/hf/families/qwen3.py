"""Qwen3: Qwen2 with QK-norm in place of the biases."""

from pretrain.convert.hf.families.base import FAMILIES
from pretrain.convert.hf.families.llama import ATTENTION_BIAS
from pretrain.convert.hf.families.qwen2 import QwenLike


@FAMILIES.register("qwen3")
class Qwen3(QwenLike):
    architecture = "Qwen3"
    defaults = QwenLike.defaults | {"head_dim": 128, "attention_bias": False}
    fixed = {"qk_norm": True}
    switches = ATTENTION_BIAS
