"""Writes a Llama-shaped model as one GGUF file, for llama.cpp. It holds one tensor in memory at a time."""

import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.arch.model import model_specs, parameter_count
from pretrain.arch.rope import rotation
from pretrain.arch.specs import TensorSpec, state_name
from pretrain.checkpoint.catalog import draft_of
from pretrain.checkpoint.reader import Reader
from pretrain.config.model import ModelConfig
from pretrain.console import progress_bar
from pretrain.convert.hf.export import as_exported, context_length
from pretrain.convert.hf.families import to_transformers
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.errors import Failure, UserError
from pretrain.files import publish
from pretrain.sharding.boxes import Box

_NAMES = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.output": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.gate": "ffn_gate",
    "mlp.up": "ffn_up",
    "mlp.down": "ffn_down",
}
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has its ways of splitting a text built in, and a file can only name one of them.
_SPLITTINGS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_LLAMA_3_WORDS, "bytes"): "llama-bpe",
    (_LLAMA_3_WORDS.replace("{1,3}", ""), "bytes"): "qwen2",
}
_INSTEAD = "Export it for transformers, and convert that with llama.cpp's convert_hf_to_gguf.py."


def export_gguf(reader: Reader, out: Path, dtype: str) -> None:
    try:
        import gguf
    except ImportError:
        raise UserError("--format gguf needs the gguf package: pip install 'pretrain[gguf]'.") from None

    reader = as_exported(reader)
    model = reader.config.model
    _check_model(model)
    if not reader.tokenizer:
        raise UserError(f"{reader.path} has no tokenizer, and a GGUF file must hold one.")
    out = out.expanduser().absolute()
    if out.exists():
        raise UserError(f"{out} already exists. Give --out a new file, such as model.gguf.")

    draft = draft_of(out.with_name(f"{out.name}.{secrets.token_hex(4)}"))
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_file_type(
        gguf.LlamaFileType.MOSTLY_BF16 if dtype == "bfloat16" else gguf.LlamaFileType.ALL_F32
    )
    _add_shape(writer, model, context_length(reader))
    _add_tokenizer(writer, load_tokenizer(reader.tokenizer), model.vocabulary)

    specs = list(model_specs(model).values())
    types = gguf.GGMLQuantizationType
    kinds = [types.BF16 if dtype == "bfloat16" and not spec.is_vector else types.F32 for spec in specs]
    for spec, kind in zip(specs, kinds, strict=True):
        size = spec.size * gguf.GGML_QUANT_SIZES[kind][1]
        writer.add_tensor_info(_name(spec), spec.shape, np.dtype(np.float32), size, kind)
    slowing = _rope_slowing(model)
    if slowing is not None:
        writer.add_tensor_info("rope_freqs.weight", slowing.shape, slowing.dtype, slowing.nbytes)

    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress_bar("Exporting", parameter_count(model)) as advance:
            for spec, kind in zip(specs, kinds, strict=True):
                writer.write_tensor_data(gguf.quantize(_values(reader, spec), kind))
                advance(spec.size)
        if slowing is not None:
            writer.write_tensor_data(slowing)
        writer.close()
        publish(draft, out)
    except OSError as error:
        raise Failure(f"Cannot write {out}: {error.strerror or error}.") from None
    finally:
        draft.unlink(missing_ok=True)


def _check_model(model: ModelConfig) -> None:
    family = to_transformers(model, "llama")["model_type"]
    if family != "llama":
        raise UserError(f"--format gguf writes Llama-shaped models, and this one is a {family}. {_INSTEAD}")
    for key in ("qkv_bias", "output_bias", "mlp_bias"):
        if getattr(model, key):
            raise UserError(f"--format gguf does not write model.{key}. {_INSTEAD}")
    if model.rope_scaling and model.rope_scaling.rope_type not in ("linear", "llama3"):
        raise UserError(f"--format gguf does not write {model.rope_scaling.rope_type} RoPE. {_INSTEAD}")


def _name(spec: TensorSpec) -> str:
    if not spec.is_in_block:
        return f"{_NAMES[spec.name]}.weight"
    _, layer, name = spec.name.split(".", 2)
    return f"blk.{layer}.{_NAMES[name]}.weight"


