"""Progress for people: one live line on a terminal, and plain lines in the log."""

import logging
from datetime import timedelta

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from pretrain.console import console, log
from pretrain.run.log_file import LogFile
from pretrain.run.records import Record


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e12))))


def summary(line: Record, total_steps: int) -> str:
    mfu = "" if line["mfu"] is None else f"MFU {line['mfu']:.1%}  "
    loss = "none" if line["loss"] is None else f"{line['loss']:.4f}"
    return (
        f"step {line['step']:>{len(str(total_steps))}}/{total_steps}  loss {loss}  "
        f"{line['tokens_per_s']:,.0f} tokens/s  {mfu}{duration(line['seconds_left'])} left"
    )


class Display:
    def __init__(self, total_steps: int, every: int) -> None:
        self.total_steps = total_steps
        self.every = every
        self._started = False
        self._live = None
        if console.is_terminal and not console.is_dumb_terminal:
            self._live = Live(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)

    def show(self, line: Record) -> None:
        step = line["step"]
        text = summary(line, self.total_steps)
        plain = f"{text}  grad norm {line['grad_norm']:.3g}  lr {line['lr']:.3g}"
        if self._live:
            row = Table.grid(padding=(0, 2), expand=True)
            row.add_column(no_wrap=True)
            row.add_column(ratio=1)
            row.add_row(text, ProgressBar(self.total_steps, step))
            self._live.update(row)
            self._live.start()
        if not self._started or step % self.every == 0 or step == self.total_steps:
            self._log(plain, on_terminal=step == self.total_steps)
        self._started = True
        self.show_scores(step, line)

    def show_scores(self, step: int, line: Record) -> None:
        scores = {key: value for key, value in line.items() if key.startswith(("val_", "task/"))}
        if shown := "  ".join(f"{key} {value:.4f}" for key, value in scores.items() if value is not None):
            log.info("step %*d/%d  %s", len(str(self.total_steps)), step, self.total_steps, shown)

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _log(self, text: str, on_terminal: bool) -> None:
        record = log.makeRecord(log.name, logging.INFO, "", 0, "%s", (text,), None)
        for handler in log.handlers:
            if on_terminal or not self._live or isinstance(handler, LogFile):
                handler.handle(record)
