"""`pretrain status`."""

import argparse
import json
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from pretrain.cli.compare import runs_in
from pretrain.console import live_text, table

WATCH_SECONDS = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, or a sweep's folder")
    parser.add_argument("--watch", action="store_true", help="keep showing it, until no run is under way")
    parser.add_argument(
        "--json", action="store_true", help="print JSON; with --watch, a line for each change"
    )


def run(arguments: argparse.Namespace) -> None:
    folder = Path(arguments.run).expanduser()
    with live_text(redraw=arguments.watch and not arguments.json) as show:
        while True:
            paths = list(runs_in(folder, nested=False)) or [folder]
            if paths == [folder]:
                reports = [_report(folder)]
                show(json.dumps(reports[0]) if arguments.json else _one_run(reports[0]))
            else:
                reports = [{"run": str(path.relative_to(folder))} | _report(path) for path in paths]
                show(json.dumps({"runs": reports}) if arguments.json else _sweep(reports))
            if not arguments.watch or all(report["state"] not in ("running", "queued") for report in reports):
                return
            time.sleep(WATCH_SECONDS)


def _report(path: Path) -> dict[str, Any]:
    from pretrain.checkpoint.catalog import list_checkpoints
    from pretrain.launcher.slurm.jobs import JobRecord
    from pretrain.launcher.slurm.status import current_status, open_run
    from pretrain.report import goodput
    from pretrain.report.results import size_of

    directory = open_run(str(path))
    status, entry = current_status(directory)
    record = JobRecord.read(directory.path)
    is_pending = entry is not None and entry.state == "PENDING" and entry.reason != "None"
    spent = goodput.time_spent(directory)
    spikes = [event for event in directory.events() if event.get("kind") in ("spike", "skip")]
    return {
        **asdict(status),
        "restarts": status.restarts,
        "checkpoint": max((step for step, _ in list_checkpoints(directory.path)), default=None),
        "job": record and record.id,
        "waiting_for": entry.reason if entry and is_pending else None,
        **size_of(directory),
        "goodput": goodput.shares(spent).get("steps"),
        "seconds": spent,
        "spike": spikes[-1] if spikes else None,
        "mirror": directory.mirror_status(),
    }


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(min(seconds, 1e12)))


def _fields(report: dict[str, Any]) -> dict[str, Any]:
    """For people. None stands for what is not known."""
    from pretrain.report import goodput

    shares = goodput.shares(report["seconds"])
    wall = _duration(sum(report["seconds"].values()))
    rest = [
        f"{goodput.PARTS[part]} {share:.1%}" for part, share in shares.items() if share and part != "steps"
    ]
    left = report["seconds_left"] if report["state"] != "done" else None
    return {
        "state": report["state"] + (f" ({report['waiting_for']})" if report["waiting_for"] else ""),
        "step": f"{report['step']:,}" + (f" of {report['total_steps']:,}" if report["total_steps"] else ""),
        "loss": None if report["loss"] is None else f"{report['loss']:.4f}",
        "parameters": report["parameters"] and f"{report['parameters']:,}",
        "tokens": report["tokens"] and f"{report['tokens']:,}",
        "FLOPs": None if report["flops"] is None else f"{report['flops']:.3g}",
        "goodput": "; ".join([f"{shares['steps']:.1%} of {wall}", *rest]) if shares else None,
        "time left": None if left is None else f"{_duration(left)} of training",
        "checkpoint": "none" if report["checkpoint"] is None else f"step {report['checkpoint']:,}",
        "mirror": report["mirror"] and _mirror(report["mirror"]),
        "restarts": report["restarts"],
        "SLURM job": report["job"],
        "last spike": report["spike"] and report["spike"].get("message"),
        "last error": report["error"],
    }


def _mirror(mirror: dict[str, Any]) -> str:
    parts = [f"step {mirror['step']:,}" if mirror.get("step") is not None else "nothing yet"]
    if mirror.get("uploading") is not None:
        parts.append(f"uploading step {mirror['uploading']:,}")
    if mirror.get("error"):
        parts.append(f"failing: {mirror['error']}")
    return "; ".join(parts)


def _one_run(report: dict[str, Any]) -> str:
    return table((name, value) for name, value in _fields(report).items() if value is not None)


def _sweep(reports: list[dict[str, Any]]) -> str:
    columns = ["state", "step", "loss", "time left"]
    rows = [[report["run"], *(_fields(report)[name] or "-" for name in columns)] for report in reports]
    return table([["run", *columns], *rows])
