"""A model of NCCL's ordering: one queue a rank, no buffering, no tags. gloo forgives what hangs here."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple


class Meeting(NamedTuple):
    """A collective or one message. It happens once it is at the head of all its ranks' queues."""

    label: str
    ranks: tuple[int, ...]


def find_stall(queues: Sequence[Sequence[Sequence[Meeting]]]) -> str | None:
    """Each rank's queue holds batches of meetings. Says where the ranks would hang, if they would."""
    waiting = [deque(list(batch) for batch in queue if batch) for queue in queues]
    while any(waiting):
        moved = False
        for queue in waiting:
            if queue:
                for meeting in list(queue[0]):
                    if all(waiting[rank] and meeting in waiting[rank][0] for rank in meeting.ranks):
                        moved = True
                        for rank in meeting.ranks:
                            waiting[rank][0].remove(meeting)
                            if not waiting[rank][0]:
                                waiting[rank].popleft()
        if not moved:
            return "; ".join(
                f"rank {rank} waits in {queue[0][0].label}" for rank, queue in enumerate(waiting) if queue
            )
    return None
