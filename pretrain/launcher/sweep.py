"""Many training jobs on this machine: in turn, or side by side on its GPUs or cores."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path

from pretrain.config import Config
from pretrain.config.plugins import reloaded
from pretrain.console import JOB_NAME, log, start_logging
from pretrain.errors import Failure, UserError
from pretrain.launcher import local
from pretrain.launcher.training import run_job
from pretrain.planner.estimate import Estimate
from pretrain.planner.hardware import this_machine
from pretrain.plugins.loading import plugin_error
from pretrain.plugins.trust import consent, trusting
from pretrain.preflight.resolve import review
from pretrain.run.directory import RunDirectory
from pretrain.run.signals import Signals, handled_by

Chain = Sequence[Config]  # each job branches from the one before it
LIBRARIES_BYTES = 2**29  # what torch takes in each process


def run_sweep(chains: Sequence[Chain], nproc: int | None, most: int | None = None) -> list[str]:
    """Checks the sweep, and runs at most `most` jobs at once. Returns the runs of the chains that failed.

    It continues after a failed job, but not after a signal or a user's mistake.
    """
    if most is not None and most < 1:
        raise UserError(f"--jobs {most} is not a count of jobs. For one at a time, use --jobs 1.")
    size = local.world_size(nproc)
    local.follow_launcher()
    configs = [review(reloaded(chain[0]), size).config for chain in chains]
    slots = _slots(configs, size, most)
    if len(slots) > 1:
        log.info("Running %d jobs at a time. --jobs N sets another count.", len(slots))
        return _side_by_side(chains, size, slots)
    # What one job's plugin patches must not reach the next job.
    launching = size > 1 or len({tuple(config.plugin_hashes) for config in configs}) > 1
    failures = []
    for number, chain in enumerate(chains, 1):
        log.info("Job %d of %d: %s", number, len(chains), chain[-1].run.dir)
        signals = Signals()
        if not _run_chain(chain, size, launching, signals):
            failures.append(chain[-1].run.dir)
        if signals.stop:
            break
    return failures


def _run_chain(chain: Chain, size: int, launching: bool, signals: Signals) -> bool:
    """Whether no job failed."""
    for config in chain:
        if JOB_NAME in os.environ:
            os.environ[JOB_NAME] = Path(config.run.dir).name
        try:
            run_job(reloaded(config), size, launching, signals)
        except Failure as failure:
            if isinstance(failure, UserError):
                raise
            if str(failure):
                log.error("%s", failure)
            return False
        if signals.stop or RunDirectory(config.run.dir).recorded_status().state != "done":
            break
    return True


def _slots(configs: Sequence[Config], size: int, most: int | None) -> list[dict[str, str]]:
    """The environment of each job that runs at one time: its own GPUs, and its share of the cores."""
    if most == 1 or len(configs) == 1:
        return [{}]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS", "")
    cores = min(cores, int(threads) or cores) if threads.isdecimal() else cores
    if gpus := _gpus():
        room = len(gpus) // size
        if most and most > room > 0:
            raise UserError(
                f"--jobs {most} needs {most * size} GPUs, and there are {len(gpus)}. Use --jobs {room}."
            )
    else:
        room = most or min(cores, _ranks_in_memory(configs, size)) // size
    count = max(1, min(most or room, len(configs)))
    shared = {"OMP_NUM_THREADS": str(max(1, cores // (count * size)))}
    return [
        shared | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus[slot * size :][:size])} if gpus else {})
        for slot in range(count)
    ]


def _ranks_in_memory(configs: Sequence[Config], size: int) -> int:
    """In half of it, since the estimate is rough and the machine has other work."""
    try:
        largest = max(sum(Estimate(config, size).memory().values()) for config in configs)
    except UserError:  # a plugin's layer need not know its memory
        return 0
    return this_machine(1).memory // 2 // (largest + LIBRARIES_BYTES)


def _gpus() -> list[str]:
    """By the names that CUDA_VISIBLE_DEVICES takes."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) == "":
        return []
    import torch

    count = torch.cuda.device_count()  # unlike is_available, this takes no memory on a GPU
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def _side_by_side(chains: Sequence[Chain], size: int, slots: list[dict[str, str]]) -> list[str]:
    waiting = list(chains)
    signals = Signals()
    failures = []
    is_refused = False
    running: dict[BaseProcess, tuple[str, dict[str, str]]] = {}

    def pass_on(number: int, _frame: object) -> None:
        for process in running:
            if process.pid and process.exitcode is None:
                os.kill(process.pid, number)
        signals.note(number)

    with handled_by(pass_on):
        while running or (waiting and not signals.stop and not is_refused):
            if slots and waiting and not signals.stop and not is_refused:
                chain = waiting.pop(0)
                slot = slots.pop(0)
                folder = chain[-1].run.dir
                log.info("Job %d of %d: %s", len(chains) - len(waiting), len(chains), folder)
                process: BaseProcess = multiprocessing.get_context("spawn").Process(
                    target=_work, args=(chain, size, consent.get().trusted)
                )
                # With no live line on the shared terminal, and no imports from the working directory.
                with _exported(slot | {JOB_NAME: Path(folder).name, "TERM": "dumb", "PYTHONSAFEPATH": "1"}):
                    process.start()
                running[process] = folder, slot
                continue
            ended = multiprocessing.connection.wait([process.sentinel for process in running])
            for process in [process for process in running if process.sentinel in ended]:
                process.join()
                folder, slot = running.pop(process)
                slots.append(slot)
                is_refused |= process.exitcode == UserError.exit_status
                if process.exitcode == Failure.exit_status or (process.exitcode and not signals.stop):
                    failures.append(folder)
    if is_refused:
        raise UserError("")  # that job has told it
    return failures


@contextmanager
def _exported(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _work(chain: Chain, size: int, trusted: bool) -> None:
    """A chain's own process."""
    threading.Thread(target=_die_with_sweep, daemon=True).start()
    start_logging()
    try:
        with trusting(trusted):
            sys.exit(0 if _run_chain(chain, size, size > 1, Signals()) else Failure.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if not (mistake := error if isinstance(error, UserError) else plugin_error(error)):
            raise
        if str(mistake):
            log.error("%s", mistake)
        sys.exit(mistake.exit_status)


def _die_with_sweep() -> None:
    if sweep := multiprocessing.parent_process():
        sweep.join()
        os.kill(os.getpid(), signal.SIGKILL)
