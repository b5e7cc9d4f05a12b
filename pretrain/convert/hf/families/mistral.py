"""Mistral, with one window for all layers, and Ministral, with a window in some."""

from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.layers import first_window, read_windows, write_windows
from pretrain.convert.hf.families.llama import LlamaLike


@FAMILIES.register("mistral")
class Mistral(LlamaLike):
    architecture = "Mistral"
    defaults = LlamaLike.defaults | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def read_as(self, fields: Fields) -> str:
        return "ministral" if "layer_types" in fields else "mistral"

    def read(self, fields: Fields) -> dict[str, Any]:
        return super().read(fields) | {"window": fields["sliding_window"]}

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {"sliding_window": first_window(model)}


@FAMILIES.register("ministral")
class Ministral(LlamaLike):
    architecture = "Ministral"
    defaults = Mistral.defaults | {"layer_types": None}

    def read(self, fields: Fields) -> dict[str, Any]:
        return super().read(fields) | {"window": read_windows(fields, lambda layer: True)}

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | write_windows(model)
