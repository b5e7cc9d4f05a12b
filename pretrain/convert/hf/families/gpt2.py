"""GPT-2: learned positions, and matrices that are stored as [in, out]."""

from collections.abc import Iterator
from typing import Any

from pretrain.arch.specs import TensorSpec
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields, Place
from pretrain.convert.hf.families.classic import Classic, read_activation, with_biases, write_activation

_RENAMED = {
    "dim": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "ffn_dim": "n_inner",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "layer_norm_epsilon",
}
_QKV = ("query", "key", "value")
_DROPOUTS = ("resid_pdrop", "embd_pdrop", "attn_pdrop")
_IN_A_BLOCK = {
    "attention_norm": "ln_1",
    "mlp_norm": "ln_2",
    **{f"attention.{part}": "attn.c_attn" for part in _QKV},
    "attention.output": "attn.c_proj",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}


@FAMILIES.register("gpt2")
class Gpt2(Classic):
    architecture = "GPT2"
    suffix = "LMHeadModel"
    defaults = {
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "n_positions": 1024,
        "vocab_size": 50257,
        "tie_word_embeddings": True,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
    }
    aliases = {
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    }
    only = Classic.only | {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    harmless = (
        *Classic.harmless,
        *_DROPOUTS,
        *("n_ctx", "task_specific_params", "reorder_and_upcast_attn", "summary_type", "summary_use_proj"),
        *("summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
    )
    names = (
        {
            "embedding": "transformer.wte.weight",
            "positions": "transformer.wpe.weight",
            "head": "lm_head.weight",
        }
        | with_biases({"final_norm": "transformer.ln_f"})
        | with_biases(_IN_A_BLOCK, "transformer.h.{layer}.")
    )
    unused_tensors = (".attn.bias", ".attn.masked_bias")

    def read(self, fields: Fields) -> dict[str, Any]:
        return {ours: fields[theirs] for ours, theirs in _RENAMED.items()} | {
            "ffn_dim": fields["n_inner"] or 4 * fields["n_embd"],
            "learned_positions": fields["n_positions"],
            "nope_every": 1,
            "norm": "layer",
            "activation": read_activation(fields, "activation_function"),
            **dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), True),
        }

    def write(self, model: ModelConfig) -> Fields:
        return {theirs: getattr(model, ours) for ours, theirs in _RENAMED.items()} | {
            "activation_function": write_activation(model),
            **dict.fromkeys(("n_positions", "max_position_embeddings"), model.learned_positions or 1),
            **dict.fromkeys(_DROPOUTS, 0.0),
        }

    def places(self, spec: TensorSpec, model: ModelConfig) -> list[Place]:
        (place,) = super().places(spec, model)
        part = spec.name.rpartition(".")[2].removesuffix("_bias")
        if ".c_" not in place.key:
            return [place]
        out, *inputs = spec.shape
        start, total = (_QKV.index(part) * out, 3 * out) if part in _QKV else (0, out)
        return [
            place._replace(
                shape=(*inputs, total), view=lambda theirs: theirs.swapaxes(0, -1)[start : start + out]
            )
        ]

    def other_places(self, spec: TensorSpec, model: ModelConfig) -> Iterator[list[Place]]:
        """OpenAI's own files hold the model without its head, and so lack the prefix."""
        yield [
            place._replace(key=place.key.removeprefix("transformer.")) for place in self.places(spec, model)
        ]
        yield from super().other_places(spec, model)
