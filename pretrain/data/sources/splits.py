"""Tells training files from held-out ones by their names and those of their folders."""

from pathlib import Path

from pretrain.data.readers import PLAIN, format_of
from pretrain.data.readers.names import Splits
from pretrain.data.sources.selection import Selection, some
from pretrain.data.sources.side_arrays import holds_tokens


def keep_own_split(
    paths: list[Path], base: Path, selection: Selection, is_shared: bool = False
) -> list[Path]:
    """Only the names below `base` count. `is_shared`: these validation files lie in a training folder."""
    names = {path: path.parts[len(base.parts) :] for path in paths}
    rules = Splits({name for parts in names.values() for name in parts})
    for last_decides in (False, True):  # then dev/train.jsonl counts as training data, if nothing else does
        splits = {
            path: rules.of(parts, _is_one_document(path), last_decides) for path, parts in names.items()
        }
        if {"train", None} & set(splits.values()) or selection.options.split != "train":
            break
    present = set(splits.values())

    if selection.options.split == "train":
        if present == {"validation", "test"}:
            selection.refuse(
                f"{some(paths)} are all named like held-out data",
                "Give training data, or name these files one by one.",
            )
        return selection.reject(
            paths, "named like held-out data", lambda path: splits[path] not in ("train", None)
        )

    if "train" not in present and not is_shared:
        return paths
    named_split = next((split for split in ("validation", "test") if split in present), None)
    return selection.reject(paths, "of another split", lambda path: splits[path] != named_split)


def _is_one_document(path: Path) -> bool:
    return format_of(path.name) in (PLAIN, None) and not holds_tokens(path)
