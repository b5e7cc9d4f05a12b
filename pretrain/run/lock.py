"""One job at a time in a run directory, also where locks hold only within a node, or not at all.

The lock file names its holder, who renews the file's time while it lives: a lease. An `flock` only gives the
answer sooner. Should both fail, the newer claim wins, since a job looks for its own before it writes.
"""

import errno
import fcntl
import json
import os
import secrets
import shlex
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from pretrain.console import log
from pretrain.errors import UserError, retried

PATIENCE_S = 1.0  # a job that is just ending, or a look by `is_held`, passes within this
RENEW_S = 5.0
LEASE_S = 60.0
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return True


@retried
def _holder(path: Path) -> dict[str, Any]:
    """The last holder's note, with when it was `renewed`, and whether it has `ended` or was `copied`."""
    try:
        with path.open("rb") as file:  # NFS asks its server at an open, but not at a stat
            note, _, rest = file.read(2**12).partition(b"\n")
            holder = json.loads(note)
            ended = f"{holder.get('claim')} has ended".encode() in rest
            status = os.fstat(file.fileno())
            copied = holder.get("inode", status.st_ino) != status.st_ino
            return holder | {"renewed": status.st_mtime, "ended": ended, "copied": copied}
    except (FileNotFoundError, NotADirectoryError, ValueError, AttributeError, RecursionError):
        return {}


def _process(pid: int) -> tuple[str | None, str | None]:
    """Its state and its starting time, where the system shows them."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(") ")[2].split()
    except OSError:
        return None, None
    return fields[0], fields[19]


def _is_dead(holder: dict[str, Any]) -> bool:
    """In a container that starts again, another process has the same number."""
    try:
        os.kill(holder["pid"], 0)
    except (OSError, KeyError, TypeError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    state, born = _process(holder["pid"])
    return state == "Z" or (born is not None and born != holder.get("born", born))


def _has_lease(holder: dict[str, Any]) -> bool:
    if "claim" not in holder or holder["ended"] or time.time() - holder["renewed"] > LEASE_S:
        return False
    return not (holder.get("host") == socket.gethostname() and (holder["copied"] or _is_dead(holder)))


def in_use(run_dir: Path, holder: str = "another job") -> UserError:
    return UserError(
        f"{run_dir} is in use by {holder}. Wait for it, "
        f"end it with `pretrain stop {shlex.quote(str(run_dir))}`, or choose another run.dir."
    )


def _refusal(path: Path) -> UserError:
    holder = _holder(path)
    who = f" (process {holder.get('pid')} on {holder.get('host')})" if holder else ""
    return in_use(path.parent, f"another job{who}")


@retried
def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            is_locked = not _try(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    return is_locked or _has_lease(_holder(path))


@contextmanager
def hold(path: Path) -> Iterator[str]:
    """Yields the claim, which tells this holder from any other."""
    claim = secrets.token_hex(8)
    ended = threading.Event()
    with path.open("ab", buffering=0) as file:
        deadline = time.monotonic() + PATIENCE_S
        while not _try(file.fileno(), fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise _refusal(path)
            time.sleep(0.05)
        try:
            _take_over(path, file, _outwait_lease(path), claim)
            threading.Thread(target=_renew, args=(path, claim, ended), name="lease", daemon=True).start()
            yield claim
        finally:
            ended.set()
            _end(path, claim)


def _outwait_lease(path: Path) -> str | None:
    """A holder that lives shows it by a renewal. Returns the claim that has run out."""
    holder = _holder(path)
    deadline = time.monotonic() + LEASE_S / 4  # three renewals
    if _has_lease(holder):
        log.info("Waiting up to %g seconds for a sign of the job on %s.", LEASE_S / 4, holder.get("host"))
    while _has_lease(holder) and time.monotonic() < deadline:
        time.sleep(0.1)
        before = holder
        holder = _holder(path)
        if _has_lease(holder) and holder != before:
            raise _refusal(path)
    return holder.get("claim")


def _take_over(path: Path, file: IO[bytes], former: str | None, claim: str) -> None:
    """Of jobs that start together, one makes the folder first: every file server sees to that."""
    turn = path.with_name(f".{path.name}-turn")
    deadline = time.monotonic() + RENEW_S
    try:
        while time.monotonic() < deadline:  # after which a killed job must have left it
            with suppress(FileExistsError):
                turn.mkdir()
                break
            time.sleep(0.05)
        if claim_in(path) != former:
            raise _refusal(path)
        note = {"host": socket.gethostname(), "pid": os.getpid(), "slurm_job": os.environ.get("SLURM_JOB_ID")}
        note |= {"born": _process(os.getpid())[1], "inode": os.fstat(file.fileno()).st_ino}
        file.truncate(0)
        file.write(json.dumps(note | {"claim": claim}).encode() + b"\n")
        os.fsync(file.fileno())  # NFS sends the truncation at once, and the note only much later
    finally:
        with suppress(OSError):
            retried(turn.rmdir)()


def _renew(path: Path, claim: str, ended: threading.Event) -> None:
    while not ended.wait(RENEW_S) and not is_lost(path, claim):
        with suppress(OSError):
            os.utime(path)


def _end(path: Path, claim: str) -> None:
    """By appending, which can wipe out nobody's claim."""

    @retried
    def append() -> None:
        if claim_in(path) == claim:
            with path.open("a") as file:
                file.write(f"{claim} has ended\n")

    with suppress(OSError):  # the lease then runs out
        append()


def end_lease_of(path: Path, slurm_job: int) -> None:
    """For one who knows that this job's ranks are gone."""
    holder = _holder(path)
    if holder.get("slurm_job") == str(slurm_job) and _has_lease(holder):
        _end(path, holder["claim"])


def claim_in(path: Path) -> str | None:
    return _holder(path).get("claim")


def is_lost(path: Path, claim: str) -> bool:
    """Another job may have taken the file, or its name may have come to mean another's."""
    try:
        return claim.encode() not in path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:  # a file server's hiccup proves nothing
        return False
