"""An export's tokenizer and special ids, with the habits that the model was trained with."""

import dataclasses
import json
from typing import Any

import tokenizers

from pretrain.convert.hf.families import SPECIAL_IDS
from pretrain.data.tokenizer.vocabulary import PLAIN_CLASS, Tokenizer


def as_trained(tokenizer: Tokenizer) -> Tokenizer:
    """In transformers 4 and 5, it gives a text the ids that `pretrain generate` does."""
    backend = tokenizer.whole_texts()
    _open_with(backend, tokenizer.bos_id)
    settings = _portable(json.loads(tokenizer.files["tokenizer_config.json"]), backend)
    if tokenizer.bos_id is not None and not settings.get("bos_token"):
        settings["bos_token"] = backend.id_to_token(tokenizer.bos_id)
    if tokenizer.eos_id is not None and (end := backend.id_to_token(tokenizer.eos_id)):
        templates = [text for name, text in tokenizer.files.items() if name.startswith("chat_template")]
        ends_turns = "eos_token" in str([settings.get("chat_template"), *templates])
        is_added = tokenizer.eos_id in backend.get_added_tokens_decoder()
        if is_added and not (ends_turns and settings.get("eos_token")):
            settings["eos_token"] = end
        elif not settings.get("eos_token"):  # transformers would also find an ordinary token inside words
            settings["eos_token"] = {"__type": "AddedToken", "content": end, "single_word": True}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2)}
    return dataclasses.replace(tokenizer, files=tokenizer.files | files)


def _open_with(backend: tokenizers.Tokenizer, start: int | None) -> None:
    """A prompt gets the start token and no other: after an end token, the model would begin a new text."""
    if backend.encode("").ids == ([] if start is None else [start]):
        return
    backend.post_processor = None
    if start is not None:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="start $A",
            pair="start $A start $B",
            special_tokens=[{"id": "start", "ids": [start], "tokens": [backend.id_to_token(start)]}],
        )


def _portable(settings: dict[str, Any], backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """Settings under which transformers 4 and 5 both take tokenizer.json as it is."""
    for key in ("auto_map", "add_bos_token", "add_eos_token", "from_slow", "split_special_tokens"):
        settings.pop(key, None)
    if not settings.get("tokenizer_class", "").startswith("Qwen2"):
        settings["tokenizer_class"] = PLAIN_CLASS
    if isinstance(settings.get("extra_special_tokens"), list):  # to transformers 4, that key is a mapping
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings | {
        "add_prefix_space": getattr(backend.pre_tokenizer, "add_prefix_space", False),  # 4 imposes it
        "model_input_names": ["input_ids", "attention_mask"],  # `generate` refuses token_type_ids
    }


def with_trained_ids(fields: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """An imported model's config or generation config, which also starts and ends as documents did."""
    if not tokenizer:
        return fields
    trained: dict[str, Any] = {} if tokenizer.bos_id is None else {"bos_token_id": tokenizer.bos_id}
    ends = fields.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    if tokenizer.eos_id is not None and tokenizer.eos_id not in ends:
        trained["eos_token_id"] = [tokenizer.eos_id, *ends] if ends else tokenizer.eos_id
    return fields | trained


def special_ids(inherited: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The BOS, EOS and padding ids of an export's config.json."""
    return with_trained_ids(dict.fromkeys(SPECIAL_IDS) | inherited.get("special_ids", {}), tokenizer)


def generation_config(inherited: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """An export's generation_config.json, which tasks follow too."""
    return with_trained_ids(inherited.get("generation") or special_ids(inherited, tokenizer), tokenizer)
