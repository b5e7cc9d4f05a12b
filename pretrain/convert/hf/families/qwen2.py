"""Qwen2: biases on queries, keys and values, and a window in the later layers."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import FAMILIES, Fields
from pretrain.convert.hf.families.layers import first_window, read_windows, write_windows
from pretrain.convert.hf.families.llama import LlamaLike

if TYPE_CHECKING:
    from pretrain.data.tokenizer.vocabulary import Tokenizer

_PLAIN = "import transformers\n\n\nclass PlainTokenizer(transformers.PreTrainedTokenizerFast):\n    pass\n"


class QwenLike(LlamaLike):
    defaults = LlamaLike.defaults | {
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    }

    def read(self, fields: Fields) -> dict[str, Any]:
        keys = super().read(fields)
        if fields["use_sliding_window"]:
            keys["window"] = read_windows(fields, lambda layer: layer >= fields["max_window_layers"])
        return keys

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | write_windows(model) | {"use_sliding_window": bool(first_window(model))}


@FAMILIES.register("qwen2")
class Qwen2(QwenLike):
    architecture = "Qwen2"
    harmless = (*QwenLike.harmless, "use_mrope")
    fixed = {"qkv_bias": True}

    def exported_tokenizer(self, tokenizer: "Tokenizer") -> "Tokenizer":
        """transformers 5 splits a Qwen2 model's text by Qwen's rules, unless the tokenizer has an `auto_map`.

        The class that this names is there for those who pass `trust_remote_code`; nobody else runs it.
        """
        settings = json.loads(tokenizer.files["tokenizer_config.json"])
        if settings.get("tokenizer_class", "").startswith("Qwen2"):
            return tokenizer
        settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}
        files = {"tokenizer_config.json": json.dumps(settings, indent=2), "tokenization_plain.py": _PLAIN}
        return dataclasses.replace(tokenizer, files=tokenizer.files | files)
