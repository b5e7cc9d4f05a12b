"""Where a job's weights come from. Preflight checks this value, and the ranks carry it out."""

import glob
import os
import shlex
from pathlib import Path
from typing import Literal, NamedTuple

from pretrain.checkpoint.catalog import is_ours, list_checkpoints
from pretrain.checkpoint.manifest import MANIFEST, read_manifest
from pretrain.checkpoint.remote import local_source
from pretrain.checkpoint.retention import STARTING_POINT, keep
from pretrain.config import Config
from pretrain.console import log
from pretrain.errors import UserError
from pretrain.run.directory import RunDirectory
from pretrain.run.history import History


class Start(NamedTuple):
    kind: Literal["fresh", "init_from", "branch", "resume"]
    source: str = ""  # a model, a checkpoint, or a run, of which the newest valid checkpoint is loaded


def decide_start(config: Config, recorded: History | None) -> Start:
    """The run's own checkpoints override `checkpoint.load`, which overrides `model.init_from`."""
    if list_checkpoints(config.run.dir):
        return Start("resume", config.run.dir)
    if load := config.checkpoint.load:
        if recorded and recorded.source and recorded.segments[-1].settings.checkpoint.load == load:
            return Start("branch", recorded_source(recorded))
        return Start("branch", local_source(load))
    if config.model.init_from:
        return Start("init_from", local_source(config.model.init_from))
    return Start("fresh")


def keep_source(start: Start) -> None:
    """A checkpoint that is named as the start must outlast the queue and the tokenizing.

    Where a whole run is named, the ranks keep the checkpoint that they take.
    """
    source = Path(start.source).expanduser()
    if start.kind in ("branch", "init_from") and (source / MANIFEST).is_file() and is_ours(source):
        keep(source, STARTING_POINT)


def check_checkpoints(directory: RunDirectory, recorded: History | None) -> None:
    """Checkpoints that cannot be seen may still exist, and a fresh start would erase their run's metrics."""
    folder = directory.path / "checkpoints"
    try:
        if os.path.lexists(folder):
            next(folder.iterdir(), None)
    except OSError as error:
        link = f", a link to {folder.readlink()}" if folder.is_symlink() else ""
        raise UserError(
            f"Cannot read {folder}{link}: {error.strerror}. Bring it back, or choose another run.dir."
        ) from None
    beginning = recorded.beginning if recorded else 0
    saved = 0
    for event in directory.events():  # each of these leaves the run at a saved step, or at its beginning
        saved = event["step"] if event.get("kind") in ("save", "end", "rollback") else saved
    steps = [step for step, _ in list_checkpoints(directory.path)]
    if steps and saved > steps[-1]:
        log.warning(
            "The checkpoint of step %d is gone, so the steps after %d are taken again.", saved, steps[-1]
        )
    if saved > beginning and not steps:
        raise UserError(
            f"{directory.path} was saved at step {saved}, and {folder} holds no checkpoint now. Put it back, "
            "or choose another run.dir. To start this run over and drop its metrics, give: "
            f"pretrain rollback {shlex.quote(str(directory.path))} --to {beginning}"
        )


def recorded_source(history: History) -> str:
    """The checkpoint that a run began from. A run that starts over takes no other, even of the same name."""
    assert history.source
    source = Path(history.source)
    set_aside = sorted(source.parent.glob(f"rollback-{glob.escape(source.name)}*"))
    for path in [source, *set_aside] if history.source_checksum else [source]:
        if (path / MANIFEST).is_file() and history.source_checksum in (None, read_manifest(path).checksum):
            return str(path)
    raise UserError(
        f"This run began from the checkpoint {source}, which is gone or has been replaced, and it has none "
        "of its own to resume from. Put it back, or begin a new run in another run.dir."
    )
