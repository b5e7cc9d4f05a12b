"""DeepSeek-V3: multi-head latent attention, and experts that are chosen by group. GLM-4.7-Flash is alike."""

from typing import Any

from pretrain.arch.specs import TensorSpec
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields, Place
from pretrain.convert.hf.families.experts import GroupRouted
from pretrain.convert.hf.families.layers import read_dense_layers, write_mlp_layer_types
from pretrain.convert.hf.families.llama import in_a_block
from pretrain.convert.hf.families.rope import rope_fields
from pretrain.convert.hf.families.views import View, part_of_each_head, rows, unpaired
from pretrain.errors import UserError

_LATENT = {
    "query_down": "q_a_proj",
    "query_norm": "q_a_layernorm",
    "kv_down": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "key": "kv_b_proj",
    "value": "kv_b_proj",
}


def _head_parts(model: ModelConfig) -> tuple[int, int, int]:
    """A key's rotary and plain features, and a value's."""
    rotary = model.rope_size
    return rotary, model.head_size - rotary, model.mla.value_dim or model.head_size - rotary


@FAMILIES.register("deepseek_v3")
class DeepseekV3(GroupRouted):
    architecture = "DeepseekV3"
    defaults = GroupRouted.defaults | {
        "num_key_value_heads": 128,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    }
    only = GroupRouted.only | {
        "rope_interleave": True,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    }
    harmless = (*GroupRouted.harmless, "qk_head_dim", "ep_size", "aux_loss_alpha", "seq_aux")
    names = GroupRouted.names | in_a_block(
        {f"attention.{ours}": f"self_attn.{theirs}.weight" for ours, theirs in _LATENT.items()}
    )
    fixed = {"attention": "mla"}

    def suits(self, model: ModelConfig) -> bool:
        return model.attention == "mla"

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = super().read(fields)
        rotary = fields["qk_rope_head_dim"]
        for key, only in ("head_dim", rotary), ("num_key_value_heads", keys["heads"]):
            if fields[key] not in (None, only):
                raise UserError(f"{key}={fields[key]!s:.80} has no counterpart here. It should be {only}.")
        scaling = keys["rope_scaling"]
        if scaling and scaling["rope_type"] != "yarn" and rope_fields(fields).get("mscale_all_dim"):
            raise UserError("mscale_all_dim has no counterpart here, except with yarn.")
        latent = {"query_rank": "q_lora_rank", "kv_rank": "kv_lora_rank", "value_dim": "v_head_dim"}
        return keys | {
            "head_dim": rotary + fields["qk_nope_head_dim"],
            "rope_dim": rotary,
            "mla": {ours: fields[theirs] for ours, theirs in latent.items()},
        }

    def write(self, model: ModelConfig) -> Fields:
        rotary, plain, value = _head_parts(model)
        return super().write(model) | {
            "q_lora_rank": model.mla.query_rank,
            "kv_lora_rank": model.mla.kv_rank,
            "head_dim": rotary,
            "qk_rope_head_dim": rotary,
            "qk_nope_head_dim": plain,
            "v_head_dim": value,
        }

    def places(self, spec: TensorSpec, model: ModelConfig) -> list[Place]:
        places = super().places(spec, model)
        part = spec.name.partition(".attention.")[2]
        if not (part and model.attends(spec.units[0] - 1)):
            return places
        place = places[0]
        (rotary, plain, value) = _head_parts(model)
        rank = model.mla.kv_rank

        def span(start: int, count: int, view: View) -> Place:
            return place._replace(box=place.box.narrow(0, range(start, start + count)), view=view)

        if part == "kv_down":
            return [span(0, rank, rows(0, rank)), span(rank, rotary, unpaired(rotary, rank))]
        if part in ("key", "value"):
            view = part_of_each_head(model.heads, *((0, plain) if part == "key" else (plain, value)))
            return [place._replace(shape=(model.heads * (plain + value), rank), view=view)]
        if part == "query":  # a head's rotary rows come first here, and last there
            if model.mla.query_rank:
                place = place._replace(key=place.key.replace("q_proj", "q_b_proj"))
            places = []
            for head in range(0, spec.shape[0], model.head_size):
                places.append(span(head, rotary, unpaired(rotary, head + plain, head + model.head_size)))
                places.append(span(head + rotary, plain, rows(head, plain)))
        return places


@FAMILIES.register("glm4_moe_lite")
class Glm4MoeLite(DeepseekV3):
    architecture = "Glm4MoeLite"
    defaults = DeepseekV3.defaults | {
        "num_key_value_heads": 20,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
        "mlp_layer_types": None,
    }
    aliases = DeepseekV3.aliases | {"head_dim": "qk_rope_head_dim"}

    def read(self, fields: Fields) -> dict[str, Any]:
        """transformers does not read the published `first_k_dense_replace`."""
        return super().read(fields | {"first_k_dense_replace": read_dense_layers(fields, default=1)})

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | write_mlp_layer_types(model)
