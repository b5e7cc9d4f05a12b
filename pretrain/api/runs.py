"""`pretrain.read_run`"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pretrain.checkpoint.catalog import list_checkpoints
from pretrain.config import Config
from pretrain.evaluate.tasks import is_task_file
from pretrain.launcher.slurm.status import current_status, open_run
from pretrain.plugins.trust import note_stored_task_files
from pretrain.run.directory import Status


@dataclass(frozen=True)
class RunRecord:
    """A run directory as it was when it was read."""

    path: Path
    status: Status
    config: Config = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    events: list[dict[str, Any]] = field(repr=False)  # and of events.jsonl
    checkpoints: list[Path] = field(repr=False)  # oldest first

    @property
    def checkpoint(self) -> Path | None:
        """The newest."""
        return self.checkpoints[-1] if self.checkpoints else None

    @property
    def versions(self) -> list[dict[str, Any]]:
        """For each start: its `step`, and the versions of the code that it ran."""
        return [{"step": event["step"], **event["versions"]} for event in self.events if "versions" in event]


def read_run(path: str | os.PathLike[str]) -> RunRecord:
    """Imports neither torch nor the run's plugins."""
    directory = open_run(os.fspath(path))
    config = directory.config()
    # With hashes, `fit` knows that the user has not named these plugins.
    config = config.replace({"plugin_hashes": [hash for _, hash in config.hashed_plugins]})
    note_stored_task_files(filter(is_task_file, config.eval.tasks), directory.path)
    return RunRecord(
        directory.path,
        current_status(directory)[0],
        config,
        list(directory.metrics()),
        list(directory.events()),
        [checkpoint for _, checkpoint in list_checkpoints(directory.path)],
    )
