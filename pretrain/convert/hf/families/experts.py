"""What the sparse families share."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from pretrain.arch.activations import activation_of
from pretrain.arch.specs import TensorSpec
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import Fields, Place
from pretrain.convert.hf.families.layers import layers_of
from pretrain.convert.hf.families.llama import LlamaLike
from pretrain.sharding.boxes import Box

_MLP = "model.layers.{layer}.mlp."
BIAS_RATE = 0.001  # of an imported model's routing biases, for which config.json has no field


class SparseLlamaLike(LlamaLike):
    aliases = {"num_local_experts": "num_experts"}
    harmless = (*LlamaLike.harmless, "output_router_logits", "router_aux_loss_coef")
    names = LlamaLike.names | {
        "moe.router": _MLP + "gate.weight",
        **{
            f"moe.experts.{part}": f"{_MLP}experts.{{expert}}.{part}_proj.weight"
            for part in ("gate", "up", "down")
        },
        **{
            f"moe.shared.{part}": f"{_MLP}shared_experts.{part}_proj.weight"
            for part in ("gate", "up", "down")
        },
    }

    def suits(self, model: ModelConfig) -> bool:
        return model.moe.experts > 0

    def read_routing(self, fields: Fields) -> dict[str, Any]:
        return {"experts": fields["num_experts"], "top_k": fields["num_experts_per_tok"]}

    def lost_traits(self, model: ModelConfig) -> list[str]:
        """The dense layers' width is lost only along with those layers, whose key is the one to name."""
        return [key for key in super().lost_traits(model) if key != "ffn_dim"]

    def other_places(self, spec: TensorSpec, model: ModelConfig) -> Iterator[list[Place]]:
        """transformers 5 can also save the experts as it holds them: stacked, with gate above up."""
        yield from super().other_places(spec, model)
        if not spec.name.endswith(("experts.gate", "experts.up", "experts.down")):
            return
        part = spec.name.rpartition(".")[2]
        module = self.places(spec, model)[0].key.partition(".experts.")[0]
        whole = Box.whole(spec.shape)
        if part == "down" or not activation_of(model).gated:
            yield [Place(f"{module}.experts.{part}_proj", spec.shape, whole)]
        else:
            experts, rows, dim = spec.shape
            half = itemgetter((slice(None), slice(rows, None) if part == "up" else slice(rows)))
            yield [Place(f"{module}.experts.gate_up_proj", (experts, 2 * rows, dim), whole, half)]


_GROUPED = {
    "experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "ffn_dim": "moe_intermediate_size",
    "shared_experts": "n_shared_experts",
    "dense_layers": "first_k_dense_replace",
    "groups": "n_group",
    "top_groups": "topk_group",
    "normalize": "norm_topk_prob",
    "gate_scale": "routed_scaling_factor",
}


class GroupRouted(SparseLlamaLike):
    """DeepSeek-V3's experts: dense layers first, then biased sigmoid scores within the best groups."""

    defaults = SparseLlamaLike.defaults | {
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    aliases = {"num_local_experts": "n_routed_experts"}
    harmless = (*SparseLlamaLike.harmless, "num_mtp_layers", "num_nextn_predict_layers")
    names = SparseLlamaLike.names | {"moe.balance": _MLP + "gate.e_score_correction_bias"}

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = super().read(fields)
        moe = {ours: fields[theirs] for ours, theirs in _GROUPED.items()}
        if moe["dense_layers"] >= len(layers_of(fields)):
            return keys
        return keys | {"moe": moe | {"score": "sigmoid", "bias_rate": BIAS_RATE}}

    def write(self, model: ModelConfig) -> Fields:
        fields = super().write(model) | {"num_nextn_predict_layers": 0}
        if not model.moe.experts:
            return fields | {"first_k_dense_replace": model.layers}
        fields |= {theirs: getattr(model.moe, ours) for ours, theirs in _GROUPED.items()}
        shared = max(1, model.shared_width // model.expert_width)  # their layer always has these tensors
        return fields | {"moe_intermediate_size": model.expert_width, "n_shared_experts": shared}

    def ignores(self, key: str, model: ModelConfig) -> bool:
        """The layer after the last is for multi-token prediction."""
        return super().ignores(key, model) or key.startswith(f"model.layers.{model.layers}.")
