"""Under torchrun or srun, the leader checks the job and tells the rest, who then only read its result."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pretrain.comm import environment
from pretrain.config import Config
from pretrain.console import log
from pretrain.data import handover
from pretrain.data.tokenizer.loading import Tokenizer
from pretrain.errors import Failure, MachineFault, UserError
from pretrain.files import refresh
from pretrain.preflight.job import after_preflight, preflight
from pretrain.preflight.resolve import Job
from pretrain.run.directory import RunDirectory
from pretrain.run.log_file import logging_to

if TYPE_CHECKING:
    from pretrain.comm.startup_channel import StartupChannel

LEADER_FIRST_S = 3.0  # torchrun ends all ranks as soon as one exits, and only one of them speaks


@contextmanager
def checked_by_leader(config: Config, size: int) -> Iterator[Job]:
    from pretrain.comm.startup_channel import StartupChannel  # imports torch

    channel = StartupChannel(config.guard.meeting_seconds)
    with ExitStack() as stack:
        if environment.launched_rank():
            job = _follow(channel, config)
            stack.enter_context(logging_to(RunDirectory(job.config.run.dir).log_file))
        else:
            job = stack.enter_context(_lead(channel, config, size))
        if not environment.serves_store():
            del channel  # and its socket
        yield job


@contextmanager
def _lead(channel: "StartupChannel", config: Config, size: int) -> Iterator[Job]:
    def ask_for_help(resolved: Config, tokenizer: Tokenizer) -> None:
        channel.send(tokenize=str(handover.offer_work(resolved, tokenizer)))

    with ExitStack() as stack:
        try:
            job = stack.enter_context(preflight(config, size, ask_for_help))
        except BaseException as error:
            channel.send(refused=f"{error!s:.2000}", is_mistake=isinstance(error, UserError))
            channel.leave()
            raise
        channel.send(run=job.config.run.dir, stop_at=job.config.train.stop_at)
        yield job


def _follow(channel: "StartupChannel", config: Config) -> Job:
    rank = environment.launched_rank()
    size = environment.launched_size()
    log_file = RunDirectory(config.run.dir).log_file
    limit = config.guard.start_seconds
    last_sign = time.time()

    def leader_works() -> bool:
        """Tokenizing may take any time, and logs a line each minute."""
        nonlocal last_sign
        if time.time() - last_sign > limit:
            with suppress(OSError):
                last_sign = max(last_sign, log_file.stat().st_mtime)
        return time.time() - last_sign <= limit

    while (message := channel.recv(leader_works)) and "tokenize" in message:
        with suppress(Failure, OSError):  # the leader reads every file too, and tells what is wrong
            handover.share_work(Path(message["tokenize"]), rank, size)
        last_sign = time.time()
    if message is None:
        frozen = (
            f"Rank 0 is frozen: its checks before the start showed no progress for {limit:g} seconds. "
            "If they really take that long, raise guard.start_timeout."
        )
        if rank > 1:
            time.sleep(LEADER_FIRST_S)
        log.error("%s", frozen)
        raise MachineFault(frozen)
    if "refused" in message:
        channel.leave()
        time.sleep(LEADER_FIRST_S if environment.ends_with_any_rank() else 0)
        raise (UserError if message["is_mistake"] else Failure)(message["refused"])
    try:
        refresh(Path(message["run"]).parent, Path(message["run"]))
        return after_preflight(RunDirectory(message["run"]), message["stop_at"])
    except Failure as failure:  # the leader saw nothing wrong
        log.error("Rank %d on %s: %s", rank, environment.host_name(), failure)
        raise
