"""Signals that ask a job to save and stop. A handler only takes note; the ranks agree after the step."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum


class Stop(IntEnum):
    """Why a job ends early. Of two reasons the larger wins, so a user's stop is never requeued."""

    NO = 0
    PREEMPTED = 1
    REQUESTED = 2


REASONS = {signal.SIGUSR1: Stop.PREEMPTED, signal.SIGTERM: Stop.PREEMPTED, signal.SIGINT: Stop.REQUESTED}


@contextmanager
def held_back() -> Iterator[None]:
    """A process that starts meanwhile inherits the mask, so these signals wait until it asks for them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, REASONS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Python runs handlers in the main thread alone. From another, the signals stay their owner's."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in REASONS if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


class Signals:
    def __init__(self, is_guest: bool = False) -> None:
        """A guest runs in the process of `fit`'s caller, and must neither end it nor leave a trace in it."""
        self.stop = Stop.NO
        self.is_guest = is_guest
        self._first_interrupt = float("inf")

    def note(self, number: int, _frame: object = None) -> None:
        self.stop = max(self.stop, REASONS[signal.Signals(number)])
        if number == signal.SIGINT:
            # One Ctrl-C may arrive twice, from the terminal and from a launcher. A later one means "now".
            self._first_interrupt = min(self._first_interrupt, time.monotonic())
            if time.monotonic() - self._first_interrupt > 1:
                raise KeyboardInterrupt

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Also takes the signals that a launcher held back while this process started."""
        if self.is_guest:
            with handled_by(self.note):
                yield
            return
        before = {number: signal.signal(number, self.note) for number in REASONS}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, REASONS)
        try:
            yield
        finally:
            # A job that is stopping has saved by now, and an echo of the signal must not fail it.
            for number, handler in before.items():
                signal.signal(number, signal.SIG_IGN if self.stop else handler)
