"""Where a run's wall time went. metrics.jsonl holds only the kept steps, and events are never cut."""

import bisect
from dataclasses import dataclass, field
from typing import Any

from pretrain.report.timed_lines import timed_lines
from pretrain.run.directory import RunDirectory

PARTS = {
    "steps": "kept steps",
    "start_up": "start-up",
    "lost": "lost steps",
    "saving": "saving",
    "evaluation": "evaluation",
    "waiting": "waiting",
}
_ENDS = ("end", "error", "frozen", "memory")


@dataclass
class _Attempt:
    """One start of the ranks. All times are Unix times."""

    began: float  # its job
    started: float  # its first step
    ended: float  # the last that is known of it
    is_open: bool = True  # no event has told of its end
    saved: int | None = None  # the step at which it ended in good order
    rollbacks: list[float] = field(default_factory=list)
    last_kept: tuple[int, float] | None = None  # step and time


def _number(value: Any) -> float:
    return float(value) if type(value) in (int, float) and 0 < value < 1e100 else 0.0


def _attempts(directory: RunDirectory) -> list[_Attempt]:
    attempts: list[_Attempt] = []
    for event in directory.events():
        kind = event.get("kind")
        time = _number(event.get("time"))
        began = _number(event.get("began"))
        if kind in _ENDS and began > (attempts[-1].started if attempts else 0):  # it came to no step
            attempts.append(_Attempt(began, time, time))
        if attempts and (last := attempts[-1]).is_open:
            last.ended = max(last.ended, _number(event.get("last_step_time")))
            if kind == "rollback":  # perhaps by hand, long after a kill
                last.rollbacks.append(time)
            elif kind in ("save", *_ENDS):  # others may be the next job's, from before its start
                last.ended = max(last.ended, time)
            if kind in _ENDS:
                last.is_open = False
                last.saved = event["step"] if kind == "end" else None
        if kind == "start" and time:
            attempts.append(_Attempt(began or time, time, time))
    return attempts


def time_spent(directory: RunDirectory) -> dict[str, float]:
    """Seconds for each of PARTS, from the first job's beginning to the run's latest sign of life."""
    attempts = _attempts(directory)
    spent = dict.fromkeys(PARTS, 0.0)
    starts = [attempt.started for attempt in attempts]
    tokens = None
    marks = [b'_seconds"', b'"skipped"']  # eval_seconds and save_seconds
    if any(attempt.began == attempt.started for attempt in attempts):  # the first release wrote neither
        marks.append(b'"val_loss"')
    turns = [*starts, *(time for attempt in attempts for time in attempt.rollbacks)]
    for line in timed_lines(directory.metrics_file, marks, turns):
        time = _number(line.get("time"))
        before = tokens
        tokens = _number(line.get("tokens"))
        if not (index := bisect.bisect_left(starts, time)):
            continue
        attempt = attempts[index - 1]
        since = attempt.last_kept[1] if attempt.last_kept else attempt.started
        attempt.last_kept = line["step"], max(time, since)
        passed = max(0.0, time - since)
        # A step's rate counts the save before it, and no evaluation.
        batch = tokens / max(line["step"], 1) if before is None else max(0.0, tokens - before)
        step = min(passed, batch / (_number(line.get("tokens_per_s")) or 1e-9))
        is_rewound = any(since <= rollback <= time for rollback in attempt.rollbacks)
        unrecorded = passed if "val_loss" in line and not is_rewound else 0  # as in the first release
        evaluation = min(passed - step, _number(line.get("eval_seconds", unrecorded)))
        saving = min(step, _number(line.get("save_seconds")))
        category = "lost" if line.get("skipped") else "steps"
        spent["evaluation"] += evaluation
        spent["saving"] += saving
        spent[category] += step - saving
        rest = "lost" if is_rewound else "start_up" if since == attempt.started else category
        spent[rest] += passed - step - evaluation
    now = min(attempts[0].began, starts[0]) if attempts else 0.0
    for attempt in attempts:
        began = min(max(attempt.began, now), attempt.started)
        spent["waiting"] += max(0.0, began - now)
        spent["start_up"] += attempt.started - began
        last_step, last_time = attempt.last_kept or (-1, attempt.started)
        now = max(attempt.ended, last_time)
        spent["saving" if attempt.saved == last_step else "lost"] += now - last_time
    return {part: round(seconds, 3) for part, seconds in spent.items()}


def shares(spent: dict[str, float]) -> dict[str, float]:
    """Empty before a run has started. The share of `steps` is its goodput."""
    total = sum(spent.values())
    return {part: seconds / total for part, seconds in spent.items() if total}
