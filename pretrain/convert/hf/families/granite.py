"""Granite 4: Mamba-2 and attention, constant multipliers, and experts beside a shared layer or that alone."""

from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.hybrid import Hybrid, in_the_mixer
from pretrain.convert.hf.families.layers import layers_of
from pretrain.convert.hf.families.llama import ATTENTION_BIAS, in_a_block
from pretrain.convert.hf.families.mamba2 import MAMBA2_NAMES, read_step_limits, write_step_limits
from pretrain.convert.hf.families.rope import NO_ROPE, rotates
from pretrain.errors import UserError

_MULTIPLIERS = {
    "embedding_multiplier": "embedding_multiplier",
    "residual_multiplier": "residual_multiplier",
    "logit_divisor": "logits_scaling",
}
_MAMBA2 = {
    "heads": "mamba_n_heads",
    "state_dim": "mamba_d_state",
    "groups": "mamba_n_groups",
    "conv_size": "mamba_d_conv",
    "conv_bias": "mamba_conv_bias",
    "bias": "mamba_proj_bias",
}
_FEED_FORWARDS = {"mlp": "shared_mlp", "moe.shared": "shared_mlp", "moe.experts": "block_sparse_moe"}
_LINEARS = {"gate": "input_linear", "up": "input_linear", "down": "output_linear"}
# As transformers 5 holds them, and as they are published.
_RENAMED = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}


@FAMILIES.register("granitemoehybrid")
class GraniteMoeHybrid(Hybrid):
    architecture = "GraniteMoeHybrid"
    mixer = "mamba2"
    layer_types = ("mamba", "attention")  # transformers 4 knows only these
    defaults = (
        Hybrid.defaults
        | dict.fromkeys(_MULTIPLIERS.values(), 1.0)
        | {
            "max_position_embeddings": 2048,
            "attention_bias": False,
            "attention_multiplier": 1.0,
            "position_embedding_type": None,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 1024,
            "layer_types": None,
            "mamba_n_heads": 128,
            "mamba_expand": 2,
            "mamba_d_state": 256,
            "mamba_n_groups": 1,
            "mamba_d_conv": 4,
            "mamba_conv_bias": True,
            "mamba_proj_bias": False,
            "time_step_limit": None,
        }
    )
    aliases = {"layers_block_type": "layer_types"}
    harmless = (
        *Hybrid.harmless,
        *("output_router_logits", "router_aux_loss_coef", "mamba_chunk_size", "mamba_d_head"),
    )
    names = Hybrid.names | in_a_block(
        {
            f"{ours}.{part}": f"{theirs}.{linear}.weight"
            for ours, theirs in _FEED_FORWARDS.items()
            for part, linear in _LINEARS.items()
        }
        | {"moe.router": "block_sparse_moe.router.layer.weight"}
    )
    mixer_names = in_the_mixer("mamba", MAMBA2_NAMES)
    switches = ATTENTION_BIAS

    def suits(self, model: ModelConfig) -> bool:
        return True

    def volunteers(self, model: ModelConfig) -> bool:
        return super().volunteers(model) or any(getattr(model, key) != 1 for key in _MULTIPLIERS)

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = super().read(fields)
        keys |= self.read_mixers(fields, fields["layer_types"] or ["mamba"] * len(layers_of(fields)))
        keys |= {ours: fields[theirs] for ours, theirs in _MULTIPLIERS.items()}
        keys["attention_scale"] = fields["attention_multiplier"]

        mamba2 = {ours: fields[theirs] for ours, theirs in _MAMBA2.items()}
        mamba2["head_dim"], left_over = divmod(fields["mamba_expand"] * keys["dim"], mamba2["heads"])
        if left_over:
            raise UserError(f"mamba_n_heads={mamba2['heads']} must divide mamba_expand × hidden_size.")
        keys["mamba2"] = mamba2 | read_step_limits(fields["time_step_limit"])

        if not fields["num_local_experts"]:
            return keys | {"ffn_dim": fields["shared_intermediate_size"]}
        moe = {
            "experts": fields["num_local_experts"],
            "top_k": fields["num_experts_per_tok"],
            "normalize": True,
            "shared_experts": 1,
            "shared_ffn_dim": fields["shared_intermediate_size"],
        }
        return keys | {"moe": moe}

    def read_rope(self, fields: Fields) -> dict[str, Any]:
        return super().read_rope(fields) if fields["position_embedding_type"] == "rope" else NO_ROPE

    def write(self, model: ModelConfig) -> Fields:
        mamba2 = model.mixer_keys("mamba2")
        fields = super().write(model) | write_step_limits(model)
        fields |= {theirs: getattr(model, ours) for ours, theirs in _MULTIPLIERS.items()}
        fields |= {theirs: getattr(mamba2, ours) for ours, theirs in _MAMBA2.items()}
        # Their layer's width is a whole multiple of the stream's. Any other changes when it is read back.
        expand, left_over = divmod(mamba2.heads * mamba2.head_dim, model.dim)
        if left_over:
            expand = mamba2.heads
        sparse = model.moe.experts > 0
        return fields | {
            "layer_types": self.write_mixers(model),
            "attention_multiplier": model.attention_scale or model.head_size**-0.5,
            "position_embedding_type": "rope" if rotates(model) else "nope",
            "mamba_expand": expand,
            "mamba_d_head": expand * model.dim // mamba2.heads,
            "num_local_experts": model.moe.experts,
            "num_experts_per_tok": model.moe.top_k if sparse else 0,
            "intermediate_size": model.expert_width if sparse else model.ffn_dim,
            "shared_intermediate_size": (sparse and model.shared_width) or model.ffn_dim,
        }

    def published_key(self, key: str, model: ModelConfig) -> str:
        for held, published in _RENAMED.items():
            key = key.replace(f"block_sparse_moe.{held}", f"block_sparse_moe.{published}")
        return key
