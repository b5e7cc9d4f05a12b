"""Pipeline plans: which units make up each stage, and what each rank computes, sends and receives in turn."""

import bisect
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from pretrain.config import Config


class Compute(NamedTuple):
    backward: bool
    stage: int
    micro_batch: int

    def shifted(self, stages_on: int) -> "Compute":
        """The same pass, further along its direction."""
        return self._replace(stage=self.stage + (-stages_on if self.backward else stages_on))


class WeightGradients(NamedTuple):
    """What a zero-bubble schedule takes out of a backward pass, since no other stage waits for it."""

    stage: int
    micro_batch: int


class Exchange(NamedTuple):
    """One batch of sends and receives. A message is named after the computation that it feeds."""

    sends: list[Compute]
    receives: list[Compute]


Work = Compute | WeightGradients
Action = Work | Exchange


def schedule_of(config: Config) -> str:
    """Without a pipeline there is no bubble to fill."""
    return config.parallel.pp_schedule if config.parallel.pp > 1 else "1f1b"


def stage_count(config: Config) -> int:
    parallel = config.parallel
    stages_per_rank = 2 if parallel.pp_schedule == "zbv" else parallel.interleave
    return parallel.pp * stages_per_rank if parallel.pp > 1 else 1


def stage_rank(stage: int, ranks: int, schedule: str) -> int:
    """Stages go round the pipeline's ranks, or in a V: down them and up again."""
    return min(stage, 2 * ranks - 1 - stage) if schedule == "zbv" else stage % ranks


def balance_stages(costs: list[int], stages: int) -> list[range]:
    """Cut the units into runs so that the costliest is as cheap as can be, and the rest are even.

    The embedding is never a stage alone; the head may be.
    """

    def fill(limit: float, even: bool) -> list[range]:
        runs = []
        stop = len(costs)
        for before in reversed(
            range(1, stages)
        ):  # from the head backwards; `before` stages are still to fill
            start = stop - 1
            while start > before + 1 and sum(costs[start - 1 : stop]) <= limit:
                if even and sum(costs[start:stop]) + costs[start - 1] / 2 > sum(costs[:stop]) / (before + 1):
                    break
                start -= 1
            runs.append(range(start, stop))
            stop = start
        return [range(stop), *reversed(runs)]

    def worst(runs: list[range]) -> int:
        return max(sum(costs[run.start : run.stop]) for run in runs)

    best = bisect.bisect_left(range(sum(costs)), True, key=lambda limit: worst(fill(limit, False)) <= limit)
    return min(fill(best, True), fill(best, False), key=worst)


def compute_order(
    rank: int, ranks: int, stages: int, micro_batches: int, schedule: str = "1f1b"
) -> list[Work]:
    """The orders want certain counts of micro-batches. Leaving the surplus out of them keeps them valid."""
    if schedule == "zbv":
        order = _v_order(rank, ranks, max(micro_batches, 2 * ranks - 1))
    else:
        order = [*_1f1b_order(rank, ranks, stages, micro_batches)]
    order = [action for action in order if action.micro_batch < micro_batches]
    return _with_weight_gradients(order, rank) if schedule == "zero_bubble" else order


