"""The files of each training and validation source."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pretrain.config.data import DataConfig, Paths
from pretrain.config.section import as_list
from pretrain.data.cache import Cache, reading, stamp
from pretrain.data.prepare.records import Contents
from pretrain.data.readers import ARTICLES, CSV, PLAIN, ReadOptions, format_of
from pretrain.data.readers.options import names_file
from pretrain.data.sources.copies import identical_files, same_text_in_two_formats
from pretrain.data.sources.detection import detected_keys
from pretrain.data.sources.paths import DataFile, absolute, find_files
from pretrain.data.sources.selection import Selection, say_once, some
from pretrain.data.sources.token_width import other_dtype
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


def _options(data: DataConfig, name: str, split: str) -> ReadOptions:
    own_field = data.mix[name].text_field if data.mix and name in data.mix else None
    return ReadOptions(
        field=own_field or data.text_field,
        encoding=data.encoding,
        skip_bad_lines=data.skip_bad_lines,
        quoting=data.quoting,
        split_on=data.split_on,
        rules=tuple(data.files),
        has_old_rules=data.has_old_rules,
        split=split,
    )


def _find(
    data: DataConfig, name: str, paths: Paths, selection: Selection, validation: Sequence[DataFile] = ()
) -> SourceFiles:
    """Tells the user what it found, once."""
    files = find_files(paths, selection)
    files = _without_repeats(files, selection)
    if validation:
        files = _without_validation(files, validation, selection)
    if data.token_dtype is None:
        _check_widths(files, selection)
    options = selection.options
    if not data.has_old_rules:
        options = replace(options, detected=detected_keys(files, options))
    if split := [name for name, keys in options.detected.items() if "split_on" in keys]:
        marker = options.detected[split[0]]["split_on"]
        say_once(logging.INFO, f"{selection.key}: documents end at each {marker} in {some(split)}.")
    selection.tell([file.name for file in files])
    return SourceFiles(name, selection.key, files, options, dict(selection.left_out))


def _identity(file: DataFile) -> object:
    """The same under any spelling of a path, and through any link."""
    if file.path is None:
        return file.name
    with reading(file.path):
        status = file.path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else file.path.resolve()


def _without_repeats(files: list[DataFile], selection: Selection) -> list[DataFile]:
    firsts: dict[object, DataFile] = {}
    repeats = []
    for file in files:
        if firsts.setdefault(_identity(file), file) is not file:
            repeats.append(Path(file.name))
    if repeats and selection.leaves_out(repeats, "named a second time"):
        return list(firsts.values())
    return files


def _without_validation(
    files: list[DataFile], validation: Sequence[DataFile], selection: Selection
) -> list[DataFile]:
    """Leaves out the validation files, however they were named, and their copies."""
    held = set(map(_identity, validation))
    held_paths = [file.path for file in validation if file.path]
    held_sizes = {stamp(path)[1] for path in held_paths} - {0}
    others = [file.path for file in files if file.path and _identity(file) not in held]
    suspects = [path for path in others if stamp(path)[1] in held_sizes]
    groups = identical_files([*held_paths, *suspects], selection.cache) if suspects else []
    copies = {path for group in groups if not set(group).isdisjoint(held_paths) for path in group}

    shared = {file: Path(file.name) for file in files if _identity(file) in held or file.path in copies}
    kept = [file for file in files if file not in shared]
    if not kept:
        selection.refuse(
            f"every file is also in data.validation, or is a copy of one: {some(list(shared.values()))}",
            "Give data.validation other files, or use data.validation=null data.holdout=0.01.",
        )
    elif shared and selection.leaves_out(list(shared.values()), "in data.validation"):
        files = kept
    if pair := same_text_in_two_formats(
        [path for path in others if path not in copies], held_paths, selection.options
    ):
        selection.refuse(
            f"{pair[0]} starts with the same text as {pair[1]} of data.validation, so it seems to be a copy",
            f"Give {selection.key} a glob or a list without it.",
        )
    return files


def _check_widths(files: list[DataFile], selection: Selection) -> None:
    for file in files:
        if file.holds_tokens and (dtypes := other_dtype(file.local())):
            assumed, evident = dtypes
            selection.refuse(
                f"{file.name} does not record the width of its ids, which look like {evident}, not {assumed}",
                f"State it: data.token_dtype={evident}, or else data.token_dtype={assumed}.",
            )
            return


def validation_sources(data: DataConfig, cache: Cache) -> list[SourceFiles]:
    if isinstance(data.validation, dict):
        sets = [(name, f"data.validation.{name}", paths) for name, paths in sorted(data.validation.items())]
    else:
        sets = [("validation", "data.validation", data.validation)] if data.validation else []
    entries = [entry for source in data.sources.values() for entry in as_list(source.path)] if sets else []
    training_entries = {Path(absolute(entry)).resolve() for entry in entries}
    sources = []
    for name, key, paths in sets:
        options = _options(data, name, "validation")
        selection = Selection(key, cache, options, training_entries=training_entries)
        sources.append(_find(data, name, paths, selection))
    return sources


def training_sources(data: DataConfig, cache: Cache) -> list[SourceFiles]:
    """No file of `data.validation` is among them."""
    validation = validation_sources(data, cache)
    held_out = [file for source in validation for file in source.files]
    validation_paths = {file.path.resolve() for file in held_out if file.path}
    sources = []
    for name, source in data.sources.items():
        key = f"data.mix.{name}.path" if data.mix else "data.train"
        selection = Selection(key, cache, _options(data, name, "train"), validation_paths)
        sources.append(_find(data, name, source.path, selection, held_out))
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
    if data.chat_loss != "assistant" and all(
        set(map(Contents(source.options, cache).of, source.files)) <= {"text"} for source in sources
    ):
        yield "data.chat_loss has no effect: data.text_field names no field of conversations or ids."
