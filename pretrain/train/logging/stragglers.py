"""Names a rank that keeps the others waiting."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

SLOWER = 1.5
NOTICEABLE_S = 0.02
TIMES_IN_A_ROW = 3


class Work(NamedTuple):
    host: str
    kind: Hashable  # ranks of one kind have equal work: the same pipeline stage and as many rows
    seconds: float  # in a step, less the waits for other ranks


class Stragglers:
    def __init__(self) -> None:
        self._streaks: Counter[int] = Counter()
        self._named: set[int] = set()

    def newly_slow(self, work: Sequence[Work]) -> list[str]:
        """Takes every rank's work in one step. Each slow rank is named once."""
        kinds = defaultdict(list)
        for busy in work:
            kinds[busy.kind].append(busy.seconds)
        usual = {kind: statistics.median_low(seconds) for kind, seconds in kinds.items()}
        messages = []
        for rank, busy in enumerate(work):
            slow = busy.seconds > max(SLOWER * usual[busy.kind], usual[busy.kind] + NOTICEABLE_S)
            self._streaks[rank] = self._streaks[rank] + 1 if slow else 0
            if self._streaks[rank] == TIMES_IN_A_ROW and rank not in self._named:
                self._named.add(rank)
                messages.append(
                    f"Rank {rank} on {busy.host} is slow: it works {busy.seconds:.3f} s a step, and "
                    f"ranks with the same work {usual[busy.kind]:.3f} s. They all wait for it."
                )
        return messages
