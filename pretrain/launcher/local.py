"""Ranks on this machine: starts them, passes signals on, and ends them together."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from pretrain.comm.environment import is_launched, launched_size
from pretrain.errors import REFUSAL_FILE, Failure, UserError
from pretrain.run.signals import REASONS, handled_by, held_back

_LAUNCHER = "PRETRAIN_LAUNCHER_PID"
_GRACE_S = 3.0  # when one rank has failed, the leader gets this long to say why
_PR_SET_PDEATHSIG = 1
_KILL_WAIT_S = 60  # a rank that is stuck in a driver does not even die

Watch = Callable[[float], str | None]  # hears of the seconds that pass, and may say why the ranks must end


class RankDied(Failure):
    """A rank ended by a signal, and so could say nothing itself."""


def world_size(nproc: int | None) -> int:
    """The job's ranks: its launcher's, or else those that `--nproc` asks for."""
    if nproc is not None and not 1 <= nproc <= 256:
        raise UserError(f"--nproc {nproc} is not a count of local ranks. Use 1 to 256, such as --nproc 2.")
    if starts_ranks(nproc):
        return nproc or 1
    if nproc not in (None, 1, launched_size()) and not is_own_rank():
        raise UserError(
            f"--nproc {nproc} was given under a launcher that has started {launched_size()} ranks. "
            "Leave --nproc out."
        )
    return launched_size()


def starts_ranks(nproc: int | None) -> bool:
    """A launcher's only task, such as the script of a one-node SLURM job, may start ranks of its own."""
    return (nproc or 1) > 1 and not (is_launched() and launched_size() > 1)


def is_own_rank() -> bool:
    """Whether `launch` started this process."""
    return _LAUNCHER in os.environ


def run_on_ranks(nproc: int | None, arguments: list[str], work: Callable[[], None]) -> None:
    """Call `work`, or start `nproc` copies of the command line, which then call it."""
    size = world_size(nproc)
    if starts_ranks(nproc):
        launch(size, arguments)
    else:
        follow_launcher()
        work()


def follow_launcher() -> None:
    """Die when `launch` or torchrun does, even of SIGKILL, and take the signals that `launch` held back."""
    if is_own_rank() or "TORCHELASTIC_RUN_ID" in os.environ:
        launcher = int(os.environ.get(_LAUNCHER, os.getppid()))
        if sys.platform == "linux":  # unlike the thread, this also ends a frozen rank
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        threading.Thread(target=_die_with, args=(launcher,), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, REASONS)


def _die_with(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


def launch(
    size: int,
    arguments: Sequence[str],
    on_signal: Callable[[int], None] = lambda number: None,
    watch: Watch = lambda seconds: None,
) -> None:
    """Run `pretrain *arguments` as `size` ranks. A failure that they have told is raised with no message."""
    ranks: list[subprocess.Popen[bytes]] = []
    interrupts: list[float] = []

    def pass_on(number: int, _frame: object) -> None:
        on_signal(number)
        if number == signal.SIGINT:
            interrupts.append(time.monotonic())
            if interrupts[-1] - interrupts[0] > 1:  # a second Ctrl-C, not an echo of the first
                raise KeyboardInterrupt
        for rank in ranks:
            rank.send_signal(number)

    with ExitStack() as stack:
        refusal = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pretrain-")), "refusal")
        shared = _environment(size) | {REFUSAL_FILE: str(refusal)}
        try:
            with held_back():  # a signal then waits in each rank until that is ready for it
                stack.enter_context(handled_by(pass_on))
                for rank in map(str, range(size)):
                    rank_env = shared | {"RANK": rank, "LOCAL_RANK": rank}
                    ranks.append(
                        subprocess.Popen([sys.executable, "-P", "-m", "pretrain", *arguments], env=rank_env)
                    )
            _await(ranks, watch)
        except Failure:
            if refusal.exists():  # one rank's mistake or every rank's, it is told once
                raise UserError(refusal.read_text(encoding="utf-8")) from None
            raise
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_KILL_WAIT_S)


def _environment(size: int) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    return inherited | {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        _LAUNCHER: str(os.getpid()),
    }


def _await(ranks: Sequence[subprocess.Popen[bytes]], watch: Watch) -> None:
    deadline = float("inf")
    while True:
        statuses = [rank.poll() for rank in ranks]
        for rank, status in enumerate(statuses):
            if status is not None and status < 0:
                name = signal.Signals(-status).name
                raise RankDied(f"Rank {rank} on {socket.gethostname()} was killed by {name}.")
        if any(statuses):
            deadline = min(deadline, time.monotonic() + _GRACE_S)
        if None not in statuses or statuses[0] or time.monotonic() > deadline:
            break
        if hang := watch(0.05):
            raise RankDied(hang)
        time.sleep(0.05)
    if 130 in statuses:
        raise KeyboardInterrupt
    if any(statuses):
        raise UserError("") if UserError.exit_status in statuses else Failure("")
