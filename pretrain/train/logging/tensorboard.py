"""Writes the metrics as TensorBoard's event files."""

import math
import time
from pathlib import Path
from typing import Any

from pretrain.run.records import Record


class TensorBoardLogger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None
        self._step = 0

    def send(self, line: Record) -> None:
        from tensorboardX import SummaryWriter

        step = line["step"]
        if self._writer is None or step <= self._step:
            self.close()
            # After a resume or a rollback, TensorBoard hides what it had from this step on.
            self._writer = SummaryWriter(
                str(self._folder), purge_step=step, flush_secs=10, filename_suffix=f".{time.time_ns()}"
            )
        self._step = step
        for key, value in line.items():
            if key not in ("step", "time") and isinstance(value, int | float) and math.isfinite(value):
                at = 0 if key.startswith("initial/") else step
                self._writer.add_scalar(key.removeprefix("initial/"), float(value), at, line["time"])

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
