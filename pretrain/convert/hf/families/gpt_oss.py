"""gpt-oss: attention sinks, biases everywhere, and stacked experts with a clamped GLU."""

from typing import Any

from pretrain.arch.specs import TensorSpec
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields, Place
from pretrain.convert.hf.families.experts import SparseLlamaLike
from pretrain.convert.hf.families.layers import read_windows, write_windows
from pretrain.convert.hf.families.llama import ATTENTION_BIAS, in_a_block
from pretrain.convert.hf.families.rope import ORIGINAL
from pretrain.sharding.boxes import Box


@FAMILIES.register("gpt_oss")
class GptOss(SparseLlamaLike):
    architecture = "GptOss"
    defaults = SparseLlamaLike.defaults | {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": None,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    aliases = {"num_experts": "num_local_experts"}
    only = SparseLlamaLike.only | {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    harmless = (*SparseLlamaLike.harmless, "experts_per_token", "initial_context_length")
    names = SparseLlamaLike.names | in_a_block(
        {"attention.sinks": "self_attn.sinks", "moe.router": "mlp.router.weight"}
        | {"moe.router_bias": "mlp.router.bias"}
        | {
            f"moe.experts.{ours}{bias}": f"mlp.experts.{theirs}_proj{bias}"
            for ours, theirs in {"gate": "gate_up", "up": "gate_up", "down": "down"}.items()
            for bias in ("", "_bias")
        }
    )
    fixed = {"attention_sinks": True, "activation": "clamped_swiglu"}
    switches = ATTENTION_BIAS

    def read(self, fields: Fields) -> dict[str, Any]:
        if fields["rope_parameters"] is None:
            yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}
            fields = fields | {"rope_parameters": yarn}
        return super().read(fields) | {
            "window": read_windows(fields, lambda layer: layer % 2 == 0),
            "moe": self.read_routing(fields) | {"router_bias": True, "expert_bias": True},
        }

    def write(self, model: ModelConfig) -> Fields:
        oss_fields = {
            "intermediate_size": model.expert_width,
            "num_local_experts": model.moe.experts,
            "num_experts_per_tok": model.moe.top_k,
        }
        return super().write(model) | write_windows(model, unused=128) | oss_fields

    def places(self, spec: TensorSpec, model: ModelConfig) -> list[Place]:
        """Their experts are one stack of [in, out], in which gate and up alternate by column."""
        if ".experts." not in spec.name:
            return super().places(spec, model)
        (experts, out, *inputs) = spec.shape
        key = self.their_name(spec.name)
        first = int(".experts.up" in spec.name)
        step = 2 if "gate_up" in key else 1
        shape = (experts, *inputs, step * out)
        whole = Box.whole(spec.shape)
        return [Place(key, shape, whole, lambda theirs: theirs[..., first::step].swapaxes(1, -1))]
