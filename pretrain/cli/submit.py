"""`pretrain submit`."""

import argparse
import json

from pretrain.cli.train import composed_jobs
from pretrain.compose.arguments import add_config_arguments
from pretrain.console import log, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="check, and print the script; write nothing")
    parser.add_argument("--resume", metavar="RUN", help="resume from this run's saved config")
    parser.add_argument(
        "-m",
        "--multirun",
        action="store_true",
        help="queue each combination of key=a,b in a folder under run.dir",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print JSON: `jobs`, each with `run`, `job`, `script`, `estimates`",
    )
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    jobs = composed_jobs(arguments)

    from pretrain.launcher.slurm.estimate import estimates
    from pretrain.launcher.slurm.script import batch_script
    from pretrain.launcher.slurm.submit import check, submit

    # A sweep is checked whole before any of it is queued.
    checked = [(config, estimates(config)) for config in map(check, jobs)]
    queued = []
    for config, estimated in checked:
        folder = config.run.dir
        script = batch_script(config)
        job = None if arguments.dry_run else submit(config)
        queued.append({"run": folder, "job": job, "script": script, "estimates": estimated})
        if not arguments.json:
            print(script if arguments.dry_run else f"Submitted batch job {job}: {printable(folder)}")
    if arguments.json:
        print(json.dumps({"jobs": queued}))
    elif not arguments.dry_run:
        log.info("`pretrain status RUN` shows how far it is. Its output goes to RUN/slurm.log.")
