"""A training job on this machine: as one process, as a rank of torchrun or srun, or as the launcher."""

import gc
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pretrain.comm.environment import launched_size
from pretrain.config import Config
from pretrain.config.plugins import load_unchanged, refuse_unlisted
from pretrain.console import log
from pretrain.errors import Failure, is_supervised
from pretrain.launcher import local
from pretrain.launcher.leader import checked_by_leader
from pretrain.launcher.silence import Silence
from pretrain.preflight.job import after_preflight, preflight
from pretrain.preflight.layout import NEXT_LAYOUT, may_have_run_out
from pretrain.preflight.resolve import Job
from pretrain.run.directory import RunDirectory
from pretrain.run.log_file import logging_to
from pretrain.run.memory import memory_advice
from pretrain.run.signals import Signals
from pretrain.run.start import decide_start


def as_own_rank(path: Path, stop_at: int | None = None) -> None:
    """A rank that `_launch` started. Its launcher has checked everything, and holds the directory."""
    directory = RunDirectory(path)
    signals = Signals()
    with signals.caught(), logging_to(directory.log_file):
        local.follow_launcher()
        load_unchanged(directory.config())
        _train(after_preflight(directory, stop_at), signals)


def run_job(config: Config, size: int, launching: bool, signals: Signals) -> None:
    if launching:
        refuse_unlisted(config)
    with ExitStack() as stack:
        check = checked_by_leader if launched_size() > 1 else preflight
        job = stack.enter_context(check(config, size))
        stack.enter_context(signals.caught())
        try:
            _launch(job, size, signals) if launching else _train_until_it_fits(job, size, signals)
        except KeyboardInterrupt:
            if not (directory := RunDirectory(job.config.run.dir, job.claim)).is_lost():
                directory.set_status(state="stopped")
            raise


def _train(job: Job, signals: Signals) -> None:
    from pretrain.train.rank import train_rank  # the first import of torch

    train_rank(job, signals)


def _train_until_it_fits(job: Job, size: int, signals: Signals) -> None:
    """One of several ranks cannot start over by itself. That is up to its launcher."""
    directory = RunDirectory(job.config.run.dir, job.claim)
    while True:
        try:
            return _train(job, signals)
        except Failure:
            if size > 1 or not _wants_another_layout(directory, signals):
                raise
        _forget_failed_layout()
        directory.set_status(state="running", fault=None)
        job = replace(job, start=decide_start(job.config, directory.history()))


def _forget_failed_layout() -> None:
    import torch

    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()


def _wants_another_layout(directory: RunDirectory, signals: Signals) -> bool:
    is_over = directory.is_lost() or signals.stop or directory.stop_requested()
    return not is_over and directory.recorded_status().fault == "memory"


def _launch(job: Job, size: int, signals: Signals) -> None:
    """Start the ranks, and start them again after one has died or frozen."""
    config = job.config
    directory = RunDirectory(job.config.run.dir, job.claim)
    arguments = ["train", "--resume", config.run.dir]
    arguments += [] if config.train.stop_at is None else [f"train.stop_at={config.train.stop_at}"]
    restart = 1
    while True:
        began = time.time()
        try:
            return local.launch(size, arguments, signals.note, Silence(directory).tick)
        except Failure as failure:
            if directory.is_lost():  # the status there is another job's
                raise
            if isinstance(failure, local.RankDied):
                _report_death(directory, failure, memory_advice(config, size), began)
            elif str(failure):  # the ranks refused to start
                with directory.writing():
                    directory.set_status(state="failed", fault="user", error=str(failure))
                raise
            if _wants_another_layout(directory, signals):
                directory.set_status(state="running", fault=None)
                continue
            # A job that cannot finish one step would only fail again.
            stepped = directory.metrics_file.exists() and directory.metrics_file.stat().st_mtime > began
            worth_it = stepped and directory.recorded_status().fault == "machine"
            if (
                not worth_it
                or (directory.recorded_status().bad_host and is_supervised())  # which leaves this host
                or restart > config.guard.max_restarts
                or signals.stop
                or directory.stop_requested()
            ):
                raise type(failure)("") from None
        log.info("Restart %d of at most %d, from the last checkpoint.", restart, config.guard.max_restarts)
        directory.set_status(state="running", fault=None)
        restart += 1


def _report_death(directory: RunDirectory, death: Failure, advice: str, began: float) -> None:
    message = str(death)
    fault = "machine"
    kind = "error"
    if "SIGKILL" in message and may_have_run_out(directory, began):
        message = f"{death} Memory has likely run out. {NEXT_LAYOUT}"
        fault = "memory"
        kind = "memory"
    elif "SIGKILL" in message:
        message = f"{death} If memory ran out: {advice}"
    log.error("%s", message)
    with directory.writing():
        directory.remove_partial_files()
        directory.add_event(kind, directory.status().step, message, began=began)
        directory.set_status(state="failed", fault=fault, error=message)
