"""Notices a frozen rank, and lets one rank speak for a job that fails.

Each rank leaves a heartbeat with its stack in the run directory. Files serve where the process groups
cannot: they need no answer from the frozen rank, nor from rank 0.
"""

import json
import math
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pretrain.comm import launches
from pretrain.console import console, log
from pretrain.errors import DirectoryLost, Failure, UserError
from pretrain.run.directory import Fault, RunDirectory

_BEATS = 12  # in one timeout
_LONGEST_BEAT_S = 50.0
_SPEAKING_S = 30.0  # for the first rank that fails to read every heartbeat, and speak
_COLLECTIVES = (str(Path("pretrain", "comm")), str(Path("torch", "distributed")))


class Watchdog:
    def __init__(
        self,
        directory: RunDirectory,
        rank: int,
        size: int,
        timeout: float,
        may_exit: bool = True,
        patience: float = math.inf,
    ) -> None:
        """Watches the thread that makes it. `patience` is the limit outside ordinary steps."""
        self.directory = directory
        self.rank = rank
        self.size = size
        self.timeout = timeout
        self.folder = directory.ranks_dir
        self.patience = patience
        self.step = self.batches = 0
        self._thread = threading.get_ident()
        self._may_exit = may_exit
        self._beat_s = min(min(timeout, patience) / _BEATS, _LONGEST_BEAT_S)
        self._idle_beats = 0  # counted, not timed: a job that was suspended as a whole is not frozen
        self._patient = self._can_beat = True
        self._together = False
        self._ended = threading.Event()
        self._start = f"{directory.claim}-{os.environ.get('MASTER_PORT', 0)}"  # a restart has another port
        self._told = self.folder / f"failure-{self._start}"

    def start(self) -> None:
        """Call this before the ranks meet: no timeout of NCCL covers the making of a communicator."""
        if self.size == 1:  # which may start again in its own process
            with suppress(OSError):
                self._told.unlink()
        self._beat()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def meet(self) -> None:
        """From here, every rank has a heartbeat."""
        self._together = True
        self._beat()

    def part(self) -> None:
        """From here, each rank ends in its own time."""
        self._together = False
        self._patient = True
        self._idle_beats = 0

    def close(self) -> None:
        self._ended.set()

    def progress(self, step: int) -> None:
        """From here, the next step is due within the timeout."""
        self.step = step
        self._idle_beats = 0
        self._patient = False

    @contextmanager
    def patient(self) -> Iterator[None]:
        """For work with no steps in it, such as an evaluation. Each collective counts as progress."""
        before = self._patient
        self._patient = True
        try:
            yield
        finally:
            self._idle_beats = 0
            self._patient = before

    def fail(
        self, message: str | Callable[[], str], fault: Fault, kind: str = "error", bad_host: str | None = None
    ) -> Failure:
        """Tell and record a failure, unless another rank was first. Returns what to raise: it is silent."""
        try:
            self.directory.check_claim()
        except DirectoryLost as lost:
            if self.rank:  # the leader speaks, and the launcher ends all ranks when one exits
                time.sleep(2)
            return lost
        try:
            self._told.touch(exist_ok=False)
        except FileExistsError:
            return UserError("") if self._first_fault() == "user" else Failure("")
        except OSError:
            if self.rank:
                time.sleep(2)
        message = message if isinstance(message, str) else message()
        log.error("%s", message)
        with suppress(OSError, Failure):  # the disk may be full
            self.directory.set_status(state="failed", error=message, fault=fault, bad_host=bad_host)
            self.directory.add_event(kind, self.step, message, began=self.directory.recorded_status().began)
        with suppress(OSError):
            self._told.write_text(fault)
        return UserError("") if fault == "user" else Failure("")

    def _first_fault(self) -> str:
        """The launcher ends all ranks when one exits, so wait until the first has spoken."""
        deadline = time.monotonic() + min(5 + self.size / 100, _SPEAKING_S)
        pause = 0.02
        while time.monotonic() < deadline:
            with suppress(OSError):
                if fault := self._told.read_text():
                    return fault
            time.sleep(pause := min(1.5 * pause, 2))
        return ""

    def _watch(self) -> None:
        heard = None
        launched = launches.launched()
        silent_beats = 0
        while not self._ended.wait(self._beat_s):
            self._beat()
            latest = self._heartbeat((self.rank + 1) % self.size).get("time") if self._together else None
            silent_beats = silent_beats + 1 if self._together and latest == heard and self._can_beat else 0
            heard = latest
            before = launched
            launched = launches.launched()
            self._idle_beats = 0 if self._patient and launched != before else self._idle_beats + 1
            limit = self.patience if self._patient else self.timeout
            left = min(
                limit / self._beat_s - self._idle_beats, self.timeout / self._beat_s - silent_beats - 2
            )
            if 1.5 < left <= 2.5 and self.size > 1 and self._can_beat:  # the first to exit ends all
                launches.dump_unfinished(self.directory.path / "collectives" / f"rank-{self.rank:05d}.json")
            if left > 0.5 or self._ended.is_set():
                continue
            if not self._may_exit:
                log.warning("%s", self.diagnosis())
                self._idle_beats = 0
                self._patient = True
                continue
            self.fail(self.diagnosis, "machine", kind="frozen")
            console.show_cursor()
            os._exit(Failure.exit_status)  # the training thread cannot be woken

    def _beat(self) -> None:
        if self.directory.is_lost():
            self._can_beat = False
            return
        frame = sys._current_frames().get(self._thread)
        stack = traceback.extract_stack(frame, limit=12)
        beat = {
            "start": self._start,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "time": time.time(),
            "step": self.step,
            # A CUDA graph's replay launches nothing that is counted, but it needs its batch.
            "launched": launches.launched() | {"batches": self.batches},
            "waiting": any(folder in entry.filename for entry in stack for folder in _COLLECTIVES),
            "stack": "".join(stack.format()).rstrip(),
        }
        try:
            self.folder.mkdir(exist_ok=True)
            draft = self.folder / f"{self.rank}.{threading.get_ident()}.partial"
            draft.write_text(json.dumps(beat))
            draft.replace(self.folder / f"{self.rank}.json")
            self._can_beat = True
        except OSError:  # on a full disk the others fall silent too
            self._can_beat = False

    def _heartbeat(self, rank: int) -> dict[str, Any]:
        try:
            beat = json.loads((self.folder / f"{rank}.json").read_bytes())
        except (OSError, ValueError):
            return {}
        return beat if beat.get("start") == self._start else {}

    def diagnosis(self) -> str:
        beats = [self._heartbeat(rank) for rank in range(self.size)]
        lately = time.time() - 6 * self._beat_s
        silent = [rank for rank, beat in enumerate(beats) if beat.get("time", 0) < lately]
        is_long = self._patient and not (silent and self._together)
        key, seconds = ("start_timeout", self.patience) if is_long else ("timeout", self.timeout)
        if is_long and self._idle_beats * self._beat_s < 0.9 * seconds:  # a collective has timed out first
            stall = f"a wait for other ranks has run out after step {self.step}."
        else:
            stall = f"no progress after step {self.step} within guard.{key}={seconds:g} seconds."
        advice = f"If {'it' if is_long else 'a step'} really takes that long, raise guard.{key}."
        if not (blamed := silent or _waited_for(beats)):
            return (
                f"All {self.size} ranks are frozen: {stall} None is behind the others, so a GPU, the network "
                f"or a file system has stalled. {advice} Rank 0's last stack:\n{beats[0]['stack']}"
            )
        rank, *others = blamed
        beat = beats[rank]
        also = f" So are {len(others)} more: {others[:16]}." if others else ""
        where = f" on {beat['host']} (process {beat['pid']})" if beat else ""
        stack = f"Its last stack:\n{beat['stack']}" if beat else "It has left no heartbeat."
        return f"Rank {rank}{where} is frozen: {stall}{also} {advice} {stack}"


def _waited_for(beats: list[dict[str, Any]]) -> list[int]:
    """Those who have launched less than a peer, and least seem to wait for another themselves."""
    behind, ahead = launches.laggards([beat["launched"] for beat in beats])
    signs = {rank: (rank in ahead) + beats[rank]["waiting"] for rank in sorted(behind) or range(len(beats))}
    fewest = min(signs.values())
    blamed = [rank for rank, number in signs.items() if number == fewest]
    return [] if len(blamed) == len(beats) > 1 else blamed