def _values(reader: Reader, spec: TensorSpec) -> np.ndarray:
    values = np.empty(spec.shape, np.float32)
    reader.fill(state_name(spec.name), [(Box.whole(spec.shape), values)])
    if spec.name.endswith((".query", ".key")):
        # Our RoPE pairs a head's two halves, and llama.cpp's pairs neighbours.
        halves = values.reshape(-1, 2, reader.config.model.head_size // 2, spec.shape[1])
        return halves.swapaxes(1, 2).reshape(spec.shape)
    return values


def _rope_slowing(model: ModelConfig) -> np.ndarray | None:
    """What divides each rotary frequency. At position 1, an angle is its frequency."""
    if not model.rope_scaling:
        return None
    plain, scaled = (
        rotation(variant, np.array([1]))
        for variant in (model.model_copy(update={"rope_scaling": None}), model)
    )
    angles = [np.arctan2(tables["sin"][0], tables["cos"][0]) for tables in (plain, scaled)]
    return (angles[0] / angles[1]).astype(np.float32)


def _add_shape(writer: Any, model: ModelConfig, context: int) -> None:
    writer.add_vocab_size(model.vocabulary)
    writer.add_context_length(context)
    writer.add_embedding_length(model.dim)
    writer.add_block_count(model.layers)
    writer.add_feed_forward_length(model.ffn_dim)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.key_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_rope_dimension_count(model.head_size)
    writer.add_rope_freq_base(model.rope_theta)
    writer.add_layer_norm_rms_eps(model.norm_eps)


def _steps(step: dict[str, Any]) -> Iterator[str]:
    """A pre-tokenizer, in the terms of `_SPLITTINGS`."""
    kind = step.get("type")
    if kind == "Sequence":
        for inner in step["pretokenizers"]:
            yield from _steps(inner)
    elif kind == "ByteLevel" and not step.get("add_prefix_space"):
        yield "words" if step.get("use_regex", True) else "bytes"
    elif kind == "Digits" and step.get("individual_digits"):
        yield "digits"
    elif kind == "Split" and step.get("behavior") == "Isolated" and not step.get("invert"):
        yield step["pattern"].get("Regex", "")
    else:
        yield str(kind)


def _splitting(rules: dict[str, Any]) -> str:
    bpe = rules["model"]
    steps = tuple(_steps(rules.get("pre_tokenizer") or {}))
    name = "gpt-2" if steps == ("bytes",) and not bpe.get("merges") else _SPLITTINGS.get(steps)
    takes_whole_words = name == "llama-bpe"  # llama.cpp ties `ignore_merges` to this name
    normalizes = rules.get("normalizer") and name != "qwen2"  # Qwen's NFC is not applied by llama.cpp either
    if (
        not name
        or bpe.get("type") != "BPE"
        or normalizes
        or bool(bpe.get("ignore_merges")) != takes_whole_words
    ):
        raise UserError(
            f"--format gguf does not know how llama.cpp would split text as this tokenizer does. {_INSTEAD}"
        )
    return name


def _add_tokenizer(writer: Any, tokenizer: Tokenizer, rows: int) -> None:
    from gguf import TokenType

    rules = json.loads(tokenizer.backend.to_str())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitting(rules))

    tokens = {index: (text, TokenType.NORMAL) for text, index in rules["model"]["vocab"].items()}
    for added in rules["added_tokens"]:
        tokens[added["id"]] = (
            added["content"],
            TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED,
        )
    listed = [tokens.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(rows)]
    writer.add_token_list([text for text, _ in listed])
    writer.add_token_types([kind for _, kind in listed])
    # llama.cpp wants at least one merge. Byte-level text has no such letter, so this one never applies.
    writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]] or ["\u2581 \u2581"])

    if tokenizer.eos_id is not None:
        writer.add_eos_token_id(tokenizer.eos_id)
    opener = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    if opener is not None:
        writer.add_bos_token_id(opener)
    writer.add_add_bos_token(tokenizer.bos_id is not None)
    settings = json.loads(tokenizer.files["tokenizer_config.json"])
    if template := tokenizer.files.get("chat_template.jinja") or settings.get("chat_template"):
        writer.add_chat_template(template)
