"""`pretrain scale ladder`."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pretrain.cli.train import add_jobs_argument, train_and_rank
from pretrain.comm.environment import launched_size
from pretrain.compose.arguments import add_config_arguments, compose_config
from pretrain.config import Config
from pretrain.config.origins import Level
from pretrain.config.training import LENGTH_KEYS
from pretrain.console import log, table
from pretrain.errors import UserError

if TYPE_CHECKING:
    from pretrain.launcher.sweep import Chain

MOST_VALUES = 32
_REPLACED = {*(f"train.{key}" for key in LENGTH_KEYS), "checkpoint.every", "checkpoint.keep_every"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--widths", required=True, metavar="A,B,C", help="each size's model.dim; heads keep their size")
    add("--layers", metavar="A,B,C", help="each size's model.layers; default: the config's")
    add("--budgets", required=True, metavar="A,B,C", help="each size is trained to these FLOPs")
    add("--nproc", type=int, metavar="N", help="give each run N ranks on this machine")
    add_jobs_argument(parser)
    add("--submit", action="store_true", help="queue the runs on SLURM")
    add("--dry-run", action="store_true", help="check and list the runs; train nothing")
    add("--json", action="store_true", help="print JSON: `runs`")
    add_config_arguments(parser)


def _numbers(flag: str, text: str, example: str, whole: bool = True) -> list[Any]:
    try:
        numbers: list[Any] = [(int if whole else float)(word) for word in text.split(",")]
    except ValueError:
        numbers = []
    if not 0 < len(numbers) <= MOST_VALUES or not all(1 <= number <= 1e35 for number in numbers):
        raise UserError(
            f"{flag} {text} is not a list of up to {MOST_VALUES} positive numbers, such as {example}."
        )
    return numbers


def run(arguments: argparse.Namespace) -> None:
    widths = _numbers("--widths", arguments.widths, "256,384,512")
    budgets = _numbers("--budgets", arguments.budgets, "1e17,3e17,1e18", whole=False)
    layers = _numbers("--layers", arguments.layers, "4,6,8") if arguments.layers else []
    if len(layers) not in (0, len(widths)):
        raise UserError(
            f"--layers has {len(layers)} values, and --widths has {len(widths)}. Give one for each."
        )
    if launched_size() > 1 or (arguments.submit and (arguments.nproc or arguments.jobs)):
        raise UserError("A ladder starts its own ranks: here with --nproc and --jobs, or else with --submit.")
    config = compose_config(arguments.overrides, arguments.config_dir)

    from pretrain.launcher.local import world_size
    from pretrain.preflight.resolve import resolve_without_run, review
    from pretrain.scale.ladder import check_base, rungs

    check_base(config)
    config, _ = resolve_without_run(config)
    for key in sorted(config.keys_from(Level.FILE) & _REPLACED):
        if config.value_of(key):
            log.warning("%s has no effect: a ladder sets it for each run, from --budgets.", key)
    sizes = dict.fromkeys(zip(widths, layers or [config.model.layers] * len(widths), strict=True))
    chains = [runs for size in sizes if (runs := rungs(config, *size, budgets))]
    if not chains:
        raise UserError("Every run would end before it reaches the peak rate. Give larger --budgets.")
    if set(widths) != {config.model.dim} and not config.model.base_dim:
        log.warning(
            "Every width takes optim.lr as it is. If you tuned it at this model's, add model.base_dim=%d.",
            config.model.dim,
        )
    if arguments.submit:
        _show(_submit(chains, arguments.dry_run), arguments.json)
    elif arguments.dry_run:
        reviews = [review(chain[0], world_size(arguments.nproc)) for chain in chains]
        replace(reviews[0], config=chains[0][-1]).warn()  # of the longest run, which has every stage
        _show([_described(rung) for chain in chains for rung in chain], arguments.json)
    else:
        train_and_rank(chains, arguments)


def _described(config: Config) -> dict[str, Any]:
    from pretrain.arch.model import parameter_count
    from pretrain.data.length import tokens_through, total_steps

    steps = total_steps(config)
    size = {"parameters": parameter_count(config.model), "tokens": tokens_through(config, steps)}
    return {"run": config.run.dir, **size, "steps": steps}


def _submit(chains: "Sequence[Chain]", dry_run: bool) -> list[dict[str, Any]]:
    """Each run waits in the queue for the one that it branches from. Finished runs are not queued again."""
    from pretrain.launcher.slurm.estimate import estimates
    from pretrain.launcher.slurm.submit import check, submit
    from pretrain.run.directory import RunDirectory

    def checked(config: Config) -> Config:
        """Its source is yet to be trained."""
        source = {"checkpoint.load": config.checkpoint.load}
        config = check(config.replace(dict.fromkeys(source)))
        if not source["checkpoint.load"]:
            estimates(config)  # refuses a size that cannot fit
        return config.replace(source)

    rows = []
    for configs in [[checked(config) for config in chain] for chain in chains]:
        job = None
        for config in configs:
            is_done = RunDirectory(config.run.dir).recorded_status().state == "done"
            job = None if is_done or dry_run else submit(config, after=job)
            rows.append(_described(config) | {"job": job})
    if not dry_run:
        log.info("`pretrain compare` on the ladder's folder shows how far it is.")
    return rows


def _show(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"runs": rows}))
        return
    cells = [
        [
            row["run"],
            *(f"{row[key]:,}" for key in ("parameters", "tokens", "steps")),
            f"{row['tokens'] / row['parameters']:.3g}",
            str(row.get("job") or "-"),
        ]
        for row in rows
    ]
    print(table([["run", "parameters", "tokens", "steps", "tokens a parameter", "job"], *cells]), flush=True)
