"""One rule for folders and globs: each file is read, or left out for a reason, and the user is told both."""

import functools
import json
import re
from collections import defaultdict
from pathlib import Path

from pretrain.data.readers import PLAIN, WEBDATASET, format_of
from pretrain.data.readers.chunks import is_chunk_index, listed_chunks
from pretrain.data.readers.names import ABOUT_RECORDS, ABOUT_THE_DATA
from pretrain.data.sources.copies import without_copies
from pretrain.data.sources.selection import Selection
from pretrain.data.sources.side_arrays import holds_tokens, without_side_arrays
from pretrain.data.sources.splits import keep_own_split
from pretrain.data.tokenizer.vocabulary import RECORD
from pretrain.errors import UserError
from pretrain.files import is_run_directory

SPLITS = {"train": ["train"], "validation": ["validation", "valid", "val", "dev", "test"]}
_INDEX = re.compile(
    r".*\.(idx(\.npy|\.info)?|ds\.(index|metadata|loss))"
    r"|.*_indexmap_.*\.npy|.*[-_](doc|document|sample|shuffle|dataset)_(idx|index)\.npy"  # GPT-NeoX, Megatron
    r"|[0-9a-f]{32}(_index\.npy|-.*-description\.txt)|global_indices.*\.npy",  # Megatron's blends, OLMo
    re.IGNORECASE,
)
_OF_A_MODEL = re.compile(r"(pytorch_model|adapter_model|training_args|optimizer|scheduler)(-\d.*)?\.bin")
_OF_OTHER_OUTPUT = ("locks/*-*.lock", "rank-00000.safetensors", RECORD)  # a cache, a checkpoint, an export


def walk(folder: Path, selection: Selection, above: tuple[Path, ...] = ()) -> list[Path]:
    if (real := folder.resolve()) in above:  # a link may lead back up
        return []
    entries = selection.drop(
        sorted(folder.iterdir()),
        "hidden",
        lambda path: path.name.startswith((".", "~$", "__MACOSX", "__pycache__")),
    )
    if (folder / "dataset_dict.json").is_file():  # save_to_disk of several splits
        split_folder = next(
            (folder / name for name in SPLITS[selection.options.split] if (folder / name).is_dir()), None
        )
        if split_folder is None:
            raise UserError(
                f"{folder} has no {selection.options.split} split. Give the folder of one of its splits."
            )
        selection.drop(entries, "of another split", lambda path: path != split_folder and path.is_dir())
        entries = [split_folder]
    elif (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        try:
            state = json.loads((folder / "state.json").read_bytes())
            listed = [folder / file["filename"] for file in state["_data_files"]]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise UserError(f"{folder / 'state.json'} is damaged. Give {folder}/*.arrow instead.") from None
        known = set(listed)
        selection.drop(entries, "not listed in state.json", lambda path: path not in known)
        return listed
    elif chunks := listed_chunks(folder):
        known = {folder / path.relative_to(folder).parts[0] for path in chunks} | {folder / "index.json"}
        selection.drop(entries, "not listed in index.json", lambda path: path not in known)
        return chunks
    return [
        file
        for path in entries
        for file in (walk(path, selection, (*above, real)) if path.is_dir() else [path])
    ]


def choose(walked: list[Path], where: Path, base: Path, selection: Selection) -> list[Path]:
    """The data among the files of a folder or glob. Only the folders below `base` say what a file is."""
    selection.searched = True
    drop = selection.drop
    walked = _without_outputs(walked, base, selection)
    paths = drop(walked, "about the data", lambda path: ABOUT_THE_DATA.fullmatch(path.name))
    paths = drop(paths, "an index", lambda path: is_index(path) or _is_dolmas_index(path))
    paths = drop(paths, "an index", is_chunk_index)
    paths = drop(paths, "part of a model", lambda path: _OF_A_MODEL.fullmatch(path.name))
    paths = _without_side_folders(paths, base, selection)
    if where.is_dir() or any(map(_is_known, paths)):
        paths = drop(paths, "of no known format", lambda path: not _is_known(path))
    if not paths:
        hint = f" To read {walked[0].name}, name it, or use a glob such as {where}/*." if walked else ""
        raise UserError(f"{selection.key}: {where} has no data files.{hint}")

    paths = without_side_arrays(paths, selection)
    if any(map(holds_tokens, paths)):  # text beside them is their source
        paths = drop(paths, "text beside token files", lambda path: not holds_tokens(path))
    formats = {format_of(path.name) for path in paths}
    if formats - {WEBDATASET, None}:
        paths = drop(paths, "an archive beside other data", lambda path: format_of(path.name) is WEBDATASET)
    if formats - {PLAIN, None}:
        paths = selection.reject(paths, "about the data", lambda path: ABOUT_RECORDS.fullmatch(path.name))

    validation = selection.validation_paths
    if validation and any(path.resolve() not in validation for path in paths):
        paths = drop(paths, "in data.validation", lambda path: path.resolve() in validation)
    paths = keep_own_split(paths, base, selection, is_shared=where.resolve() in selection.training_entries)
    return without_copies(paths, selection)


def _is_known(path: Path) -> bool:
    return holds_tokens(path) or format_of(str(path)) is not None


def _is_dolmas_index(path: Path) -> bool:
    return path.name.endswith(".csv.gz") and path.with_suffix("").with_suffix(".npy").exists()


def _without_outputs(paths: list[Path], base: Path, selection: Selection) -> list[Path]:
    """With `data.train=.`, runs, caches and models come to lie among the data."""

    @functools.cache
    def is_output(folder: Path) -> bool:
        if base not in folder.parents:
            return False
        is_run = is_run_directory(folder, strict=True)
        return is_run or any(any(folder.glob(mark)) for mark in _OF_OTHER_OUTPUT) or is_output(folder.parent)

    return selection.drop(paths, "of a run, a cache or a model", lambda path: is_output(path.parent))


def _without_side_folders(paths: list[Path], base: Path, selection: Selection) -> list[Path]:
    """A neighbour gives their meaning: test/ beside train/, and Dolma's attributes/ beside documents/."""
    parents = {path.parent for path in paths if _is_known(path)}
    folders = {folder for parent in parents for folder in (parent, *parent.parents) if base in folder.parents}
    siblings: dict[Path, dict[str, Path]] = defaultdict(dict)
    for folder in sorted(folders):
        siblings[folder.parent][folder.name.lower()] = folder
    splits = set()
    attributes = set()
    for named in siblings.values():
        if "train" in named and (
            split_name := next((name for name in SPLITS[selection.options.split] if name in named), None)
        ):
            splits |= {
                named[name]
                for name in ("train", *SPLITS["validation"])
                if name in named and name != split_name
            }
        if "documents" in named and "attributes" in named:
            attributes.add(named["attributes"])
    for reason, unread in {"of another split": splits, "Dolma's attributes": attributes}.items():
        if unread:
            paths = selection.drop(paths, reason, lambda path: not unread.isdisjoint(path.parents))  # noqa: B023
    return paths


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name))
