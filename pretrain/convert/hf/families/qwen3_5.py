"""Qwen3-Next and Qwen3.5: Gated DeltaNet between layers of gated attention. They fuse it differently."""

from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.experts import SparseLlamaLike
from pretrain.convert.hf.families.hybrid import Hybrid, in_the_mixer
from pretrain.convert.hf.families.layers import layers_of, read_sparse_step
from pretrain.convert.hf.families.llama import in_a_block
from pretrain.convert.hf.families.rope import PARTIAL

GDN_FIELDS = {
    "heads": "linear_num_value_heads",
    "key_heads": "linear_num_key_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_size": "linear_conv_kernel_dim",
}
_GDN_NAMES = {
    **dict.fromkeys(("query_conv", "key_conv", "value_conv"), "conv1d.weight"),
    "a_log": "A_log",
    "dt_bias": "dt_bias",
    "output_norm": "norm.weight",
    "output": "out_proj.weight",
}


def write_gdn(model: ModelConfig) -> Fields:
    gdn = model.mixer_keys("gdn")
    return {theirs: getattr(gdn, ours) for ours, theirs in GDN_FIELDS.items()}


@FAMILIES.register("qwen3_5_text")
class Qwen35(Hybrid):
    architecture = "Qwen3_5"
    mixer = "gdn"
    defaults = Hybrid.defaults | {
        "num_key_value_heads": 4,
        "head_dim": 256,
        PARTIAL: 0.25,
        "layer_types": None,
        "full_attention_interval": 4,
        "linear_num_value_heads": 32,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    only = Hybrid.only | {"attn_output_gate": True}
    harmless = (*Hybrid.harmless, "mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    names = Hybrid.names | in_a_block({"attention.gate": "self_attn.q_proj.weight"})
    mixer_names = in_the_mixer(
        "linear_attn",
        _GDN_NAMES
        | dict.fromkeys(("query", "key", "value"), "in_proj_qkv.weight")
        | {"gate": "in_proj_z.weight", "beta": "in_proj_b.weight", "decay": "in_proj_a.weight"},
    )
    fixed = {"qk_norm": True, "zero_centered_norm": True, "attention_gate": True}

    def read(self, fields: Fields) -> dict[str, Any]:
        every = fields["full_attention_interval"]
        kinds = fields["layer_types"] or [
            "linear_attention" if (layer + 1) % every else "full_attention" for layer in layers_of(fields)
        ]
        gdn = {ours: fields[theirs] for ours, theirs in GDN_FIELDS.items()}
        return super().read(fields) | self.read_mixers(fields, kinds) | {"gdn": gdn}

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | write_gdn(model) | {"layer_types": self.write_mixers(model)}

    def groups_in(self, key: str, model: ModelConfig) -> int:
        return model.heads if key.endswith("q_proj.weight") else 1

    def published_key(self, key: str, model: ModelConfig) -> str:
        """The text model of a multimodal one keeps its prefix when it is saved alone."""
        return key.replace("model.language_model.", "model.")

    def ignores(self, key: str, model: ModelConfig) -> bool:
        return super().ignores(key, model) or key.startswith(("mtp.", "model.visual."))


@FAMILIES.register("qwen3_5_moe_text")
class Qwen35Moe(SparseLlamaLike, Qwen35):
    architecture = "Qwen3_5Moe"
    defaults = Qwen35.defaults | {
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    aliases = {}
    harmless = (*SparseLlamaLike.harmless, *Qwen35.harmless)
    names = (
        SparseLlamaLike.names
        | Qwen35.names
        | in_a_block(
            {f"moe.shared.{part}": f"mlp.shared_expert.{part}_proj.weight" for part in ("gate", "up", "down")}
            | {"moe.shared_gate": "mlp.shared_expert_gate.weight"}
        )
    )

    def read(self, fields: Fields) -> dict[str, Any]:
        unused = {"intermediate_size": fields["intermediate_size"] or fields["moe_intermediate_size"]}
        return super().read(fields | unused) | {"moe": self.read_routing(fields)}

    def read_routing(self, fields: Fields) -> dict[str, Any]:
        return super().read_routing(fields) | {
            "ffn_dim": fields["moe_intermediate_size"],
            "normalize": True,
            "shared_experts": 1,
            "shared_ffn_dim": fields["shared_expert_intermediate_size"],
            "shared_gate": True,
        }

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {
            "num_experts": model.moe.experts,
            "num_experts_per_tok": model.moe.top_k,
            "moe_intermediate_size": model.expert_width,
            "shared_expert_intermediate_size": model.shared_width or model.expert_width,
        }


@FAMILIES.register("qwen3_next")
class Qwen3Next(Qwen35Moe):
    architecture = "Qwen3Next"
    defaults = Qwen35Moe.defaults | {
        "intermediate_size": 5632,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }
    mixer_names = in_the_mixer(
        "linear_attn",
        _GDN_NAMES
        | dict.fromkeys(("query", "key", "value", "gate"), "in_proj_qkvz.weight")
        | dict.fromkeys(("beta", "decay"), "in_proj_ba.weight"),
    )

    def suits(self, model: ModelConfig) -> bool:
        return True

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = super().read(fields)
        moe = keys.pop("moe")
        if moe["experts"] and (layers := read_sparse_step(fields)):
            keys["moe"] = moe | layers | {"normalize": fields["norm_topk_prob"]}
        return keys

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {
            "norm_topk_prob": model.moe.normalize,
            "decoder_sparse_step": model.moe.every,
            "mlp_only_layers": list(range(model.moe.dense_layers)),
        }

    def groups_in(self, key: str, model: ModelConfig) -> int:
        """The projections go by key head, but the convolution does not."""
        return model.mixer_keys("gdn").key_heads if ".in_proj_" in key else super().groups_in(key, model)
