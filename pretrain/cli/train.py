"""`pretrain train`"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from pretrain.cli.compare import results_in, show_ranking
from pretrain.comm.environment import launched_rank, launched_size
from pretrain.compose.arguments import (
    add_config_arguments,
    compose_config,
    key_of,
    load_named_plugins,
    sweep,
    sweep_names,
)
from pretrain.config import Config
from pretrain.config.origins import Level
from pretrain.console import log
from pretrain.errors import Failure, UserError, retried

if TYPE_CHECKING:
    from pretrain.launcher.sweep import Chain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, metavar="N", help="start N ranks on this machine")
    parser.add_argument(
        "--resume", metavar="RUN_OR_URL", help="resume from this run's saved config, or its mirror"
    )
    parser.add_argument("--cfg", choices=["job"], help="print the config, and do not train")
    parser.add_argument(
        "-m",
        "--multirun",
        action="store_true",
        help="train each combination of key=a,b in a folder under run.dir",
    )
    add_jobs_argument(parser)
    parser.add_argument("--json", action="store_true", help="with --multirun: print the ranking as JSON")
    add_config_arguments(parser)


def add_jobs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="train N of the runs at a time; default: as many as there is room for",
    )


def run(arguments: argparse.Namespace) -> None:
    from pretrain.launcher import local, training
    from pretrain.run.signals import Signals

    if local.is_own_rank():
        stop_at = [int(override.removeprefix("train.stop_at=")) for override in arguments.overrides]
        return training.as_own_rank(Path(arguments.resume), *stop_at)
    if not arguments.multirun and (arguments.json or arguments.jobs is not None):
        raise UserError("--jobs and --json belong to a sweep. Add --multirun, or leave them out.")
    jobs = composed_jobs(arguments)
    if arguments.cfg:
        if not launched_rank():
            print(
                yaml.safe_dump_all((as_trained(config).to_dict() for config in jobs), sort_keys=False), end=""
            )
    elif arguments.multirun:
        train_and_rank([[job] for job in jobs], arguments)
    else:
        size = local.world_size(arguments.nproc)
        local.follow_launcher()
        training.run_job(jobs[0], size, local.starts_ranks(arguments.nproc), Signals())


@retried
def as_trained(config: Config) -> Config:
    """With what its source model, or the run that it would resume, decides."""
    from pretrain.planner.auto import with_kept_keys
    from pretrain.preflight.inherit import inherit
    from pretrain.run.directory import RunDirectory
    from pretrain.run.start import decide_start

    recorded = RunDirectory(config.run.dir).history()
    return inherit(with_kept_keys(config), decide_start(config, recorded), recorded).config


def train_and_rank(chains: "Sequence[Chain]", arguments: argparse.Namespace) -> None:
    from pretrain.launcher.sweep import run_sweep
    from pretrain.run.directory import RunDirectory

    failures = run_sweep(chains, arguments.nproc, arguments.jobs)
    folders = [config.run.dir for chain in chains for config in chain]
    if begun := [folder for folder in folders if RunDirectory(folder).config_file.exists()]:
        show_ranking(results_in(begun, nested=False), arguments.json)
    if failures:
        raise Failure(f"{len(failures)} of {len(chains)} jobs failed: {', '.join(failures)}")


@retried
def composed_jobs(arguments: argparse.Namespace) -> list[Config]:
    if not arguments.multirun:
        return [_job(arguments, arguments.overrides)]
    if arguments.resume:
        raise UserError("--resume takes one run. To resume a sweep, repeat its command.")
    if launched_size() > 1:
        raise UserError("--multirun starts its own ranks. Use --nproc N, or `pretrain submit --multirun`.")
    swept = sweep(arguments.overrides)
    jobs = [_job(arguments, overrides) for overrides in swept]
    folders = sweep_names(swept, Path(jobs[0].run.dir).expanduser())
    return [
        config.replace(
            {
                "run.dir": str(Path(config.run.dir, folder)),
                "checkpoint.mirror": config.checkpoint.mirror_for(folder),
            }
        )
        for config, folder in zip(jobs, folders, strict=True)
    ]


def _job(arguments: argparse.Namespace, overrides: list[str]) -> Config:
    from pretrain.checkpoint.catalog import list_checkpoints
    from pretrain.preflight.changes import check_queued_plugins
    from pretrain.preflight.resume import saved_config

    if not arguments.resume:
        return compose_config(overrides, arguments.config_dir)
    moves = [argument for argument in overrides if key_of(argument) == "run.dir"]
    new_dir = compose_config(moves).run.dir if moves else None
    load_named_plugins(overrides, arguments.config_dir)
    saved = saved_config(arguments.resume, new_dir)
    config = compose_config(overrides, arguments.config_dir, base=saved)
    if not list_checkpoints(saved.run.dir) and not new_dir:
        check_queued_plugins(saved, config)
    if any(key_of(argument) == "experiment" for argument in overrides) and not arguments.config_dir:
        log.warning(
            "+experiment has no effect: the saved config overrides our presets. Give its keys instead."
        )
    # `--resume` is on the command line, so it overrides the run.dir and the source that a file names.
    config = config.replace({"run.dir": saved.run.dir}, Level.SAVED)
    names_source = max(map(config.level_of, ("checkpoint.load", "model.init_from"))) == Level.COMMAND_LINE
    if new_dir and not names_source:
        source = {"checkpoint.load": saved.checkpoint.load, "model.init_from": saved.model.init_from}
        config = config.replace(source, Level.SAVED)
    return config
