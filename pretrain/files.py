"""Our files on disk: writes that survive a crash, versioned JSON, and the marks of a run directory."""

import itertools
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.errors import MachineFault, UserError, is_transient, retried

MOST_JSON_BYTES = 2**30
_ONLY_IN_A_RUN = ("status.json", "slurm.json", "checkpoints/step-*")
_IN_A_RUN = (*_ONLY_IN_A_RUN, "config.yaml", "history.json", "checkpoints", "lock")


class DamagedFile(UserError):
    """A file that `write_versioned` cannot have written."""


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def refresh(*folders: Path) -> None:
    """NFS remembers that a name was absent until it sees the name's folder change."""
    for folder in folders:
        with suppress(OSError):
            tempfile.NamedTemporaryFile(dir=folder, prefix=".").close()


def publish(finished: Path, target: Path) -> None:
    """Give a finished file or folder its real name, in one rename."""
    sync(finished)  # never retried alone: a failed fsync has dropped the pages
    tries = itertools.count()

    @retried
    def rename() -> None:
        if not next(tries) or finished.exists() or not target.exists():  # only the answer may have been lost
            finished.replace(target)
        sync(target.parent)

    rename()


@retried
def remove_tree(folder: Path) -> None:
    """As far as it can be. A transient fault must not leave what the caller takes for gone."""
    try:
        shutil.rmtree(folder)
    except OSError as error:
        if is_transient(error):
            raise
        shutil.rmtree(folder, ignore_errors=True)


@retried
def write_atomically(path: Path, text: str, private: bool = False) -> None:
    """Only its owner can read a `private` file, from the moment that it is made."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        if private:
            draft.touch(0o600)
        draft.write_text(text, encoding="utf-8")
        publish(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


def check_version(path: Path, version: int, newest_version: int) -> None:
    if version > newest_version:
        raise UserError(
            f"{path} is from a newer pretrain: it has format version {version}, and this one reads up to "
            f"{newest_version}. Upgrade pretrain."
        )


@retried
def read_json(path: Path) -> dict[str, Any]:
    """Raises OSError, or a ValueError that says what is wrong with the contents."""
    if path.stat().st_size > MOST_JSON_BYTES:
        raise ValueError(f"it is larger than {MOST_JSON_BYTES:,} bytes")
    try:
        values = json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(values, dict):
        raise ValueError("it is not a JSON object")
    return values


def read_versioned(path: Path, newest_version: int) -> dict[str, Any] | None:
    """The values without `version`, or None if there is no file. A newer format is refused, not damaged."""
    try:
        values = read_json(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        if is_transient(error):
            raise MachineFault(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
        raise DamagedFile(f"{path} is damaged: {getattr(error, 'strerror', error)!s:.300}.") from None
    if not isinstance(version := values.pop("version", None), int):
        raise DamagedFile(f"{path} is damaged: it has no format version.")
    check_version(path, version, newest_version)
    return values


def write_versioned(path: Path, version: int, values: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps({"version": version, **values}, indent=1) + "\n")


def is_run_directory(path: Path, strict: bool = False) -> bool:
    """For a folder that the user has given as a run, any of a run's files is enough.

    Any other folder may well hold a config.yaml or a history.json of its own, so ask `strict`ly of that.
    """
    if strict:
        return (path / "config.yaml").exists() and any(any(path.glob(mark)) for mark in _ONLY_IN_A_RUN)
    return any(any(path.glob(mark)) for mark in _IN_A_RUN)
