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
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import Failure, MachineFault, UserError
from pretrain.files import refresh
from pretrain.run.directory import RunDirectory
from pretrain.run.log_file import logging_to
from pretrain.run.preflight import Job, after_preflight, preflight

if TYPE_CHECKING:
    from pretrain.comm.briefing import Briefing

LEADER_FIRST_S = 3.0  # torchrun ends all ranks as soon as one exits, and only one of them speaks


@contextmanager
def checked_by_leader(config: Config, size: int) -> Iterator[Job]:
    from pretrain.comm.briefing import Briefing  # imports torch

    briefing = Briefing(config.guard.meeting_seconds)
    with ExitStack() as stack:
        if environment.launched_rank():
            job = _follow(briefing, config)
            stack.enter_context(logging_to(RunDirectory(job.config.run.dir).log_file))
        else:
            job = stack.enter_context(_lead(briefing, config, size))
        if not environment.serves_store():
            del briefing  # and its socket
        yield job


@contextmanager
def _lead(briefing: "Briefing", config: Config, size: int) -> Iterator[Job]:
    def ask_for_help(resolved: Config, tokenizer: Tokenizer) -> None:
        briefing.tell(tokenize=str(handover.offer_work(resolved, tokenizer)))

    with ExitStack() as stack:
        try:
            job = stack.enter_context(preflight(config, size, ask_for_help))
        except BaseException as error:
            briefing.tell(refused=f"{error!s:.2000}", is_mistake=isinstance(error, UserError))
            briefing.leave()
            raise
        briefing.tell(run=job.config.run.dir, stop_at=job.config.train.stop_at)
        yield job


def _follow(briefing: "Briefing", config: Config) -> Job:
    rank, size = environment.launched_rank(), environment.launched_size()
    log_file, limit = RunDirectory(config.run.dir).log_file, config.guard.start_seconds
    last_sign = time.time()

    def leader_works() -> bool:
        """Tokenizing may take any time, and logs a line each minute."""
        nonlocal last_sign
        if time.time() - last_sign > limit:
            with suppress(OSError):
                last_sign = max(last_sign, log_file.stat().st_mtime)
        return time.time() - last_sign <= limit

    while (word := briefing.hear(leader_works)) and "tokenize" in word:
        with suppress(Failure, OSError):  # the leader reads every file too, and tells what is wrong
            handover.share_work(Path(word["tokenize"]), rank, size)
        last_sign = time.time()
    if word is None:
        message = (
            f"Rank 0 is frozen: its checks before the start showed no progress for {limit:g} seconds. "
            "If they really take that long, raise guard.start_timeout."
        )
        if rank > 1:
            time.sleep(LEADER_FIRST_S)
        log.error("%s", message)
        raise MachineFault(message)
    if "refused" in word:
        briefing.leave()
        time.sleep(LEADER_FIRST_S if environment.ends_with_any_rank() else 0)
        raise (UserError if word["is_mistake"] else Failure)(word["refused"])
    try:
        refresh(Path(word["run"]).parent, Path(word["run"]))
        return after_preflight(RunDirectory(word["run"]), word["stop_at"])
    except Failure as failure:  # the leader saw nothing wrong
        log.error("Rank %d on %s: %s", rank, environment.host_name(), failure)
        raise
