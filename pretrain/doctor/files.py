"""Whether the nodes share a folder as a run needs: its files, its renames and its locks."""

import contextlib
import fcntl
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from pretrain.comm.environment import local_rank
from pretrain.doctor.runner import CheckRunner, Values

NEW_NAME_S = 2.0
CACHED_S = 65.0  # NFS may remember a name's old file for a minute
SKEW_S = 30.0  # a run's lease goes by its file's time
_SHARE = "Keep run.dir and data.cache on a file system that every node mounts alike, and give it as --dir."
_LOCKS = (
    "Mount it with locks that span nodes (Lustre: flock; NFS: neither nolock nor local_lock). "
    "Runs stay right without, but wait up to a minute to learn whether another job is alive."
)


def file_system(runner: CheckRunner, folder: Path) -> None:
    """The leader writes, renames and locks. One rank of each node looks, and renames a file of its own."""
    scratch = Path(runner.broadcast(str(folder.absolute() / f".doctor-{secrets.token_hex(8)}")))
    shared = scratch / "shared"
    patience = min(CACHED_S, runner.timeout / 2)
    lookers: list[int] = []

    def create() -> Values:
        scratch.mkdir()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        shared.write_text("old")
        return {"folder": str(scratch.parent), "GiB free": shutil.disk_usage(scratch).free / 2**30}

    def see_and_rename() -> Values | None:
        if not _comes_to_hold(shared, "old", NEW_NAME_S):
            runner.report(f"It does not see what the first node writes in {scratch.parent}.", _SHARE)
            return None
        _rename_into(rank_folder := scratch / str(runner.rank), "whole")
        if abs(skew := time.time() - rank_folder.stat().st_mtime) > SKEW_S:
            runner.report(
                f"Its clock differs from the file server's by {skew:+.0f} s.", "Have NTP set the clocks."
            )
        return {"folder": str(scratch.parent)}

    def see_theirs_and_rename() -> None:
        for rank in lookers:
            if not _comes_to_hold(scratch / str(rank), "whole", patience):
                runner.report("A file that it renamed is not whole on the first node.", _SHARE, rank)
        _rename_into(shared, "new")

    def see_the_rename() -> None:
        if not _comes_to_hold(shared, "new", patience):
            runner.report(f"{patience:g} s after a rename on the first node, it reads the old file.", _SHARE)

    def lock() -> None:
        """The token cache's kind of lock. On GPFS, an flock would never reach another node."""
        fcntl.lockf(stack.enter_context((scratch / "lock").open("w")), fcntl.LOCK_EX)

    def try_the_lock() -> None:
        with (scratch / "lock").open("a") as file, contextlib.suppress(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            runner.report(f"It got a lock in {scratch.parent} that another holds.", _LOCKS)

    def fails(takes_part: bool, look: Callable[[], Values | None], advice: str = _SHARE) -> bool:
        runner.run_on_all_ranks(look if takes_part else lambda: None, advice)
        return runner.broadcast(bool(runner.problems))

    leads = runner.rank == 0
    looks = local_rank() == 0
    with contextlib.ExitStack() as stack:
        if fails(leads, create) or fails(looks, see_and_rename):
            return
        lookers += [rank for rank, values in runner.values.items() if values]
        if not (
            fails(leads, see_theirs_and_rename) or fails(looks, see_the_rename) or fails(leads, lock, _LOCKS)
        ):
            fails(looks and not leads, try_the_lock, _LOCKS)  # a process never blocks its own lockf


def _rename_into(path: Path, text: str) -> None:
    draft = path.with_suffix(".partial")
    draft.write_text(text)
    draft.replace(path)


def _comes_to_hold(path: Path, text: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if path.read_text() == text:
                return True
        time.sleep(0.05)
    return False
