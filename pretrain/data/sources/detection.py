"""Reading keys that the user has left open, and that a file or its data set's card settles."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.data.cache import reading, stamp
from pretrain.data.readers import PLAIN, ReadOptions, format_in, format_of
from pretrain.data.readers.opening import COMPRESSED, TextFile
from pretrain.data.readers.plain import document_marker
from pretrain.data.sources.paths import DataFile
from pretrain.errors import UserError

_SEARCHED = 2**22  # characters. A marker that first comes later is refused as the file is read.


def detected_keys(files: list[DataFile], options: ReadOptions) -> dict[str, dict[str, Any]]:
    """By file name, for `ReadOptions.detected`."""
    defaults = ReadOptions()
    detected = {}
    for file in files:
        file_options = options.of(file.name)
        keys = {
            key: value
            for key, value in file.card_keys.items()
            if getattr(file_options, key) == getattr(defaults, key)
        }
        is_open = file_options.split_on is None and not file.holds_tokens
        if is_open and file.path and (marker := _marker_in(stamp(file.path), file_options.encoding)):
            keys["split_on"] = marker
        if keys:
            detected[file.name] = keys
    return detected


@functools.lru_cache(maxsize=2**14)
def _marker_in(stamped: tuple[str, int, int, int], encoding: str) -> str | None:
    """What is wrong with a file is told when it is prepared."""
    name = stamped[0]
    if format_of(name) not in (PLAIN, None):
        return None
    with suppress(UserError), reading(name):
        if stamped[1] <= _SEARCHED and not COMPRESSED.search(name) and b"<" not in Path(name).read_bytes():
            return None  # the quick way, for a great many small files
        with TextFile(Path(name), name, encoding) as file:
            return document_marker(file.block(_SEARCHED)) if format_in(file) is PLAIN else None
    return None
