"""Kimi Linear: KDA between layers of latent attention without RoPE, and DeepSeek's experts."""

from collections.abc import Iterator
from typing import Any

from pretrain.arch.specs import Shape, TensorSpec
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields, Place
from pretrain.convert.hf.families.deepseek_v3 import DeepseekV3
from pretrain.convert.hf.families.hybrid import Hybrid, in_the_mixer
from pretrain.convert.hf.families.layers import layers_of, read_dense_layers, write_mlp_layer_types
from pretrain.convert.hf.families.rope import NO_ROPE, without_rope

_QKV = ("query", "key", "value")
_MOE = "model.layers.{layer}.block_sparse_moe."
# The published names of DeepSeek's fields.
_PUBLISHED = {
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
    "n_group": "num_expert_group",
    "norm_topk_prob": "moe_renormalize",
}
# Our keys, each with its name in `linear_attn_config` and then outside it.
_KDA = {
    "heads": ("num_heads", "linear_num_heads"),
    "head_dim": ("head_dim", "linear_head_dim"),
    "conv_size": ("short_conv_kernel_size", "linear_conv_kernel_dim"),
}


@FAMILIES.register("kimi_linear")
class KimiLinear(DeepseekV3, Hybrid):
    architecture = "KimiLinear"
    mixer = "kda"
    attention = "mla"
    defaults = DeepseekV3.defaults | {
        "num_key_value_heads": 32,
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": None,
        "num_local_experts": 256,
        "moe_intermediate_size": 1024,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.446,
        "layer_types": None,
        "linear_attn_config": {},
        "linear_num_heads": 32,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    aliases = {published: name for name, published in _PUBLISHED.items()} | {
        "num_experts": "num_local_experts",
        "model_max_length": "max_position_embeddings",
    }
    only = DeepseekV3.only | {"mla_use_nope": True, "moe_router_activation_func": "sigmoid"}
    names = {ours: name.replace(".mlp.", ".block_sparse_moe.") for ours, name in DeepseekV3.names.items()} | {
        **{ours: name for ours, name in DeepseekV3.names.items() if ours.startswith("mlp.")},
        "moe.experts.gate": _MOE + "experts.{expert}.w1.weight",
        "moe.experts.down": _MOE + "experts.{expert}.w2.weight",
        "moe.experts.up": _MOE + "experts.{expert}.w3.weight",
    }
    mixer_names = in_the_mixer(
        "self_attn",
        {
            **{f"{part}_conv": f"{part[0]}_conv1d.weight" for part in _QKV},
            **{part: f"{part[0]}_proj.weight" for part in _QKV},
            "decay_down": "f_a_proj.weight",
            "decay": "f_b_proj.weight",
            "gate_down": "g_a_proj.weight",
            "gate": "g_b_proj.weight",
            "beta": "b_proj.weight",
            "a_log": "A_log",
            "dt_bias": "dt_bias",
            "output_norm": "o_norm.weight",
        },
    )
    fixed = {"tie_embeddings": False}  # their class never ties its head

    def suits(self, model: ModelConfig) -> bool:
        return model.attention_kinds <= {"kda", "mla"}

    def read(self, fields: Fields) -> dict[str, Any]:
        linear = fields["linear_attn_config"]
        layers = layers_of(fields)
        if fields["layer_types"]:
            kinds = fields["layer_types"]
        elif "kda_layers" in linear and "full_attn_layers" in linear:  # they count from 1
            kinds = [self.layer_types[layer + 1 not in linear["kda_layers"]] for layer in layers]
        else:
            kinds = [self.layer_types[layer > 0 and layer % 4 == 0] for layer in layers]
        as_deepseek = {
            "head_dim": None,  # the published value is that of no layer
            "n_routed_experts": fields["num_experts"],
            "first_k_dense_replace": read_dense_layers(fields, fields["first_k_dense_replace"]),
        }
        kda = {ours: linear.get(inner, fields[outer]) for ours, (inner, outer) in _KDA.items()}
        return super().read(fields | as_deepseek) | self.read_mixers(fields, kinds) | {"kda": kda}

    def read_rope(self, fields: Fields) -> dict[str, Any]:
        return NO_ROPE

    def write(self, model: ModelConfig) -> Fields:
        fields = {
            _PUBLISHED.get(key, key): value for key, value in without_rope(super().write(model)).items()
        }
        kda = model.mixer_keys("kda")
        numbers = range(1, model.layers + 1)
        linear = {inner: getattr(kda, ours) for ours, (inner, _) in _KDA.items()} | {
            "kda_layers": [number for number in numbers if model.attention_of(number - 1) == "kda"],
            "full_attn_layers": [number for number in numbers if model.attention_of(number - 1) != "kda"],
        }
        return fields | write_mlp_layer_types(model) | {"linear_attn_config": linear, "mla_use_nope": True}

    def their_shape(self, spec: TensorSpec, shape: Shape) -> Shape:
        return (1, 1, *shape, 1) if spec.name.endswith(".a_log") else super().their_shape(spec, shape)

    def published_key(self, key: str, model: ModelConfig) -> str:
        """transformers holds both kinds of feed-forward layer as `mlp`, and saves both as the other."""
        key = key.replace(".forget_gate.", ".")
        layer = key.removeprefix("model.layers.").partition(".")[0]
        if layer.isdecimal() and model.is_sparse(int(layer)):
            return key.replace(".mlp.", ".block_sparse_moe.")
        return key.replace(".block_sparse_moe.", ".mlp.")

    def other_places(self, spec: TensorSpec, model: ModelConfig) -> Iterator[list[Place]]:
        yield from super().other_places(spec, model)
        if spec.kind == "conv":
            yield self.joined_convolutions(spec, model)
