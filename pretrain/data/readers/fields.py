"""Finds the text in a record."""

from collections.abc import Collection
from typing import Any

from pretrain.data.readers.opening import LONGEST_RECORD, TOO_LONG, BadRecord

_USUAL_FIELDS = ("text", "content", "raw_content", "code")  # a wide table may have them last
LOSS_MASKS = (
    "loss_mask",
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "label_mask",
    "labels_mask",
    "loss_masks",
    "loss_weights",
    "assistant_tokens_mask",
    "response_mask",
    "target_mask",
)
MASKS = ("attention_mask", "labels", "label", *LOSS_MASKS)
_NO_LOSS_MASKS = ("special_tokens_mask", "global_attention_mask")
_BESIDE_MESSAGES = (
    "tools",
    "functions",
    "documents",
    "chat_template_kwargs",
    "system",
    "system_prompt",
    "prompt",
)


def side_names(names: Collection[str], wanted: tuple[str, ...] = (*MASKS, *_BESIDE_MESSAGES)) -> list[str]:
    """Of a table's columns, those that bear on a record's ids or conversation."""
    return [name for name in names if _folded(name) in wanted or is_unknown_mask(name)]


def is_unknown_mask(name: str) -> bool:
    folded = _folded(name)
    return folded.endswith(("mask", "masks")) and folded not in (*MASKS, *_NO_LOSS_MASKS)


def _folded(name: str) -> str:
    return name.strip("\ufeff \t\xa0").casefold()


def matches(field: str, names: Collection[str]) -> list[str]:
    """The exact name, or else those that differ in letter case or surrounding space."""
    exact = [name for name in names if name == field]
    return exact or [name for name in names if _folded(name) == field.casefold()]


def find_field(field: str, names: Collection[str]) -> str:
    matching = matches(field, names)
    if len(matching) > 1:
        raise BadRecord(f"{' and '.join(matching[:3])} could each be the field {field}; rename all but one")
    if not matching:
        listed = ", ".join(name[:40] for name in list(names)[:20]) or "none"
        if usual := next((name for name in _USUAL_FIELDS if name in names), None):
            listed += f" (perhaps data.text_field={usual})"
        raise BadRecord(f"there is no field {field}; set data.text_field to one of its fields: {listed}")
    return matching[0]


def side_field(record: dict[str, Any], field: str) -> Any:
    """The value of a field that a record may lack, such as attention_mask."""
    for name, value in record.items():
        if name == field or (isinstance(name, str) and _folded(name) == field):
            if isinstance(value, BadRecord):  # its reader could not decode it
                raise value
            return value
    return None


def split_field(field: str, names: Collection[str]) -> tuple[str, str]:
    """The name here, and the rest of a dotted path below it."""
    outer, _, inner = field.partition(".")
    if inner and not matches(field, names):
        return find_field(outer, names), inner
    return find_field(field, names), ""


def value_at(value: Any, field: str) -> Any:
    """`field` is what remains of the path."""
    while field and isinstance(value, dict):
        name, field = (field, "") if field in value else split_field(field, value)
        value = value[name]
    return value


def text_of(record: Any, field: str) -> str:
    """A null is an empty document."""
    value = value_at(record, field)
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise BadRecord("the text is not valid UTF-8") from None
    if value is None:
        return ""
    if not isinstance(value, str):
        kind = {dict: "a record", list: "a list", bool: "true or false", float: "a number", int: "a number"}
        raise BadRecord(
            f"found {kind.get(type(value), type(value).__name__)} in place of text; "
            "set data.text_field to a field that holds a string"
        )
    if len(value) > LONGEST_RECORD:
        raise BadRecord(TOO_LONG)
    return value
