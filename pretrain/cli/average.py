"""`pretrain average`."""

import argparse
import json
from pathlib import Path

from pretrain.console import log
from pretrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints", nargs="+", metavar="CKPT", help="checkpoints of one model, of any layouts"
    )
    parser.add_argument("--last", type=int, metavar="N", help="take each run's N newest checkpoints, not one")
    parser.add_argument(
        "--decay",
        type=float,
        metavar="B",
        help="with --last: each checkpoint weighs B times the one after it",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _newest(run: str, count: int) -> list[str]:
    from pretrain.checkpoint.catalog import candidates

    if count < 1:
        raise UserError(f"--last {count} is not a count of checkpoints. Use one such as --last 3.")
    checkpoints = candidates(run)
    if len(checkpoints) < count:
        raise UserError(
            f"--last {count} needs as many checkpoints, and {run} holds {len(checkpoints)}. "
            f"Use --last {len(checkpoints)}. A run keeps checkpoint.keep of them."
        )
    return [str(path) for path in reversed(checkpoints[:count])]


def run(arguments: argparse.Namespace) -> None:
    from pretrain.checkpoint.rewrite import average

    given = arguments.checkpoints
    last = arguments.last
    decay = arguments.decay
    if decay is not None and (last is None or not 0 < decay <= 1):
        raise UserError(
            f"--decay {decay:g} needs --last, and lies above 0 and at most 1: --last 4 --decay 0.5."
        )
    shares = [1.0] * len(given)
    if last is not None:
        checkpoints = [path for run in given for path in _newest(run, last)]
        given, shares = checkpoints, [(decay or 1.0) ** age for age in reversed(range(last))] * len(given)
    paths = average(given, arguments.out, shares)
    if len({path.resolve() for path in paths}) == 1:
        log.warning(
            "%s is only a copy of the weights of one checkpoint, %s. For a mean, name several, or take a "
            "run's newest with --last N.",
            arguments.out,
            paths[0],
        )
    else:
        log.info("Wrote the mean of %s to %s.", ", ".join(map(str, paths)), arguments.out)
    if arguments.json:
        weights = [share / sum(shares) for share in shares]
        print(
            json.dumps({"path": str(arguments.out), "checkpoints": list(map(str, paths)), "weights": weights})
        )
