"""`pretrain prune`."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrain.cli.eval import SOURCE_HELP, saved_config
from pretrain.compose.arguments import add_config_arguments
from pretrain.console import log, printable
from pretrain.errors import UserError

if TYPE_CHECKING:
    from pretrain.prune.methods import Sparsity

CALIBRATION_TOKENS = 2**18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help=SOURCE_HELP)
    add_config_arguments(parser)
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add("--sparsity", default="0.5", metavar="S", help="the share of weights to drop, or 2:4 (default: 0.5)")
    add("--method", choices=["wanda", "sparsegpt", "magnitude"], default="wanda", help="default: wanda")
    add(
        "--calibration-tokens",
        type=int,
        default=CALIBRATION_TOKENS,
        metavar="N",
        help="of data.train (default: %(default)s)",
    )
    add("--json", action="store_true", help="print JSON")


def _sparsity(text: str) -> "Sparsity":
    if text == "2:4":
        return "2:4"
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise UserError(f"--sparsity {text} is not valid. Give a share between 0 and 1, such as 0.5, or 2:4.")


def run(arguments: argparse.Namespace) -> None:
    sparsity = _sparsity(arguments.sparsity)
    tokens = arguments.calibration_tokens
    if tokens < 1:
        raise UserError(f"--calibration-tokens {tokens} is not valid. Give 1 or more.")
    if arguments.method == "magnitude" and tokens != CALIBRATION_TOKENS:
        log.warning("--calibration-tokens has no effect: --method magnitude needs no data.")
    config, reader = saved_config(arguments, "prune")

    from pretrain.prune.job import prune

    report = prune(config, reader, arguments.method, sparsity, tokens, arguments.out)
    print(json.dumps(report) if arguments.json else printable(_summary(report)))


def _summary(report: dict[str, Any]) -> str:
    before = report["loss_before"]
    after = report["loss_after"]
    loss = "No finite loss was measured. To score it, give `pretrain eval` data.validation=FILE."
    if before is not None and after is not None:
        loss = f"Loss {before:.4f} before and {after:.4f} after, on {report['validation_tokens']:,} tokens."
    return (
        f"Wrote {report['path']}, {report['total_bytes'] / 1e6:,.1f} MB, with {report['sparsity']:.1%} of "
        f"the matrices' weights dropped.\nTheir bitmaps take {report['bytes'] / 1e6:,.1f} MB, "
        f"{report['bytes'] / report['dense_bytes']:.1%} of their size in bf16.\n{loss}"
    )
