"""Runs checks as commands, several at a time, and starts none after a deadline."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
TIMEOUT_S = 360  # above tests/support/ranks.py's, which can say which ranks hang
POLL_S = 0.1

PASSED = "passed"
FAILED = "FAILED"
MISSED = "missed its target"
SKIPPED = "skipped"
UNFINISHED = "unfinished"
NOT_RUN = "not run"


def by_exit_status(status, output):
    return FAILED if status else PASSED


@dataclass(eq=False)
class Check:
    title: str
    command: list[str]
    judge: Callable[[int, str], str] = by_exit_status  # exit status and output -> verdict
    verdict: str = NOT_RUN
    seconds: float = 0.0
    output: str = ""


class _Process:
    """A check in a process group of its own, so that a hang or a CUDA error ends with it, ranks and all."""

    def __init__(self, check):
        self.check = check
        self.started = time.monotonic()
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (`end` closes it)
        self.process = subprocess.Popen(
            check.command,
            cwd=CHECKOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        check.verdict = UNFINISHED

    def end(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        with self.log:
            self.log.seek(0)
            self.check.output = self.log.read()
        self.check.seconds = time.monotonic() - self.started

    def poll(self, timeout_s):
        """Whether the check is over. It then has its verdict."""
        status = self.process.poll()
        if status is None and time.monotonic() - self.started < timeout_s:
            return False
        self.end()
        if status is None:
            self.check.verdict = FAILED
            self.check.output += f"\nStopped after {timeout_s} s."
        else:
            self.check.verdict = self.check.judge(status, self.check.output)
        return True


def run_checks(checks, jobs, deadline, on_change, timeout_s=TIMEOUT_S):
    """Runs those that have not run, in order. `on_change(check)` hears when each starts, and when it ends.

    `deadline` is a time of `time.monotonic`. A check that has started by then may finish.
    """
    waiting = [check for check in checks if check.verdict == NOT_RUN]
    running = []
    try:
        while True:
            while waiting and len(running) < jobs and time.monotonic() < deadline:
                running.append(_Process(waiting.pop(0)))
                on_change(running[-1].check)
            if not running:
                return
            time.sleep(POLL_S)
            for process in list(running):
                if process.poll(timeout_s):
                    running.remove(process)
                    on_change(process.check)
    finally:
        for process in running:
            process.end()
