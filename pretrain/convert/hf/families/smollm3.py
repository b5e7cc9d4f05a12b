"""SmolLM3: every Nth layer has no rotary positions, and may have a window instead."""

from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.layers import (
    first_window,
    layers_of,
    period,
    read_windows,
    write_windows,
)
from pretrain.convert.hf.families.llama import ALL_BIASES, LlamaLike


@FAMILIES.register("smollm3")
class SmolLM3(LlamaLike):
    architecture = "SmolLM3"
    defaults = LlamaLike.defaults | {
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "no_rope_layers": None,  # despite the name, 1 marks a layer that has them
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        **dict.fromkeys(ALL_BIASES, False),
    }
    switches = ALL_BIASES
    harmless = (*LlamaLike.harmless, "max_window_layers")

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = super().read(fields)
        layers = layers_of(fields)
        has_rope = fields["no_rope_layers"] or [(i + 1) % fields["no_rope_layer_interval"] for i in layers]
        keys["nope_every"] = period("no_rope_layers", [not has_rope[layer] for layer in layers])
        if fields["use_sliding_window"]:
            keys["window"] = read_windows(fields, lambda layer: not has_rope[layer])
        return keys

    def write(self, model: ModelConfig) -> Fields:
        window_fields = {
            "use_sliding_window": bool(first_window(model)),
            "no_rope_layers": [int(model.has_rope(layer)) for layer in range(model.layers)],
        }
        return super().write(model) | write_windows(model) | window_fields
