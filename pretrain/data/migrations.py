"""How earlier releases read each file, which their runs and caches do not record."""

import filecmp
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrain.config.data import HOW_TO_BRANCH
from pretrain.console import log
from pretrain.data.cache import Cache, digest
from pretrain.data.prepare.records import Contents
from pretrain.data.readers import ARTICLES, CSV, PLAIN, Documents, ReadOptions, format_of
from pretrain.data.sources.paths import DataFile
from pretrain.data.tokens.stream import Stream
from pretrain.errors import UserError

_FORMER_NAMES = {CSV: "csv", ARTICLES: None}  # of the formats whose readers have been corrected


def former_tokens(
    files: list[DataFile], hashes: list[str], options: ReadOptions, tokenizer: str, cache: Cache
) -> Path | None:
    """Where it cached these files, if one's reader has been corrected. `tokenizer` is a fingerprint."""
    kinds = [format_of(file.name) for file in files]
    if not any(kind in _FORMER_NAMES for kind in kinds):
        return None
    names = [kind and _FORMER_NAMES.get(kind, kind.name) for kind in kinds]
    key = digest(hashes, names, [options.field, options.encoding, options.skip_bad_lines], tokenizer)
    return cache.root / "tokens" / f"{key}.tokens"


def read_differently(
    config: Mapping[str, Any], files: Mapping[str, str], training: Mapping[str, Stream]
) -> list[str]:
    """A line for each unchanged file whose tokens may not be those of the run that recorded the arguments."""
    if "quoting" in config["data"]:  # the key came with the corrections
        return []
    lines = []
    known = set(files.values())
    for file in (file for stream in training.values() for file in stream.files):
        if (former := file.former_tokens) and file.content_hash in known:
            cause = f"data file {file.name}: its format's reader has been corrected since this run began"
            if not former.with_suffix(".json").is_file() or not former.is_file():
                lines.append(f"{cause}, so its tokens may differ (the old ones have left the cache)")
            elif not filecmp.cmp(former, file.tokens.path, shallow=False):
                lines.append(f"{cause}, and its tokens differ")
    return lines[:10] + [f"and so for {len(lines) - 10} more data files"] * (len(lines) > 10)


def missing_notes(files: list[DataFile], options: ReadOptions, key: str, cache: Cache) -> list[list[Any]]:
    """Its shards hold no notes, so their plain files are read once more, though not tokenized."""
    readers = {
        at: Documents(file.path, file.name, options)
        for at, file in enumerate(files)
        if file.path and format_of(file.name) in (PLAIN, None)
    }

    def read() -> list[list[Any]]:
        for reader in readers.values():
            for _ in reader:
                pass
        return [[at, *reader.note] for at, reader in readers.items() if reader.note][:3]

    try:
        return cache.remember(f"notes/{key}.json", read) if readers else []
    except UserError:  # a cache that cannot be written still serves
        return []


def warn_of_structure_read_as_text(file: DataFile, options: ReadOptions, cache: Cache) -> None:
    """Under the old rules, a conversation or a list of ids that arrives as a string is tokenized as prose."""
    if not file.path or Contents(options, cache).of(file) != "text":
        return
    content = Contents(replace(options, has_old_rules=False), cache).of(file)
    if content != "text":
        what = "conversations" if content == "chat" else "token ids"
        log.warning("%s holds %s in strings, which are read as prose. %s", file.name, what, HOW_TO_BRANCH)
