"""`pretrain scale fit`."""

import argparse
import json

from pretrain.cli.compare import RUNS_HELP, results_in
from pretrain.console import log, short, table
from pretrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help=RUNS_HELP)
    parser.add_argument("--predict", type=float, metavar="FLOPS", help="a budget; default: the largest run's")
    parser.add_argument(
        "--json", action="store_true", help="print JSON: `prediction`, `law`, `runs`, `warnings`"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.predict is not None and not 1e3 <= arguments.predict <= 1e35:
        raise UserError(
            f"--predict {arguments.predict:g} is no budget from 1e3 to 1e35 FLOPs. Use one such as 1e21."
        )
    results = results_in(arguments.runs)

    from pretrain.scale.fit import comparable, fit_runs, is_usable

    for name, result in results.items():
        if not is_usable(result):
            cause = "has no val_loss, or no known size" if result.state == "done" else f"is {result.state}"
            log.warning("%s is left out: it %s.", name, cause)
    report = fit_runs(comparable(results), arguments.predict)
    law = report["law"]
    best = report["prediction"]
    if arguments.json:
        print(json.dumps(report))
    else:
        names = {str(result.path): name for name, result in results.items()}
        rows = [
            [
                names[row["run"]],
                *(short(row["parameters"]), short(row["tokens"]), f"{row['flops']:.3g}"),
                *(f"{row['val_loss']:.4f}", f"{row['fitted']:.4f}"),
            ]
            for row in report["runs"]
        ]
        print(table([["run", "parameters", "tokens", "flops", "val_loss", "fitted"], *rows]))
        print(
            "\nloss = {E:.4g} + {A:.4g} / parameters^{alpha:.3f} + {B:.4g} / tokens^{beta:.3f}, "
            "with a scatter of {scatter:.2%}".format(**law)
        )
        print(
            "For {flops:.3g} FLOPs: {parameters:,} parameters and {tokens:,} tokens end at {loss:.4f} "
            "({confidence:.0%} interval: {low:.4f} to {high:.4f}).".format(**best)
        )
        if best["edge"]:
            print("That is the edge of what the runs tried, and no optimum.")
        if best["dim"]:
            print("The nearest model of this family: --widths {dim} --layers {layers}".format(**best))
    for warning in report["warnings"]:
        log.warning("%s", warning)
