"""Writing a folder that transformers loads. Only a rearranged tensor is ever whole in memory."""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from pretrain.arch.method import method_changes
from pretrain.arch.model import model_specs, parameter_count
from pretrain.arch.specs import state_name
from pretrain.checkpoint.catalog import new_folder
from pretrain.checkpoint.reader import Reader, counted, in_threads
from pretrain.checkpoint.shard import DTYPES, TensorEntry
from pretrain.console import progress_bar
from pretrain.convert.hf.families import family_named, to_transformers
from pretrain.convert.hf.families.base import Family, Place
from pretrain.convert.hf.folded import Folded
from pretrain.convert.hf.pretrained import INDEX, WEIGHTS, PretrainedReader
from pretrain.convert.hf.tokenizer_files import as_trained, generation_config, special_ids
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.errors import Failure
from pretrain.files import sync

EXPORT_DTYPES = {"float32": DTYPES["F32"], "bfloat16": DTYPES["BF16"]}
FILE_BYTES = 5 * 10**9


def as_exported(reader: Reader) -> Reader:
    """Without what only serves training, and with muP's multipliers in the weights."""
    if isinstance(reader, PretrainedReader):
        reader.say_what_is_left_out()
    trained = reader.trained_config
    reader.config = trained.replace(method_changes(trained.model, lambda method: method.after_training()))
    return Folded(reader)


def export(reader: Reader, out: Path, dtype: str = "float32", file_bytes: float = FILE_BYTES) -> str:
    """Returns the name of the architecture."""
    reader = as_exported(reader)
    model = reader.config.model
    inherited = reader.inherited
    fields = to_transformers(model, inherited.get("family"))
    family = family_named(fields["model_type"])
    with new_folder(out) as draft, progress_bar("Exporting", parameter_count(model)) as advance:
        tokenizer = load_tokenizer(reader.tokenizer) if reader.tokenizer else None
        if tokenizer:
            family.exported_tokenizer(as_trained(tokenizer)).save(draft)
        fields |= special_ids(inherited, tokenizer) | {"max_position_embeddings": context_length(reader)}
        _write_json(draft / "config.json", fields | {"dtype": dtype, "torch_dtype": dtype})
        _write_json(draft / "generation_config.json", generation_config(inherited, tokenizer))
        entries = _entries(reader, family, EXPORT_DTYPES[dtype], advance)
        _write_weights(draft, list(entries), file_bytes)
        for file in draft.rglob("*"):
            sync(file)
    return fields["architectures"][0]


def context_length(reader: Reader) -> int:
    stages = reader.config.data.length_stages
    trained = (length for start, length in stages.items() if start <= max(reader.step, 1))
    length = max(*trained, reader.inherited.get("max_positions", 0))
    scaling = reader.config.model.rope_scaling
    original = (scaling and scaling.original_max_position_embeddings) or 0
    # Some versions of transformers take these two scalings' factor from the ratio of the two lengths.
    if scaling and (length <= original or scaling.rope_type in ("yarn", "longrope")):
        return round(scaling.factor * original)
    return reader.config.model.learned_positions or length


def _entries(
    reader: Reader, family: Family, dtype: np.dtype, advance: Callable[[float], None]
) -> Iterator[TensorEntry]:
    model = reader.config.model
    by_key: dict[str, list[tuple[str, Place]]] = {}
    specs = model_specs(model)
    for name, spec in specs.items():
        for place in family.places(spec, model):
            by_key.setdefault(place.key, []).append((state_name(name), place))
    # As transformers holds routing biases, and as recurrences' rates are published.
    unrounded = {state_name(name) for name, spec in specs.items() if spec.kind in ("balance", "decay")}
    for key, parts in by_key.items():
        name, first = parts[0]
        assert sum(place.box.size for _, place in parts) == math.prod(first.shape), f"{key} is not covered"
        stored_dtype = DTYPES["F32"] if name in unrounded else dtype
        windows = (
            _assembled(reader, parts, stored_dtype)
            if first.view
            else reader.stream(name, first.box, stored_dtype)
        )
        yield TensorEntry(key, first.shape, stored_dtype, counted(windows, advance))


def _assembled(reader: Reader, parts: list[tuple[str, Place]], dtype: np.dtype) -> Iterator[np.ndarray]:
    """One of their tensors, from boxes of ours that are fused, transposed or permuted in it."""
    theirs = np.empty(parts[0][1].shape, dtype)
    for name, place in parts:
        assert place.view
        view = place.view(theirs)
        assert np.may_share_memory(view, theirs), f"the view of {name} in {place.key} is a copy"
        ours = np.concatenate([window.copy() for window in reader.stream(name, place.box, dtype)])
        view[...] = ours.reshape(view.shape)
    yield theirs.reshape(-1)


def _write_weights(folder: Path, entries: list[TensorEntry], file_bytes: float) -> None:
    groups: list[list[TensorEntry]] = [[]]
    used = total = 0
    for entry in entries:
        size = math.prod(entry.shape) * entry.dtype.itemsize
        if used and used + size > file_bytes:
            groups.append([])
            used = 0
        groups[-1].append(entry)
        used = used + size
        total = total + size
    files = {f"model-{n:05d}-of-{len(groups):05d}.safetensors": group for n, group in enumerate(groups, 1)}
    if len(groups) == 1:
        files = {WEIGHTS: entries}
    else:
        places = {entry.key: name for name, group in files.items() for entry in group}
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    in_threads(lambda name: _write_file(folder / name, files[name]), files)


def _write_file(path: Path, entries: list[TensorEntry]) -> None:
    """The library takes all of a file's tensors at once, so they are gathered on disk, and mapped."""
    names = {dtype: name for name, dtype in EXPORT_DTYPES.items()}
    with tempfile.TemporaryFile(dir=path.parent) as scratch:
        for entry in entries:
            scratch.writelines(window.data for window in entry.windows)
        scratch.flush()
        mapped = np.memmap(scratch, mode="r")
        address = mapped.ctypes.data
        specs = {}
        for entry in entries:
            size = math.prod(entry.shape) * entry.dtype.itemsize
            specs[entry.key] = safetensors.TensorSpec(
                dtype=names[entry.dtype], shape=entry.shape, data_ptr=address, data_len=size
            )
            address += size
        assert address == mapped.ctypes.data + mapped.size, "a tensor's windows do not add up to its shape"
        try:
            safetensors.serialize_file(specs, path, {"format": "pt"})
        except safetensors.SafetensorError as error:  # such as a full disk
            raise Failure(f"Cannot write {path.name} of the export: {error}") from None
    shutil.copymode(path.with_name("config.json"), path)  # the library ignores the umask


def _write_json(file: Path, fields: dict[str, Any]) -> None:
    file.write_text(json.dumps(fields, indent=2) + "\n")
