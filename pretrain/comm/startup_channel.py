"""Rank 0 sends its preflight result over the TCPStore, before `init_process_group`."""

import itertools
import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from pretrain.comm import environment
from pretrain.comm.store import open_store
from pretrain.errors import Failure, MachineFault

LINGER_S = 60.0  # for ranks that are still importing torch
_jobs = itertools.count()  # of this process: torchrun's store outlives each


class StartupChannel:
    """One rank's object serves the store, so that one must be kept until the ranks have met."""

    def __init__(self, timeout_s: float) -> None:
        try:  # `World.join` will share the port
            store = open_store(timedelta(seconds=timeout_s))
        except dist.DistError as error:
            host, port = environment.meeting_point()
            cause = str(error).partition("\n")[0]
            raise MachineFault(f"The ranks cannot meet at {host}, port {port}: {cause}") from None
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self._store = dist.PrefixStore(f"channel-{restart}-{next(_jobs)}", store)
        self._numbers = map(str, itertools.count())

    def send(self, **message: Any) -> None:
        self._store.set(next(self._numbers), json.dumps(message))

    def recv(self, keep_waiting: Callable[[], bool]) -> dict[str, Any] | None:
        """The leader's next message, or None once it is no use to `keep_waiting` waiting."""
        key = next(self._numbers)
        pause = 0.01
        try:
            while not self._store.check([key]):
                if not keep_waiting():
                    return None
                time.sleep(pause := min(1.2 * pause, 1.0))
            return json.loads(self._store.get(key))
        except dist.DistError:
            raise Failure("The leader has ended before the ranks could meet.") from None

    def leave(self) -> None:
        """After a refusal. The store's process lives on until all have heard, but may speak meanwhile."""

        def linger() -> None:
            deadline = time.monotonic() + LINGER_S
            while self._store.add("left", 0) < environment.launched_size() and time.monotonic() < deadline:
                time.sleep(0.05)

        with suppress(dist.DistError):
            self._store.add("left", 1)
        if environment.serves_store():
            threading.Thread(target=linger, name="channel").start()
