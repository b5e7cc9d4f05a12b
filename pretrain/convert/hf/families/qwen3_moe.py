"""Qwen3's mixture of experts: every Nth layer is sparse, and all layers have the same window."""

from collections.abc import Iterator
from typing import Any

from pretrain.arch.specs import TensorSpec
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields, Place
from pretrain.convert.hf.families.experts import SparseLlamaLike
from pretrain.convert.hf.families.layers import first_window, read_sparse_step
from pretrain.convert.hf.families.llama import ATTENTION_BIAS


def _transposed(stack: Place) -> Place:
    experts, rows, columns = stack.shape
    view = stack.view or (lambda theirs: theirs)
    return stack._replace(shape=(experts, columns, rows), view=lambda theirs: view(theirs.swapaxes(1, 2)))


@FAMILIES.register("qwen3_moe")
class Qwen3Moe(SparseLlamaLike):
    architecture = "Qwen3Moe"
    defaults = SparseLlamaLike.defaults | {
        "num_key_value_heads": 4,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
        "attention_bias": False,
    }
    fixed = {"qk_norm": True}
    switches = ATTENTION_BIAS
    harmless = (*SparseLlamaLike.harmless, "max_window_layers")

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = super().read(fields)
        keys["window"] = fields["sliding_window"] if fields["use_sliding_window"] else None
        if layers := read_sparse_step(fields):
            sizes = {"ffn_dim": fields["moe_intermediate_size"], "normalize": fields["norm_topk_prob"]}
            keys["moe"] = self.read_routing(fields) | layers | sizes
        return keys

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {
            "sliding_window": first_window(model),
            "use_sliding_window": bool(first_window(model)),
            "num_experts": model.moe.experts,
            "num_experts_per_tok": model.moe.top_k,
            "moe_intermediate_size": model.expert_width,
            "norm_topk_prob": model.moe.normalize,
            "decoder_sparse_step": model.moe.every,
            "mlp_only_layers": list(range(model.moe.dense_layers)),
        }

    def other_places(self, spec: TensorSpec, model: ModelConfig) -> Iterator[list[Place]]:
        """Qwen3-VL is published with its stacks of experts transposed."""
        for places in super().other_places(spec, model):
            yield places
            if "expert" in spec.axes:
                yield [_transposed(place) for place in places]
