"""Errors that are reported in a sentence, without a traceback, and retries of transient ones."""

import contextlib
import difflib
import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

import tenacity

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# An environment variable: the file in which `pretrain supervise` wants the text of a UserError.
REFUSAL_FILE = "PRETRAIN_REFUSAL_FILE"
FAULT_SUFFIX = ".machine"  # beside that file, for the text of a MachineFault
RETRY_PAUSES_S = (0.1, 1.0, 4.0, 15.0)
_TRANSIENT = (errno.EIO, errno.ESTALE, errno.ESHUTDOWN, errno.ETIMEDOUT)  # an NFS failover, a Lustre eviction
_BUSY_HUB = (408, 429, 500, 502, 503, 504)
# httpx's, by name: huggingface_hub's versions use different copies of it.
_BROKEN_OFF = ("ReadError", "ReadTimeout", "WriteError", "WriteTimeout", "RemoteProtocolError")
_UNREACHABLE = ("ConnectError", "ConnectTimeout")


class Failure(Exception):
    """Something went wrong, and the message says all there is to say."""

    exit_status = 1


class UserError(Failure):
    """The user's mistake. The message names the key or file, the cause, and what would work."""

    exit_status = 2


class DirectoryLost(Failure):
    """run.dir no longer names the directory that this job took, so the job must write nothing there."""


class MachineFault(Failure):
    """Another start, or another node, may do better."""


class BadHost(MachineFault):
    """One host is to blame, so `pretrain supervise` requeues the job without it.

    `host` is what `comm.environment.host_name()` gives there. Any rank may raise this, or all.
    """

    def __init__(self, message: str, host: str | None = None) -> None:
        super().__init__(message)
        self.host = host


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(50):  # `raise error from error` makes a ring
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def is_transient(error: BaseException) -> bool:
    """Whether it came from a fault of a file system or the hub that may be over soon.

    Outside a SLURM job, a hub that cannot be reached more likely means a mistyped path and no network.
    """
    names = _BROKEN_OFF + (_UNREACHABLE if "SLURM_JOB_ID" in os.environ else ())
    return any(
        (isinstance(cause, OSError) and cause.errno in _TRANSIENT)
        or getattr(getattr(cause, "response", None), "status_code", None) in _BUSY_HUB
        or (type(cause).__name__ in names and type(cause).__module__.startswith("http"))
        for cause in _causes(error)
    )


def _may_retry(error: BaseException) -> bool:
    is_exhausted = any(hasattr(cause, "was_retried") for cause in _causes(error))
    return isinstance(error, Exception) and is_transient(error) and not is_exhausted


def _give_up(state: tenacity.RetryCallState) -> None:
    """Marks the last error, so that a retried caller does not start the pauses over."""
    assert state.outcome
    vars(state.outcome.exception())["was_retried"] = True
    state.outcome.result()  # raises it


def retried(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Calls `work` again after a transient fault, so it must be idempotent."""

    @functools.wraps(work)
    def attempts(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_retry),
            stop=tenacity.stop_after_attempt(len(RETRY_PAUSES_S) + 1),
            wait=lambda state: (*RETRY_PAUSES_S, 0)[state.attempt_number - 1],
            retry_error_callback=_give_up,
        )
        return retrying(work, *arguments, **options)

    return attempts


def classified(failure: Failure) -> Failure:
    """Whatever it was told as, a failure that came from a transient fault is the machine's."""
    is_misnamed = str(failure) and is_transient(failure) and not isinstance(failure, MachineFault)
    return MachineFault(str(failure)) if is_misnamed else failure


def is_supervised() -> bool:
    """Whether `pretrain supervise`, or our own launcher, has started this process."""
    return REFUSAL_FILE in os.environ


def refuse_placeholder(head: bytes, name: str) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{name}, line 1: this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if head.startswith(b"/annex/objects/"):
        raise UserError(f"{name}, line 1: this is a git-annex pointer, not the data. Run `git annex get`.")


def refuse_placeholder_at(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                refuse_placeholder(file.read(64), str(path))


def suggest(given: str, valid: Iterable[str], list_all: bool = False) -> str:
    """Offers the nearest valid name, or else lists them. `list_all` does both: fp16 is no typo for fp64."""
    names = list(valid)
    offers = [f"Did you mean {name}?" for name in difflib.get_close_matches(given, names, n=1)]
    if list_all or not offers:
        offers.append(f"Choose from: {', '.join(names)}.")
    return " ".join(offers)
