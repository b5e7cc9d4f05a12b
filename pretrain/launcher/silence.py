"""Notices ranks that hang where they cannot watch each other: in srun, in imports, or on their way out."""

from contextlib import suppress
from pathlib import Path

from pretrain.config.run import GuardConfig
from pretrain.errors import Failure
from pretrain.run.directory import RunDirectory

_LOOK_S = 2.0


class Silence:
    """Heartbeats change `ranks/`, and tokenizing logs a line each minute."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._limit = GuardConfig().start_seconds
        self._times: list[int | None] = [None] * 3
        self._silent = self._unseen = 0.0

    def tick(self, seconds: float) -> str | None:
        """Says so once the limit has passed. Time is counted, since a suspended job is not frozen."""
        self._unseen += seconds
        if self._unseen < _LOOK_S:
            return None
        directory = self._directory
        times = list(map(_changed_at, (directory.config_file, directory.log_file, directory.ranks_dir)))
        if times[0] != self._times[0]:
            with suppress(OSError, Failure):
                self._limit = directory.config().guard.start_seconds
        self._silent = self._silent + self._unseen if times == self._times else 0
        self._times = times
        self._unseen = 0
        if self._silent < self._limit:
            return None
        return (
            f"The ranks are frozen: they have given no sign of life for {self._limit:g} seconds. "
            "If a start really takes that long, raise guard.start_timeout."
        )


def _changed_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
