"""A run's state as its user sees it, which takes SLURM's queue into account, and stopping a run."""

import time
from dataclasses import replace
from pathlib import Path

from pretrain.console import log
from pretrain.errors import Failure, UserError
from pretrain.files import is_run_directory
from pretrain.launcher.slurm import jobs as slurm
from pretrain.run import lock
from pretrain.run.directory import RunDirectory, Status

STOP_S = 3600


def open_run(path: str) -> RunDirectory:
    directory = RunDirectory(Path(path).expanduser().absolute())
    if not is_run_directory(directory.path):
        inner = sorted(directory.path.glob("*/status.json"))
        hint = f"Give one of the runs in it, such as {inner[0].parent}." if inner else "Give a run's run.dir."
        raise UserError(
            f"{path} {'is not a run directory' if directory.path.exists() else 'does not exist'}. {hint}"
        )
    return directory


def active_job(directory: RunDirectory) -> int | None:
    """The id of the run's SLURM job, while that waits or runs. One that was killed loses its lease."""
    record = slurm.JobRecord.read(directory.path)
    try:
        entry = record and slurm.look_up(record.id, record.name)
    except slurm.Refused:
        return None
    if record and entry and not entry.active:
        lock.end_lease_of(directory.lock_file, record.id)
    return record.id if record and entry and entry.active else None


def refuse_if_taken(directory: RunDirectory) -> None:
    job = active_job(directory)
    if job or directory.is_live():
        raise lock.in_use(directory.path, f"SLURM job {job}" if job else "another job")


def current_status(directory: RunDirectory) -> tuple[Status, slurm.QueueEntry | None]:
    """A run that SLURM will start again is `queued`, whatever ended it."""
    status = directory.status()
    record = slurm.JobRecord.read(directory.path)
    if directory.is_live():
        return replace(status, state="running") if status.state == "queued" else status, None
    is_retried = status.state == "failed" and status.fault in ("machine", "memory")
    unfinished = is_retried or status.state in ("queued", "preempted")
    if not record or not unfinished:
        return status, None
    try:
        entry = slurm.look_up(record.id, record.name)
    except slurm.Refused:  # a copy of the run, away from its cluster
        return status, None
    if directory.stop_requested() or (entry and entry.state == "CANCELLED"):
        return replace(status, state="stopped"), None
    if entry and entry.active:
        return replace(status, state="queued"), entry
    if status.state == "queued" and entry:
        error = f"SLURM job {record.id} ended as {entry.state} before it could train. See its log."
        return replace(status, state="failed", error=error), None
    return replace(status, state="stopped") if status.state == "queued" else status, None


def stop(directory: RunDirectory, wait: bool) -> None:
    """A job that trains saves first. One that does not has nothing to lose, and is cancelled."""
    job = active_job(directory)
    live = directory.is_live()
    if not live and not job:
        log.info("%s is not running.", directory.path)
        return
    with directory.writing():
        directory.request_stop()
    if not live:
        slurm.call("scancel", str(job))
        if not directory.is_live() and directory.recorded_status().state != "done":
            directory.set_status(state="stopped")
        log.info("Cancelled SLURM job %s.", job)
        return
    log.info("Asked %s to save and stop after its step.", directory.path)
    deadline = time.monotonic() + STOP_S
    while wait and directory.is_live():
        if time.monotonic() > deadline:
            raise Failure(f"{directory.path} still runs after {STOP_S} seconds. The request to stop stays.")
        time.sleep(0.2)
