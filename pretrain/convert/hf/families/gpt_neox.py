"""GPT-NeoX and Pythia: attention and the feed-forward layer side by side, and partial RoPE."""

from collections.abc import Iterator
from typing import Any

from pretrain.arch.specs import TensorSpec
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields, Place
from pretrain.convert.hf.families.classic import Classic, read_activation, with_biases, write_activation
from pretrain.convert.hf.families.rope import PARTIAL, ROPE_DEFAULTS, read_rope, write_rope
from pretrain.convert.hf.families.views import part_of_each_head
from pretrain.errors import UserError

_RENAMED = {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "layer_norm_eps",
    "parallel_block": "use_parallel_residual",
    "output_bias": "attention_bias",
    "qkv_bias": "attention_bias",
}
_QKV = ("query", "key", "value")
_IN_A_BLOCK = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{f"attention.{part}": "attention.query_key_value" for part in _QKV},
    "attention.output": "attention.dense",
    "mlp.up": "mlp.dense_h_to_4h",
    "mlp.down": "mlp.dense_4h_to_h",
}


@FAMILIES.register("gpt_neox")
class GptNeoX(Classic):
    architecture = "GPTNeoX"
    defaults = ROPE_DEFAULTS | {
        "hidden_size": 6144,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "intermediate_size": 24576,
        "vocab_size": 50432,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "layer_norm_eps": 1e-5,
        "hidden_act": "gelu",
        "use_parallel_residual": True,
        "attention_bias": True,
        "rotary_emb_base": 1e4,
        "rotary_pct": 0.25,
        "head_dim": None,  # no field of their class, but their RoPE reads it
    }
    harmless = (*Classic.harmless, "attention_dropout", "hidden_dropout", "classifier_dropout", "is_decoder")
    names = (
        {"embedding": "gpt_neox.embed_in.weight", "head": "embed_out.weight"}
        | with_biases({"final_norm": "gpt_neox.final_layer_norm"})
        | with_biases(_IN_A_BLOCK, "gpt_neox.layers.{layer}.")
    )
    unused_tensors = (".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq")

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = {ours: fields[theirs] for ours, theirs in _RENAMED.items()}
        if fields["head_dim"] not in (None, head_dim := keys["dim"] // keys["heads"]):
            raise UserError(f"head_dim={fields['head_dim']!s:.80} has no counterpart here. Use {head_dim}.")
        rope = fields | {"rope_theta": fields["rotary_emb_base"], PARTIAL: fields["rotary_pct"]}
        fixed = {"norm": "layer", "mlp_bias": True, "activation": read_activation(fields, "hidden_act")}
        return keys | fixed | read_rope(rope, head_dim)

    def write(self, model: ModelConfig) -> Fields:
        fields = {theirs: getattr(model, ours) for ours, theirs in _RENAMED.items()} | write_rope(model, True)
        rope = {"rotary_emb_base": model.rope_theta, "rotary_pct": fields[PARTIAL]}
        return fields | rope | {"hidden_act": write_activation(model)}

    def places(self, spec: TensorSpec, model: ModelConfig) -> list[Place]:
        """Each head's query, key and value lie together."""
        (place,) = super().places(spec, model)
        part = spec.name.rpartition(".")[2].removesuffix("_bias")
        if part not in _QKV:
            return [place]
        view = part_of_each_head(model.heads, _QKV.index(part) * model.head_size, model.head_size)
        return [place._replace(shape=(3 * model.dim, *spec.shape[1:]), view=view)]

    def other_places(self, spec: TensorSpec, model: ModelConfig) -> Iterator[list[Place]]:
        yield from super().other_places(spec, model)
        if spec.name == "head":
            yield [place._replace(key="lm_head.weight") for place in self.places(spec, model)]
