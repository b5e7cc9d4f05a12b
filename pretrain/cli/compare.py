"""`pretrain compare`."""

import argparse
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pretrain.console import log, short, table
from pretrain.files import is_run_directory

if TYPE_CHECKING:
    from pretrain.report.results import Result

RUNS_HELP = "a run directory, or a folder that holds some, such as a sweep's"
DEEPEST = 3  # folders between one that is given and its runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help=RUNS_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON: `runs` and `groups`, best first")


def run(arguments: argparse.Namespace) -> None:
    show_ranking(results_in(arguments.runs), arguments.json)


def results_in(given: Iterable[str], nested: bool = True) -> "dict[str, Result]":
    """Each run once, by the part of its path that the others do not share.

    `nested` also takes the runs inside a run's folder, where a sweep on the same experiment puts them.
    """
    from pretrain.launcher.slurm.status import current_status, open_run
    from pretrain.report.results import read_result

    paths = [Path(text).expanduser() for text in given]
    results = [open_run(str(run)) for path in paths for run in [*runs_in(path, nested)] or [path]]
    directories = {directory.path.resolve(): directory for directory in results}
    common = Path(os.path.commonpath([path.parent for path in directories]))
    return {
        str(path.relative_to(common)): read_result(directory, current_status(directory)[0].state)
        for path, directory in directories.items()
    }


def runs_in(path: Path, nested: bool, depth: int = DEEPEST) -> Iterator[Path]:
    if is_run := is_run_directory(path, strict=True):
        yield path
    if depth and (nested or not is_run):
        for folder in sorted(path.glob("*/")):
            if not (is_run and folder.name == "earlier"):  # runs that were given up before their first save
                yield from runs_in(folder, nested, depth - 1)


def show_ranking(results: "dict[str, Result]", as_json: bool) -> None:
    from pretrain.report import groups as seeds
    from pretrain.report.results import (
        as_overrides,
        differing_keys,
        edges,
        ranked,
        ranking_metric,
        training_differences,
        validation_differences,
    )

    runs = ranked(list(results.values()))
    names = {run.path: name for name, run in results.items()}
    scored = {names[run.path]: run for run in runs if run.val_loss}
    warnings = [*validation_differences(scored), *training_differences(results), *edges(runs)]
    if not scored and any(run.state == "done" for run in runs):
        warnings.append("No run has a val_loss, so one batch's loss ranks them. Give data.holdout=0.01, say.")
    keys = differing_keys(runs)
    fields = ("state", "step", "loss", "val_loss", "parameters", "tokens", "flops")
    metric = ranking_metric(runs)
    groups = seeds.groups_of(runs)
    sets = list(dict.fromkeys(name for run in runs for name in run.set_losses))
    differences = [{key: run.values.get(key) for key in keys} for run in runs]
    if as_json:
        rows = [
            {
                "run": str(run.path),
                **{field: getattr(run, field) for field in fields},
                "val_bits_per_byte": run.val_bits_per_byte,
                "validation": run.set_losses,
                "differences": difference,
            }
            for run, difference in zip(runs, differences, strict=True)
        ]
        print(
            json.dumps(
                {
                    "runs": rows,
                    "ranked_by": metric,
                    "groups": seeds.as_json(groups),
                    "notes": seeds.notes_on(groups),
                    "warnings": warnings,
                }
            )
        )
    else:
        cells = [["run", "state", metric, *sets, *fields[-3:], "differences"]]
        for run, difference in zip(runs, differences, strict=True):
            scores = [getattr(run, metric), *map(run.set_losses.get, sets)]
            losses = [f"{score:.4f}" if score else "-" for score in scores]
            sizes = [short(size) if size else "-" for size in (run.parameters, run.tokens)]
            flops = f"{run.flops:.3g}" if run.flops else "-"
            settings = as_overrides(
                {key: value for key, value in difference.items() if not key.startswith("checkpoint.")}
            )
            cells.append([names[run.path], run.state, *losses, *sizes, flops, settings])
        print(table(cells), flush=True)
        if any(len(group.runs) > 1 for group in groups):
            print(f"\n{table(seeds.as_rows(groups, metric))}", flush=True)
        if len(runs) > 1:
            for note in seeds.notes_on(groups):
                log.info("%s", note)
    for warning in warnings:
        log.warning("%s", warning)
