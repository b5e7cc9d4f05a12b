"""OLMo Hybrid: pre-norm blocks of Gated DeltaNet between OLMo 2's post-norm blocks of attention."""

import math
from collections.abc import Iterator
from typing import Any

from pretrain.arch.specs import TensorSpec
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields, Place
from pretrain.convert.hf.families.hybrid import Hybrid, in_the_mixer
from pretrain.convert.hf.families.layers import layers_of
from pretrain.convert.hf.families.llama import ATTENTION_BIAS, in_a_block
from pretrain.convert.hf.families.qwen3_5 import GDN_FIELDS, write_gdn
from pretrain.convert.hf.families.rope import NO_ROPE, rope_fields, rotates
from pretrain.convert.hf.families.views import rows
from pretrain.sharding.boxes import Box

_QKV = ("query", "key", "value")
_OUTPUT_NORM_EPS = 1e-5  # whatever the config says


@FAMILIES.register("olmo_hybrid")
class OlmoHybrid(Hybrid):
    architecture = "OlmoHybrid"
    mixer = "gdn"
    defaults = (
        Hybrid.defaults
        | dict.fromkeys(GDN_FIELDS.values())
        | {
            "max_position_embeddings": 65536,
            "attention_bias": False,
            "layer_types": None,
            "linear_conv_kernel_dim": 4,
            "linear_allow_neg_eigval": True,
        }
    )
    harmless = (
        *Hybrid.harmless,
        *("linear_a_log_min", "linear_a_log_max", "linear_dt_min", "linear_dt_max", "linear_dt_init_floor"),
    )
    mixer_names = in_the_mixer(
        "linear_attn",
        {
            **{part: f"{part[0]}_proj.weight" for part in _QKV},
            **{f"{part}_conv": f"{part[0]}_conv1d.weight" for part in _QKV},
            "gate": "g_proj.weight",
            "decay": "a_proj.weight",
            "beta": "b_proj.weight",
            "a_log": "A_log",
            "dt_bias": "dt_bias",
            "output_norm": "o_norm.weight",
            "output": "o_proj.weight",
        },
    ) | in_a_block(
        {"attention_norm": "attention_layer_norm.weight", "mlp_norm": "feedforward_layer_norm.weight"}
    )
    fixed = {"qk_norm": "across_heads"}
    switches = ATTENTION_BIAS

    def suits(self, model: ModelConfig) -> bool:
        return super().suits(model) and len(set(self.write_mixers(model))) == 2  # their config insists

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = super().read(fields)
        layers = layers_of(fields)
        every = min(4, len(layers))
        kinds = fields["layer_types"] or [self.layer_types[(layer + 1) % every == 0] for layer in layers]
        keys |= self.read_mixers(fields, kinds)
        mixers = keys["attention"] if isinstance(keys["attention"], list) else [keys["attention"]]
        keys["norm_placement"] = ["pre" if mixer == "gdn" else "post" for mixer in mixers]

        gdn = {ours: fields[theirs] for ours, theirs in GDN_FIELDS.items()}
        gdn["heads"] = gdn["heads"] or keys["heads"]
        gdn["key_heads"] = gdn["key_heads"] or keys["heads"]
        gdn["key_dim"] = gdn["key_dim"] or int(0.75 * keys["dim"] / gdn["key_heads"])
        gdn["value_dim"] = gdn["value_dim"] or 2 * gdn["key_dim"]
        gdn |= {"negative_eigenvalues": fields["linear_allow_neg_eigval"], "norm_eps": _OUTPUT_NORM_EPS}
        return keys | {"gdn": gdn}

    def read_rope(self, fields: Fields) -> dict[str, Any]:
        has_base = rope_fields(fields).get("rope_theta", fields["rope_theta"]) is not None
        return super().read_rope(fields) if has_base else NO_ROPE

    def write(self, model: ModelConfig) -> Fields:
        fields = super().write(model) | write_gdn(model)
        if not rotates(model):
            fields |= {"rope_theta": None, "rope_scaling": None, "rope_parameters": {"rope_theta": None}}
        return fields | {
            "layer_types": self.write_mixers(model),
            "linear_allow_neg_eigval": model.gdn.negative_eigenvalues,
        }

    def published_key(self, key: str, model: ModelConfig) -> str:
        """transformers holds the norms under Llama's names, and saves them under these in all blocks."""
        layer = key.removeprefix("model.layers.").partition(".")[0]
        if layer.isdecimal() and model.attention_of(int(layer)) == "gdn":
            key = key.replace(".input_layernorm.", ".attention_layer_norm.")
            return key.replace(".post_attention_layernorm.", ".feedforward_layer_norm.")
        return key.replace(".feedforward_layer_norm.", ".post_attention_layernorm.")

    def other_places(self, spec: TensorSpec, model: ModelConfig) -> Iterator[list[Place]]:
        """transformers holds the three convolutions as one, and saves that in equal thirds."""
        yield from super().other_places(spec, model)
        if spec.kind != "conv":
            return
        (joined,) = self.joined_convolutions(spec, model)
        yield [joined]

        channels, _, size = joined.shape
        third = math.ceil(channels / 3)
        gdn = model.mixer_keys("gdn")
        part = spec.name.rpartition(".")[2].removesuffix("_conv")
        first = _QKV.index(part) * gdn.key_heads * gdn.key_dim  # among all channels
        places = []
        for index, letter in enumerate("qkv"):
            theirs = range(index * third, min((index + 1) * third, channels))
            shared = range(max(theirs.start, first), min(theirs.stop, first + spec.shape[0]))
            if shared:
                key = joined.key.replace("conv1d", f"{letter}_conv1d")
                box = Box.whole(spec.shape).narrow(0, range(shared.start - first, shared.stop - first))
                places.append(
                    Place(key, (len(theirs), 1, size), box, rows(shared.start - theirs.start, len(shared)))
                )
        yield places