def _1f1b_order(rank: int, ranks: int, stages: int, micro_batches: int) -> list[Compute]:
    """Interleaved as in arXiv 2104.04473 when a rank has several stages."""
    local_stages = range(rank, stages, ranks)
    rounds = [range(first, first + ranks) for first in range(0, micro_batches, ranks)]
    forwards = [Compute(False, stage, index) for batch in rounds for stage in local_stages for index in batch]
    backwards = [
        Compute(True, stage, index) for batch in rounds for stage in local_stages[::-1] for index in batch
    ]
    later_ranks = ranks - rank - 1
    warmup = later_ranks if len(local_stages) == 1 else 2 * later_ranks + stages - ranks
    steady = [compute for pair in zip(forwards[warmup:], backwards, strict=False) for compute in pair]
    return forwards[:warmup] + steady + backwards[len(steady) // 2 :]


def _with_weight_gradients(order: list[Work], delay: int) -> list[Work]:
    """ZB-H1 (arXiv 2401.10241): each lags `delay` backward passes, in memory that 1F1B leaves unused."""
    merged: list[Work] = []
    waiting: deque[WeightGradients] = deque()
    for action in order:
        merged.append(action)
        if isinstance(action, Compute) and action.backward:
            waiting.append(WeightGradients(action.stage, action.micro_batch))
            if len(waiting) > delay:
                merged += [waiting.popleft()]
    return [*merged, *waiting]


def _v_order(rank: int, ranks: int, micro_batches: int) -> list[Work]:
    """ZB-V (arXiv 2405.15362). f, b and w are forward, backward and weights; capitals, the late stage's."""
    later = ranks - rank
    warmup = "f" * (2 * later - 1) + "Ff" * rank + "FBW" * later
    cooldown = "bB" * rank + "bw" * later + "W" * rank + "w" * rank
    counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    order: list[Work] = []
    for letter in warmup + "fbwFBW" * (micro_batches - ranks) + cooldown:
        at = 2 * ranks - 1 - rank if letter.isupper() else rank, next(counts[letter])
        order.append(WeightGradients(*at) if letter in "wW" else Compute(letter in "bB", *at))
    return order


def _play(orders: list[list[Work]], stages: int, backward_ticks: int) -> dict[Work, range]:
    """When each action runs on an ideal clock, on which all but a backward pass take one tick."""
    times: dict[Work, range] = {}
    done = [0] * len(orders)
    clock = [0] * len(orders)
    while len(times) < sum(map(len, orders)):
        known = len(times)
        for rank, order in enumerate(orders):
            while done[rank] < len(order):
                action = order[done[rank]]
                start = clock[rank]
                ticks = 1
                if isinstance(action, Compute):
                    feeder = action.shifted(-1)
                    ticks = backward_ticks if action.backward else 1
                    if feeder in times:
                        start = max(start, times[feeder].stop)
                    elif 0 <= feeder.stage < stages:
                        break
                times[action] = range(start, start + ticks)
                clock[rank] = start + ticks
                done[rank] += 1
        assert len(times) > known, "the pipeline order waits on itself"
    return times


def idle_ticks(ranks: int, stages: int, micro_batches: int, schedule: str) -> int:
    """A rank's wait in a step, where a stage's forward, input gradients and weight gradients take 1 each."""
    orders = [compute_order(rank, ranks, stages, micro_batches, schedule) for rank in range(ranks)]
    times = _play(orders, stages, _backward_ticks(schedule))
    return max(span.stop for span in times.values()) - 3 * micro_batches * stages // ranks


def _backward_ticks(schedule: str) -> int:
    return 2 if schedule == "1f1b" else 1


@functools.lru_cache(maxsize=8)
def pipeline_schedule(
    ranks: int, stages: int, micro_batches: int, training: bool, schedule: str = "1f1b"
) -> list[list[Action]]:
    """Each pipeline rank's actions.

    Both ends post a message at the moment when the ideal clock finishes it. So all ranks follow one global
    order, which NCCL needs: it has no tags, and does not buffer.
    """
    orders = [
        [
            action
            for action in compute_order(rank, ranks, stages, micro_batches, schedule)
            if training or (isinstance(action, Compute) and not action.backward)
        ]
        for rank in range(ranks)
    ]
    times = _play(orders, stages, _backward_ticks(schedule))
    exchanges: list[defaultdict[int, Exchange]] = [
        defaultdict(lambda: Exchange([], [])) for _ in range(ranks)
    ]
    for action, span in times.items():
        if isinstance(action, Compute) and (fed := action.shifted(1)) in times:
            source, target = (stage_rank(candidate.stage, ranks, schedule) for candidate in (action, fed))
            if source != target:  # at the tip of the V, a rank feeds itself
                exchanges[source][span.stop].sends.append(fed)
                exchanges[target][span.stop].receives.append(fed)

    tables = []
    for order, rank_order in zip(orders, exchanges, strict=True):
        timed: list[tuple[int, Action]] = [
            *rank_order.items(),
            *((times[planned].start, planned) for planned in order),
        ]
        timed.sort(key=lambda pair: pair[0])  # ties: exchange first
        tables.append([action for _, action in timed])
    return tables
