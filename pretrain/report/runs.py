"""A run's records, thinned as they are read, so that a page's size does not grow with the run."""

import bisect
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from pretrain.report.goodput import time_spent
from pretrain.report.results import Result
from pretrain.run.directory import RunDirectory

BINS = 500
SMALLEST = 1e-100
LARGEST = 1e100  # beyond them, a number would overflow an axis
_NOT_PLOTTED = re.compile(
    r"(rms|tokens|task_stderr|initial)/|(step|time|tokens|flops|parameters|seconds_left|\w+_seconds|skipped)$"
)
_EVENT_KINDS = {"start": "restart", "skip": "spike"} | dict.fromkeys(("frozen", "error", "memory"), "failure")


class Point(NamedTuple):
    """The mean and the extremes of neighbouring steps."""

    x: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Event:
    step: int
    kind: str  # a key of chart.MARKS, or one that is only listed
    message: str


@dataclass(frozen=True)
class RunSummary:
    name: str
    result: Result
    series: dict[str, list[Point]]
    latest: dict[str, float]
    events: list[Event]
    places: list[tuple[int, float]]  # (step, x), for the events
    seconds: dict[str, float]  # by goodput's parts

    @property
    def has_blown_up(self) -> bool:
        """Whether it has diverged, or its loss has risen as if it had."""
        if self.result.state == "failed" and any(
            "has diverged" in event.message for event in self.events[-1:]
        ):
            return True
        losses = [point.mean for point in self.series.get("loss", [])] or [0]
        first = losses[0]
        least = min(losses)
        last = losses[-1]
        return max(losses) > 2 * first or last > max(1.5 * least, (first + least) / 2)

    def x_of(self, step: int) -> float:
        known = [(0, 0.0), *self.places]
        index = min(max(1, bisect.bisect_left(known, step, key=lambda place: place[0])), len(known) - 1)
        (start, start_x) = known[index - 1]
        (stop, stop_x) = known[index]
        return start_x + (step - start) * (stop_x - start_x) / ((stop - start) or 1)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and (value == 0 or SMALLEST < abs(value) < LARGEST)


def read_run(result: Result, name: str, x_key: str) -> RunSummary:
    directory = RunDirectory(result.path)
    width = max(1, -(-result.step // BINS))
    bins: defaultdict[str, dict[int, list[float]]] = defaultdict(dict)  # count, sum of x, sum, low, high
    latest = {}
    places = {}
    for line in directory.metrics():
        if not _is_number(line.get(x_key)) or not _is_number(line["step"]):
            continue
        x = line[x_key]
        index = (line["step"] - 1) // width
        places[index] = (line["step"], x)
        for key, value in line.items():
            if _is_number(value) and not key.startswith("rms/"):
                latest[key] = value
                if key.startswith("initial/"):
                    bins[key.removeprefix("initial/")][-1] = [1, 0, value, value, value]
                held = bins[key].setdefault(index, [0, 0, 0, value, value])
                held[:] = held[0] + 1, held[1] + x, held[2] + value, min(held[3], value), max(held[4], value)
    series = {
        key: sorted(
            Point(x / count, total / count, low, high) for count, x, total, low, high in held.values()
        )
        for key, held in bins.items()
        if not _NOT_PLOTTED.match(key)
    }
    events = _events(directory)
    seconds = time_spent(directory)
    return RunSummary(name, result, series, latest, events, sorted(places.values()), seconds)


def _events(directory: RunDirectory) -> list[Event]:
    events = []
    started = False
    for record in directory.events():
        kind = str(record.get("kind"))
        if kind == "start" and not started:
            started = True
        elif kind != "save" and _is_number(record["step"]):
            events.append(Event(record["step"], _EVENT_KINDS.get(kind, kind), str(record.get("message", ""))))
    return events
