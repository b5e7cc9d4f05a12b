"""The files of each training and validation source."""

import logging
from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path

from pretrain.config.data import DataConfig, Paths
from pretrain.data.cache import Cache
from pretrain.data.folders import Selection, say_once
from pretrain.data.paths import DataFile, find_files
from pretrain.data.readers import ARTICLES, CSV, PLAIN, ReadOptions, format_of
from pretrain.data.readers.options import names_file
from pretrain.data.records import Contents
from pretrain.errors import UserError


@dataclass(frozen=True)
class SourceFiles:
    name: str
    key: str  # the config key, for messages
    files: list[DataFile]
    options: ReadOptions
    left_out: dict[str, list[Path]] = field(default_factory=dict)  # of its folders and globs, by reason

    def check_size(self, tokens: int) -> None:
        if tokens < 2:
            raise UserError(f"{self.key}: {self.files[0].name} holds no text or tokens. Give files that do.")


def _options(data: DataConfig, name: str) -> ReadOptions:
    own_field = data.mix[name].text_field if data.mix and name in data.mix else None
    return ReadOptions(
        own_field or data.text_field,
        data.encoding,
        data.skip_bad_lines,
        data.quoting,
        data.split_on,
        tuple(data.files),
        data.has_old_rules,
    )


def _find(
    data: DataConfig,
    name: str,
    key: str,
    paths: Paths,
    cache: Cache,
    split: str,
    avoid: Set[Path] = frozenset(),
) -> SourceFiles:
    """Tells the user what it found, once."""
    selection, options = Selection(cache), _options(data, name)
    files = find_files(paths, key, cache, split, avoid, selection)
    counts = Counter(
        file.path.resolve() if file.path.is_symlink() else file.path for file in files if file.path
    )
    if repeated := [path for path, count in counts.items() if count > 1]:
        selection.doubts["more than once"] = repeated
    names = [file.name for file in files]
    selection.tell(key, names, [options.of(name).encoding for name in names])
    return SourceFiles(name, key, files, options, dict(selection.left_out))


def validation_sources(data: DataConfig, cache: Cache) -> list[SourceFiles]:
    if isinstance(data.validation, dict):
        sets = [(name, f"data.validation.{name}", paths) for name, paths in sorted(data.validation.items())]
    else:
        sets = [("validation", "data.validation", data.validation)] if data.validation else []
    return [_find(data, name, key, paths, cache, "validation") for name, key, paths in sets]


def training_sources(data: DataConfig, cache: Cache) -> list[SourceFiles]:
    """Validation files that lie in a training folder are left out."""
    validation = validation_sources(data, cache)
    avoid = {file.path.resolve() for source in validation for file in source.files if file.path}
    sources = []
    for name, source in data.sources.items():
        key = f"data.mix.{name}.path" if data.mix else "data.train"
        sources.append(_find(data, name, key, source.path, cache, "train", avoid))
    for reason in _unused_keys(data, sources + validation, cache):
        say_once(logging.WARNING, reason)
    return sources


def _unused_keys(data: DataConfig, sources: list[SourceFiles], cache: Cache) -> Iterator[str]:
    names = [file.name for source in sources for file in source.files]
    for rule in data.files:
        if not any(names_file(rule, name) for name in names):
            yield f"data.files: match={rule.match} names none of the files that are read."
    if data.quoting is not None and CSV not in map(format_of, names):
        yield "data.quoting has no effect: no file is CSV or TSV."
    if data.split_on and not {PLAIN, ARTICLES, None} & set(map(format_of, names)):
        yield "data.split_on has no effect: no file is plain text."
    if data.chat_loss != "assistant" and not any(
        "chat" in map(Contents(source.options, cache).of, source.files) for source in sources
    ):
        yield "data.chat_loss has no effect: data.text_field names no field of conversations."
