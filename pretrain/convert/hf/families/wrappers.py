"""Models that are published with a vision tower around a language model. We take the language model."""

from typing import NamedTuple

from pretrain.convert.hf.families.base import SPECIAL_IDS, Fields
from pretrain.errors import UserError


class Wrapper(NamedTuple):
    text_type: str  # the `model_type` of a `text_config` that names none
    towers: tuple[str, ...]  # the modules that text never passes through
    unread: tuple[str, ...] = ()  # fields of `text_config` that transformers' wrapper leaves without effect


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", ("vision_tower", "multi_modal_projector"), ("final_logit_softcapping",)),
    "mistral3": Wrapper("mistral", ("vision_tower", "multi_modal_projector")),
    "qwen3_vl": Wrapper("qwen3_vl_text", ("visual",)),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", ("visual",), ("norm_topk_prob",)),
    "qwen3_5": Wrapper("qwen3_5_text", ("visual",)),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", ("visual",)),
    "kimi_k25": Wrapper("deepseek_v3", ("vision_tower", "mm_projector")),
}
# The wrapper's own values of these override those in `text_config`.
_OUTER_FIELDS = (*SPECIAL_IDS, "tie_word_embeddings", "quantization_config")


def wrapper_of(fields: Fields) -> Wrapper | None:
    return WRAPPERS.get(str(fields.get("model_type")))


def text_fields(fields: Fields) -> Fields:
    """The language model's own config. That of a model with no wrapper stays as it is."""
    if not (wrapper := wrapper_of(fields)):
        return fields
    if not isinstance(fields.get("text_config"), dict):
        raise UserError(f"text_config should describe the language model of this {fields['model_type']}.")
    inner = {key: value for key, value in fields["text_config"].items() if key not in wrapper.unread}
    outer = {key: fields[key] for key in _OUTER_FIELDS if fields.get(key) is not None}
    return {"model_type": wrapper.text_type} | inner | outer


def text_key(key: str, wrapper: Wrapper) -> str | None:
    """A stored tensor's name in the language model alone, or None if it belongs to a tower."""
    if key.removeprefix("model.").partition(".")[0] in wrapper.towers:
        return None
    if key.startswith("model.language_model."):  # as transformers 5 holds them
        return key.replace("language_model.", "", 1)
    key = key.removeprefix("language_model.")
    return key.replace("model.blocks.", "model.layers.")  # transformers 5 saves Kimi K2.5's layers so
