"""Runs that differ only in their seeds: each group's mean, and whether it differs from the best."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pretrain.config.changes import covers
from pretrain.report.results import Result, as_overrides, differing_keys, is_setting, ranking_metric

CONFIDENCE = 0.95
_SET_THE_SCORE = ("data.validation", "eval.tokens")  # they leave the weights alone, but not the score


class Estimate(NamedTuple):
    mean: float
    low: float | None = None  # None where one seed gives no interval
    high: float | None = None

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high

    def text(self, sign: str = "") -> str:
        mean = f"{self.mean:{sign}.4f}"
        return mean if self.low is None else f"{mean} ({self.low:{sign}.4f} to {self.high:{sign}.4f})"


@dataclass(frozen=True)
class Group:
    differences: dict[str, Any]  # from the other groups
    runs: list[Result]
    scores: dict[int, float]  # by seed, of the runs that got furthest
    left_out: list[Result]  # they failed, or are behind

    @property
    def label(self) -> str:
        return as_overrides(self.differences) or "all runs"

    @property
    def estimate(self) -> Estimate:
        return mean_of(list(self.scores.values()))

    def versus(self, best: "Group") -> Estimate:
        """Runs that are under way compare only at the same step, so otherwise there is no interval."""
        gap = difference(self.scores, best.scores)
        runs = [run for group in (self, best) for run in group.runs if run not in group.left_out]
        is_fair = all(run.state == "done" for run in runs) or len({run.step for run in runs}) == 1
        return gap if is_fair else Estimate(gap.mean)

    def by_set(self) -> dict[str, float]:
        """The mean loss of each validation set."""
        runs = [run for run in self.runs if run not in self.left_out]
        names = [name for name in runs[0].set_losses if all(name in run.set_losses for run in runs)]
        return {name: statistics.fmean(run.set_losses[name] for run in runs) for name in names}


def _interval(mean: float, variance: float, freedom: float) -> Estimate:
    """Student's t. `variance` is that of the mean."""
    from scipy.special import stdtrit

    reach = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)
    return Estimate(mean, mean - reach, mean + reach)


def mean_of(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(values[0])
    return _interval(statistics.fmean(values), statistics.variance(values) / len(values), len(values) - 1)


def difference(scores: dict[int, float], best: dict[int, float]) -> Estimate:
    """Paired by seed, which cancels the luck that both share. Without two common seeds, Welch's interval."""
    common = sorted(scores.keys() & best.keys())
    if len(common) > 1:
        return mean_of([scores[seed] - best[seed] for seed in common])
    samples = [list(scores.values()), list(best.values())]
    gap = statistics.fmean(samples[0]) - statistics.fmean(samples[1])
    if min(map(len, samples)) < 2:
        return Estimate(gap)
    variances = [statistics.variance(sample) / len(sample) for sample in samples]
    weight = sum(variance**2 / (len(sample) - 1) for variance, sample in zip(variances, samples, strict=True))
    return _interval(gap, sum(variances), sum(variances) ** 2 / weight if weight else 1)


def by_settings(results: Sequence[Result]) -> list[tuple[dict[str, Any], list[Result]]]:
    """Each distinct setting, and its runs, in the order of their first appearance."""
    keys = [
        key
        for key in differing_keys(results)
        if covers(_SET_THE_SCORE, key) or (is_setting(key) and key != "train.seed")
    ]
    runs = defaultdict(list)
    for run in results:
        runs[as_overrides({key: run.values.get(key) for key in keys})].append(run)
    return [({key: some[0].values.get(key) for key in keys}, some) for some in runs.values()]


def groups_of(results: Sequence[Result]) -> list[Group]:
    """Best first. A setting with no scored run is left out."""
    metric = ranking_metric(results)
    groups = []
    for differences, runs in by_settings(results):
        scored = [run for run in runs if run.state != "failed" and getattr(run, metric)]
        if not scored:
            continue
        furthest = max(run.step for run in scored)
        counted = [run for run in scored if run.step == furthest]
        by_seed = defaultdict(list)  # one seed on two layouts is still one sample
        for run in counted:
            by_seed[run.config.train.seed].append(getattr(run, metric))
        scores = {seed: statistics.fmean(by_seed[seed]) for seed in sorted(by_seed)}
        groups.append(Group(differences, runs, scores, [run for run in runs if run not in counted]))
    return sorted(groups, key=lambda group: group.estimate.mean)


def as_json(groups: Sequence[Group]) -> list[dict[str, Any]]:
    entries = []
    for group in groups:
        entry = {"differences": group.differences, "seeds": list(group.scores), **group.estimate._asdict()}
        entry["validation"] = group.by_set()
        if group is not groups[0]:
            entry["versus_best"] = group.versus(groups[0])._asdict()
        entries.append(entry)
    return entries


def as_rows(groups: Sequence[Group], metric: str) -> list[list[str]]:
    """A table with its heading."""
    sets = list(dict.fromkeys(name for group in groups for name in group.by_set()))
    rows = [["group", "seeds", f"mean {metric} (95%)", *sets, "versus the best", ""]]
    for group in groups:
        losses = [f"{group.by_set()[name]:.4f}" if name in group.by_set() else "-" for name in sets]
        gap = group.versus(groups[0])
        versus = ["", "best"] if group is groups[0] else [gap.text("+"), _verdict(gap)]
        rows.append([group.label, str(len(group.scores)), group.estimate.text(), *losses, *versus])
    return rows


def _verdict(gap: Estimate) -> str:
    if gap.low is None:
        return "cannot tell"
    if not gap.excludes_zero:
        return "within the noise"
    return "worse" if gap.mean > 0 else "better on the seeds that both have"


def notes_on(groups: Sequence[Group]) -> list[str]:
    notes = [
        f"The mean of {group.label} leaves out {len(group.left_out)} of its runs, which failed or are behind."
        for group in groups
        if group.left_out
    ]
    unfinished = [run for group in groups for run in group.runs if run.state not in ("done", "failed")]
    if unfinished and len({run.step for group in groups for run in group.runs}) > 1:
        notes.append("Some runs are not done, and their losses are of different steps.")
    if any(len(group.scores) == 1 for group in groups):
        notes.append("One seed gives no interval. To tell a gain from noise, sweep train.seed=0,1,2.")
    return notes
