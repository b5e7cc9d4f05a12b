"""The checkpoints of a run: finding them, and setting them aside. Steps decide, never file times."""

import itertools
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pretrain.checkpoint.damage import DamagedCheckpoint
from pretrain.checkpoint.manifest import MANIFEST, read_complete
from pretrain.console import log
from pretrain.errors import Failure, UserError, is_transient, retried
from pretrain.files import is_run_directory, publish, remove_tree, sync

T = TypeVar("T")


def checkpoint_dir(run_dir: Path | str, step: int) -> Path:
    return Path(run_dir) / "checkpoints" / f"step-{step:08d}"


def draft_of(path: Path) -> Path:
    """Where a checkpoint lies while it is being written or deleted."""
    return path.with_name(f".{path.name}.partial")


@retried
def _entries(run_dir: Path | str) -> list[Path]:
    """From Python 3.12, `glob` takes a folder that fails to answer for an empty one."""
    try:
        return list(Path(run_dir, "checkpoints").iterdir())
    except (OSError, ValueError) as error:
        if is_transient(error):
            raise
        return []


def list_checkpoints(run_dir: Path | str) -> list[tuple[int, Path]]:
    """Oldest first."""
    paths = _entries(run_dir)
    return sorted((int(path.name[5:]), path) for path in paths if re.fullmatch(r"step-[0-9]{8,}", path.name))


def newest_first(run_dir: Path | str) -> list[Path]:
    return [path for _, path in reversed(list_checkpoints(run_dir))]


def is_ours(path: Path) -> bool:
    """Whether this is a checkpoint or a run, valid or not."""
    marks = (MANIFEST, "rank-00000.safetensors")
    try:
        is_pretrained = (path / "config.json").exists() and any(path.glob("model*.safetensors"))
        return not is_pretrained and (is_run_directory(path) or any((path / mark).exists() for mark in marks))
    except OSError as error:
        raise UserError(f"Cannot read {path!s:.300}: {error.strerror}.") from None


def candidates(ckpt: Path | str) -> list[Path]:
    """A checkpoint alone, or a run's checkpoints from the newest to the oldest."""
    path = Path(ckpt).expanduser()
    if not is_ours(path):
        raise UserError(
            f"{path} {'is not a checkpoint' if path.exists() else 'does not exist'}. "
            "Give a run directory, or a folder like RUN/checkpoints/step-00000100."
        )
    if checkpoints := newest_first(path):
        return checkpoints
    if is_run_directory(path):
        raise UserError(f"The run {path} has no checkpoint yet.")
    if path.resolve().name.endswith(".partial"):
        raise UserError(f"{path} is left from an interrupted write, and is not a checkpoint.")
    return [path]


def first_valid(paths: Sequence[Path], use: Callable[[Path], T], quiet: bool = False) -> T:
    """`use` the first checkpoint that is not damaged. If all are, raise the first damage not yet logged."""
    unreported = []
    for path in paths:
        try:
            return use(path)
        except DamagedCheckpoint as damage:
            if quiet or path == paths[-1]:
                unreported.append(damage)
            else:
                log.warning("%s Trying the checkpoint before it.", damage)
    raise unreported[0]


def first_to_resume(paths: Sequence[Path], use: Callable[[Path], T], quiet: bool = False) -> tuple[Path, T]:
    """`first_valid` of a run's own checkpoints. If all are damaged they stay, so every start is refused."""
    try:
        return first_valid(paths, lambda path: (path, use(path)), quiet)
    except DamagedCheckpoint as damage:
        raise DamagedCheckpoint(
            f"{damage} No valid checkpoint is left in {paths[0].parent}, and the run will not start afresh "
            "over it. Restore one from a backup, or choose another run.dir."
        ) from None


def find_checkpoint(ckpt: Path | str) -> Path:
    """The newest checkpoint with a valid manifest and whole files."""
    return first_valid(candidates(ckpt), lambda path: (path, read_complete(path)))[0]


def set_aside(path: Path, reason: str) -> Path:
    """Rename a checkpoint, as in `damaged-step-00000100`, so that it is neither loaded nor deleted."""
    label = "-".join(reason.split())
    suffixes = itertools.chain([""], (f".{count}" for count in itertools.count(2)))
    names = (path.with_name(f"{label}-{path.name}{suffix}") for suffix in suffixes)
    target = path.rename(next(name for name in names if not name.exists()))
    sync(path.parent)
    return target


def remove_drafts(run_dir: Path) -> None:
    for draft in _entries(run_dir):
        if re.fullmatch(r"\.step-[0-9]+\.partial", draft.name):
            remove_tree(draft)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a draft, which becomes `target` if all goes well. Nothing is ever overwritten."""
    target = target.expanduser().resolve()
    draft = draft_of(target.with_name(f"{target.name}.{secrets.token_hex(4)}"))
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} already exists. Give --out a new or empty folder.")
        if holder := next(
            (parent for parent in target.parents if (parent / "rank-00000.safetensors").exists()), None
        ):
            raise UserError(f"{target} lies inside the checkpoint {holder}. Give --out a folder elsewhere.")
        draft.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"Cannot create {target}: {error.strerror}. Give --out another folder.") from None
    try:
        yield draft
        publish(draft, target)
    except OSError as error:
        raise Failure(f"Cannot write {target}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
