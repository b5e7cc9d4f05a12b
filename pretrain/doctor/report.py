"""Runs the checks in order, and words what they found."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pretrain.doctor import files, machine, speed
from pretrain.doctor.runner import Abandoned, CheckRunner

MOST_SHOWN = 8


def examine(runner: CheckRunner, folder: Path) -> Iterator[dict[str, Any]]:
    """Each check's result, as soon as it is known. Only the leader's are whole."""
    checks: dict[str, Callable[[CheckRunner], None]] = {
        "versions": machine.versions,
        "limits": machine.limits,
        "interfaces": machine.interfaces,
        "file system": functools.partial(files.file_system, folder=folder),
        "matrix speed": speed.matrix_speed,
        "collectives": speed.collectives,
        "kernels": machine.kernels,
    }
    failed = set[str]()
    abandoned = False
    for name, check in checks.items():
        runner.values = {}
        runner.problems = []
        skipped = "a rank hangs or is gone" if abandoned else None
        if name == "collectives" and not skipped:  # ranks that cannot meet would wait for each other
            causes = [f"{other} failed" for other in ("versions", "interfaces") if other in failed]
            skipped = runner.broadcast("there is one rank" if runner.size == 1 else next(iter(causes), None))
        try:
            if not skipped:
                check(runner)
        except Abandoned:
            abandoned = True
        if runner.problems:
            failed |= {name}
        yield _result(runner, name, skipped)


def _result(runner: CheckRunner, name: str, skipped: str | None) -> dict[str, Any]:
    ranks = defaultdict(list)
    for problems in sorted(runner.problems):
        ranks[runner.nodes[problems.rank] or None, problems.problem, problems.advice].append(problems.rank)
    return {
        "name": name,
        "passed": not runner.problems,
        "skipped": skipped,
        "problems": [
            {"node": node, "ranks": values, "problem": problem, "advice": advice}
            for (node, problem, advice), values in ranks.items()
        ],
        "ranks": [
            {"rank": rank, "node": runner.nodes[rank], **values}
            for rank, values in runner.values.items()
            if values
        ],
    }


def as_text(check: dict[str, Any]) -> str:
    if check["skipped"]:
        return f"skipped  {check['name']}: {check['skipped']}"
    keys = dict.fromkeys(key for values in check["ranks"] for key in values if key not in ("rank", "node"))
    figures = ", ".join(
        f"{key} {_range([values for values in check['ranks'] if key in values], key)}" for key in keys
    )
    lines = [f"{'ok' if check['passed'] else 'FAILED':<9}{check['name']}: {figures}".removesuffix(": ")]
    for problem in check["problems"][:MOST_SHOWN]:
        ranks = " ".join(map(str, problem["ranks"][:MOST_SHOWN]))
        lines += [f"  {problem['node'] or 'An unknown node'}, rank {ranks}: {problem['problem']}"]
        lines += [f"    {problem['advice']}"]
    if (more := len(check["problems"]) - MOST_SHOWN) > 0:
        lines.append(f"  --json lists {more} more.")
    return "\n".join(lines)


def _range(ranks: list[dict[str, Any]], key: str) -> str:
    values = [rank[key] for rank in ranks]
    if not isinstance(values[0], float):
        return str(values[0]) + ("" if len(set(values)) == 1 else " and others")
    least = min(ranks, key=lambda measured: measured[key])
    slowest = f" (least {least[key]:.3g}, rank {least['rank']} on {least['node']})"
    return f"{statistics.median(values):.4g}" + (slowest if len(set(values)) > 1 else "")
