"""The ranks of `doctor`. They talk through the store alone, which works where gloo or NCCL may not."""

import contextlib
import itertools
import json
import os
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pretrain.comm import environment
from pretrain.comm.store import open_store
from pretrain.console import log
from pretrain.errors import Failure
from pretrain.plugins.blame import is_lost_peer

Values = dict[str, Any]
EXCLUDE = "Leave the node out (--exclude in slurm.sbatch_args), and tell its administrator."
GRACE_S = 5.0  # for a rank to say that its time is up, or to hear the last word


class Problem(NamedTuple):
    rank: int
    problem: str
    advice: str
    may_be_anothers: bool = False  # it hangs or has lost contact, as does a rank that waits for a bad one


class Abandoned(Exception):
    """A rank hangs or is gone, so no further check can run."""


class CheckRunner:
    """Every rank makes the same calls. The leader alone collects `values` and `problems`."""

    def __init__(self, timeout: float) -> None:
        self.rank = environment.launched_rank()
        self.size = environment.launched_size()
        self.node = environment.host_name()
        self.timeout = timeout
        self.patience = 2 * (timeout + GRACE_S)  # for other ranks: the leader's verdict comes first
        self.device: torch.device | None = None  # once it is known to work
        self.nodes = {self.rank: self.node}
        self.values: dict[int, Values] = {}
        self.problems: list[Problem] = []
        self.is_stuck = False
        self._worker = ThreadPoolExecutor(1)  # always the same thread, since CUDA's device is a thread's
        self._rounds = itertools.count()
        self._store = self._connect() if self.size > 1 else dist.HashStore()

    def _connect(self) -> Any:
        try:
            store = open_store(timedelta(seconds=self.timeout))
        except RuntimeError as error:
            host, port = environment.meeting_point()
            log.error(
                "%s cannot reach the first node at %s, port %d: %s. Check the route and the firewall, or "
                "export MASTER_ADDR and MASTER_PORT.",
                *(self.node, host, port, str(error).splitlines()[0]),
            )
            raise Failure("") from None
        store.set_timeout(timedelta(seconds=self.patience))
        return dist.PrefixStore(f"doctor-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def report(
        self, problem: str, advice: str = EXCLUDE, rank: int | None = None, may_be_anothers: bool = False
    ) -> None:
        """This rank, from within `run_on_all_ranks`. The leader may report any, at any time."""
        self.problems.append(Problem(self.rank if rank is None else rank, problem, advice, may_be_anothers))

    def run_on_all_ranks(self, look: Callable[[], Values | None], advice: str = EXCLUDE) -> dict[int, Values]:
        """Run `look` on every rank, within the time limit. The leader gets all that this check has found."""
        deadline = time.monotonic() + self.timeout + GRACE_S
        work = self._worker.submit(look)
        values = None
        if not wait([work], self.timeout).done:
            self.is_stuck = True
            problem = f"The check did not end within {self.timeout:g} s."
            self.report(problem, f"Raise --timeout. Or: {advice}", may_be_anothers=True)
        elif error := work.exception():
            problem = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
            self.report(problem, advice, may_be_anothers=is_lost_peer(error))
        else:
            values = work.result()
        answer = [self.node, values or {}, self.problems if self.rank else [], self.is_stuck]
        keys = [f"{number}/{rank}" for number in [next(self._rounds)] for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(answer))
        if self.rank:
            self.problems = []
        if not self.broadcast(self.rank == 0 and self._collect(keys, deadline)):
            raise Abandoned
        return self.values

    def _collect(self, keys: list[str], deadline: float) -> bool:
        """Whether all ranks can continue."""
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.01)
        silent = []
        stuck = False
        for rank, key in enumerate(keys):
            if not self._store.check([key]):
                silent.append(rank)
                continue
            self.nodes[rank], values, problems, is_stuck = json.loads(self._store.get(key))
            self.values.setdefault(rank, {}).update(values)
            self.problems += [Problem(*problem) for problem in problems]
            stuck |= is_stuck
        unheard = _step_nodes() - set(self.nodes.values()) if silent else set()
        for rank in silent:
            self.nodes.setdefault(rank, ",".join(sorted(unheard)))
            advice = f"See the launcher's output: it has died, or cannot reach {self.node}."
            self.report(f"No answer within {self.timeout:g} s.", advice, rank)
        return not (silent or stuck)

    def broadcast(self, value: Any) -> Any:
        """The leader's value, on every rank."""
        key = str(next(self._rounds))
        if self.rank == 0:
            self._store.set(key, json.dumps(value))
        return json.loads(self._store.get(key))

    def leave(self) -> None:
        """The rank that serves the store stays until the others have heard all."""
        deadline = time.monotonic() + GRACE_S
        left = self._store.add("left", 1)
        while (
            self.size > 1 and environment.serves_store() and left < self.size and time.monotonic() < deadline
        ):
            time.sleep(0.01)
            left = self._store.add("left", 0)


def report_outliers(runner: CheckRunner, key: str, advice: str) -> None:
    """The ranks that differ from most."""
    by_rank = {rank: str(values[key]) for rank, values in runner.values.items() if key in values}
    for usual, _ in Counter(by_rank.values()).most_common(1):
        for rank in (rank for rank, value in by_rank.items() if value != usual):
            runner.report(f"{key} is {by_rank[rank]} here, and {usual} elsewhere.", advice, rank)


def _step_nodes() -> set[str]:
    """Empty where srun did not start the ranks, or a container lacks scontrol."""
    with contextlib.suppress(KeyError, OSError, subprocess.TimeoutExpired):
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        return set(subprocess.run(command, capture_output=True, text=True, timeout=GRACE_S).stdout.split())
    return set()
