"""How many collectives this rank has launched with whom, which tells the rank that the others wait for.

A stack cannot tell: NCCL's `wait()` returns at once, and a host blocks later, in a copy or a launch.
"""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

_counts: Counter[str] = Counter()


class Launches:
    """A group's counts, under names that all its members share."""

    def __init__(self, purpose: str, ranks: tuple[int, ...], rank: int) -> None:
        self._name = f"{purpose} {hash(ranks):x}"
        self._rank = rank
        _counts[self._name] += 0

    def count(self, peers: Sequence[int]) -> None:
        """Sends and receives concern only their two ends."""
        for peer in peers:
            _counts[f"{self._name} {min(peer, self._rank)}-{max(peer, self._rank)}"] += 1
        _counts[self._name] += not peers


def launched() -> dict[str, int]:
    return dict(_counts)


def laggards(counts: Sequence[Mapping[str, int]]) -> tuple[set[int], set[int]]:
    """From each rank's `launched`: those behind another in some group, and those ahead of another."""
    numbers: dict[str, set[int]] = {}
    for row in counts:
        for group, number in row.items():
            numbers.setdefault(group, set()).add(number)
    behind = {rank for rank, row in enumerate(counts) if any(n < max(numbers[g]) for g, n in row.items())}
    ahead = {rank for rank, row in enumerate(counts) if any(n > min(numbers[g]) for g, n in row.items())}
    return behind, ahead


def dump_unfinished(path: Path) -> None:
    """torch's flight recorder, in the background: it asks the GPU, which may not answer."""

    def dump() -> None:
        with suppress(Exception):  # the diagnosis does not depend on it
            name = "_dump_nccl_trace_json" if dist.get_backend() == "nccl" else "_dump_fr_trace_json"
            trace = getattr(torch._C._distributed_c10d, name)(includeCollectives=True, onlyActive=True)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(trace)

    threading.Thread(target=dump, name="flight recorder", daemon=True).start()
