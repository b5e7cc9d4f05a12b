"""Numbers the ranks by SLURM's topology. The mesh gives its busiest groups consecutive ranks."""

import os
from collections.abc import Sequence
from typing import Any

from pretrain.console import log

ADDRESS = "SLURM_TOPOLOGY_ADDR"  # a node's switches, root first, and then its name: s9.s2.node17


def in_topology_order(addresses: Sequence[str]) -> list[int]:
    """The tasks, with those under each switch and on each node together. Task 0, the leader, stays first."""
    firsts: dict[tuple[str, ...], int] = {}
    keys = []
    for task, address in enumerate(addresses):
        path = tuple(address.split("."))
        keys.append([firsts.setdefault(path[:depth], task) for depth in range(1, len(path) + 1)])
    return sorted(range(len(addresses)), key=keys.__getitem__)


def placed_rank(store: Any, task: int, size: int, local_size: int) -> int:
    """The rank of the launcher's `task`. Every task calls it, and sends the store a few messages."""
    if size == local_size or not {ADDRESS, "SLURM_STEP_ID"} <= os.environ.keys():
        return task
    store.set(f"address/{task}", os.environ[ADDRESS])
    if task == 0:
        addresses = store.multi_get([f"address/{other}" for other in range(size)])
        order = in_topology_order([address.decode() for address in addresses])
        store.multi_set([f"rank/{other}" for other in order], [str(rank) for rank in range(size)])
        if order != sorted(order):
            log.info("The ranks follow SLURM's topology, so their numbers are not those of its tasks.")
    return int(store.get(f"rank/{task}"))
