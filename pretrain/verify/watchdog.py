"""Ends `verify` when a replay hangs. NCCL's timeout does not cover one, and its host cannot be woken."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pretrain.console import log
from pretrain.errors import Failure


@contextmanager
def exit_on_hang(seconds: float) -> Iterator[Callable[[], None]]:
    """Call the result after each step."""
    progress = threading.Event()
    finished = threading.Event()

    def watch() -> None:
        while progress.wait(min(seconds, threading.TIMEOUT_MAX)):
            progress.clear()
            if finished.is_set():
                return
        log.error(
            "Eager steps work, but with CUDA graphs a step did not end within %g s (guard.timeout). "
            "Train with train.graph=false. To find the cause, run again with NCCL_DEBUG=INFO.",
            seconds,
        )
        os._exit(Failure.exit_status)

    threading.Thread(target=watch, name="verify-watchdog", daemon=True).start()
    try:
        yield progress.set
    finally:
        finished.set()
        progress.set()
