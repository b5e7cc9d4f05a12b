"""`pretrain status`."""

import argparse
import json
from dataclasses import asdict
from datetime import timedelta

from pretrain.console import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    from pretrain.checkpoint.catalog import list_checkpoints
    from pretrain.launcher.slurm.jobs import JobRecord
    from pretrain.launcher.slurm.status import current_status, open_run
    from pretrain.report import goodput
    from pretrain.report.results import size_of

    directory = open_run(arguments.run)
    status, entry = current_status(directory)
    record = JobRecord.read(directory.path)
    checkpoint = max((step for step, _ in list_checkpoints(directory.path)), default=None)
    reason = entry.reason if entry and entry.state == "PENDING" and entry.reason != "None" else None
    size = size_of(directory)
    spent = goodput.time_spent(directory)
    shares = goodput.shares(spent)
    if arguments.json:
        more = {"restarts": status.restarts, "checkpoint": checkpoint, "job": record and record.id}
        times = {"goodput": shares.get("steps"), "seconds": spent}
        print(json.dumps(asdict(status) | more | {"waiting_for": reason} | size | times))
        return
    left = status.seconds_left if status.state != "done" else None
    wall = timedelta(seconds=round(min(sum(spent.values()), 1e12)))
    rest = [
        f"{goodput.PARTS[part]} {share:.1%}" for part, share in shares.items() if share and part != "steps"
    ]
    lines = {
        "state": status.state + (f" ({reason})" if reason else ""),
        "step": f"{status.step:,}" + (f" of {status.total_steps:,}" if status.total_steps else ""),
        "loss": None if status.loss is None else f"{status.loss:.4f}",
        "parameters": size["parameters"] and f"{size['parameters']:,}",
        "tokens": size["tokens"] and f"{size['tokens']:,}",
        "FLOPs": None if size["flops"] is None else f"{size['flops']:.3g}",
        "goodput": "; ".join([f"{shares['steps']:.1%} of {wall}", *rest]) if shares else None,
        "time left": None if left is None else f"{timedelta(seconds=round(min(left, 1e12)))} of training",
        "checkpoint": "none" if checkpoint is None else f"step {checkpoint:,}",
        "restarts": status.restarts,
        "SLURM job": record and record.id,
        "last error": status.error,
    }
    print(table((name, value) for name, value in lines.items() if value is not None))
