"""Lists and objects that arrive as strings, as in a CSV cell or a column filled with `json.dumps`."""

import ast
import json
import re
import warnings
from typing import Any, Literal

from pretrain.data.readers.opening import BadRecord

LONGEST_PYTHON_LITERAL = 2**22  # characters; Python's parser takes some hundred bytes for each

_STARTS_CONVERSATION = re.compile(r"""\s*(\{\s*["'](messages|conversations?)["']\s*:\s*)?\[\s*\{\s*["']""")
_SPEAKER_KEY = re.compile(r"""["'](role|from)["']\s*:""")
_TEXT_KEY = re.compile(r"""["'](content|value)["']\s*:""")
_INTEGERS = re.compile(r"\s*-?\d[-\d\s,]*")
_BRACKETED_INTEGERS = re.compile(r"\s*\[\s*-?\d[-\d\s,]*(\.\.\.[-\d\s,]*)?\]\s*")  # numpy elides with dots
_NAMES_IDS = re.compile(r"(?i)(ids|tokens)\s*$")


def structure_in(text: str, field: str) -> Literal["chat", "ids"] | None:
    """What a string looks like. It may yet fail to parse."""
    if _STARTS_CONVERSATION.match(text) and _SPEAKER_KEY.search(text) and _TEXT_KEY.search(text):
        return "chat"
    if _BRACKETED_INTEGERS.fullmatch(text) or (_NAMES_IDS.search(field) and _INTEGERS.fullmatch(text)):
        return "ids"
    return None


def parsed(value: Any, name: str) -> Any:
    """A string is read as JSON, or as the Python literal that pandas writes. Anything else is returned."""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise BadRecord(f"{name} is not valid UTF-8") from None
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    if _INTEGERS.fullmatch(bare := value.strip().removeprefix("[").removesuffix("]")):
        return parsed_integers(bare, name)
    try:
        if len(value) <= LONGEST_PYTHON_LITERAL:
            with warnings.catch_warnings(action="ignore"):  # of unknown escapes
                return ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        pass
    raise BadRecord(
        f"{name} is a string that is not valid JSON, and may be cut short; write it with json.dumps"
    )


def parsed_integers(text: str, name: str) -> list[int]:
    try:
        return [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise BadRecord(f"{name} is not a flat list of integers") from None
