"""`pretrain scale check`"""

import argparse
import json
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

from pretrain.arch.model import parameter_count
from pretrain.compose.arguments import add_config_arguments, compose_config
from pretrain.config import Config
from pretrain.config.data import BYTE_VOCABULARY
from pretrain.console import log, progress_bar, table
from pretrain.errors import Failure, UserError
from pretrain.files import write_atomically
from pretrain.preflight.synthetic import without_data
from pretrain.scale.check_sizes import sized

if TYPE_CHECKING:
    from pretrain.scale.check import Check

MOST_SIZES = 16
MOST_STEPS = 1000
MOST_PARAMETERS = 10**9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--widths", metavar="A,B,…", help="default: those with 2, 4, 8 and 16 heads")
    sizes.add_argument("--depths", metavar="A,B,…", help="compare numbers of layers instead")
    parser.add_argument("--steps", type=int, default=10, metavar="N", help="updates of each (default: 10)")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="runs of each (default: 3)")
    parser.add_argument(
        "--plot", type=Path, default=Path("scale-check.svg"), metavar="FILE", help="default: scale-check.svg"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    config = compose_config(arguments.overrides, arguments.config_dir)
    if not (
        config.model.vocab_size or config.data.tokenizer or config.model.init_from or config.checkpoint.load
    ):
        config = config.replace({"model.vocab_size": BYTE_VOCABULARY})
    config = without_data(config)
    for flag in ("steps", "seeds"):
        if not 1 <= (count := getattr(arguments, flag)) <= MOST_STEPS:
            raise UserError(f"--{flag} {count} must lie from 1 to {MOST_STEPS}. Use --{flag} 3, say.")
    if not config.optim.lr:
        raise UserError("optim.lr=0 moves nothing, so there is nothing to check. Use optim.lr=0.003, say.")
    if (plot := arguments.plot).suffix != ".svg" or plot.is_dir() or not plot.parent.is_dir():
        raise UserError(f"--plot {plot} must name an .svg file in a folder that exists.")
    axis = "width" if arguments.depths is None else "depth"
    configs = {size: sized(config, axis, size) for size in _sizes(config, axis, vars(arguments)[f"{axis}s"])}
    if (largest := parameter_count(configs[max(configs)].model)) > MOST_PARAMETERS:
        raise UserError(
            f"At a {axis} of {max(configs)} the model has {largest:,} parameters, and the check takes "
            f"{MOST_PARAMETERS:,} at most. Use smaller --{axis}s, or a smaller model such as model.layers=2."
        )

    from pretrain.scale.check import check
    from pretrain.scale.check_plot import drawn

    seeds = range(config.train.seed, config.train.seed + arguments.seeds)
    with progress_bar("Training", len(configs) * len(seeds)) as advance:
        result = check(axis, configs, arguments.steps, seeds, advance)
    print(json.dumps(_as_json(result)) if arguments.json else _as_text(result))
    try:
        write_atomically(plot, drawn(result))
    except OSError as error:
        raise UserError(f"Cannot write --plot {plot}: {error.strerror}. Choose another.") from None
    log.info("The plot is in %s.", plot)
    if result.failed:
        raise Failure(f"The rates do not carry over to another {axis}. {_advice(config, result)}")


def _sizes(config: Config, axis: str, text: str | None) -> list[int]:
    if text is None:
        unit = config.model.dim // math.gcd(config.model.dim, config.model.heads)
        return [unit * factor for factor in (2, 4, 8, 16)]
    listed = re.fullmatch(r"\s*[1-9]\d{0,7}(\s*,\s*[1-9]\d{0,7})+\s*", text)
    sizes = sorted({int(number) for number in text.split(",")}) if listed else []
    if not 2 <= len(sizes) <= MOST_SIZES or sizes[-1] < 2 * sizes[0]:
        raise UserError(
            f"--{axis}s {text:.80} must list 2 to {MOST_SIZES} whole numbers over a twofold range or more, "
            f"such as --{axis}s {'64,128,256' if axis == 'width' else '2,4,8'}."
        )
    return sizes


def _advice(config: Config, result: "Check") -> str:
    key, size = (
        ("base_dim", config.model.dim) if result.axis == "width" else ("base_layers", config.model.layers)
    )
    if not all(map(math.isfinite, result.slopes.values())):
        return "A run has diverged: lower optim.lr."
    if not getattr(config.model, key):
        return f"Name the {result.axis} at which you tuned them, as in model.{key}={size}."
    return f"Look at {result.failed[0]}, or try larger {result.axis}s or a lower optim.lr."


def _as_json(result: "Check") -> dict[str, object]:
    def finite(number: float) -> float | None:
        return number if math.isfinite(number) else None

    return {
        "passed": not result.failed,
        "slopes": {name: finite(slope) for name, slope in result.slopes.items()},
        "failed": result.failed,
        f"{result.axis}s": result.sizes,
        "values": {name: list(map(finite, values)) for name, values in result.values.items()},
    }


def _as_text(result: "Check") -> str:
    rows = [[f"Mean size at {result.axis}", *result.sizes, "slope"]]
    for name, slope in result.slopes.items():
        values = [f"{value:.3g}" for value in result.values[name]]
        rows.append([name, *values, f"{slope:+.2f}", "failed" if name in result.failed else ""])
    return "\n".join([table(rows, numbers=True), "FAILED" if result.failed else "PASSED"])
