"""`pretrain doctor`"""

import argparse
import json
import os
from pathlib import Path

from pretrain.comm.environment import launched_size
from pretrain.console import log, printable
from pretrain.errors import Failure, UserError
from pretrain.launcher.local import run_on_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, metavar="N", help="start N ranks on this machine")
    parser.add_argument(
        "--dir",
        type=Path,
        default=Path(),
        help="a folder on the file system of your runs (default: this one)",
    )
    parser.add_argument(
        "--timeout", type=float, default=900, metavar="S", help="seconds for one check (default 900)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON: `passed`, `checks`, `bad_nodes`")


def run(arguments: argparse.Namespace) -> None:
    if not 1 <= arguments.timeout <= 1e6:
        raise UserError(
            f"--timeout {arguments.timeout} is out of range. Use 1 to 1e6, such as --timeout 900."
        )
    if launched_size() == 1 and not arguments.dir.is_dir():  # on one node of several, it is a finding
        raise UserError(f"--dir {arguments.dir} is not a folder. Give the one that will hold your runs.")
    run_on_ranks(arguments.nproc, arguments.command_line, lambda: _examine(arguments))


def _examine(arguments: argparse.Namespace) -> None:
    from pretrain.doctor.report import as_text, examine
    from pretrain.doctor.runner import CheckRunner

    runner = CheckRunner(arguments.timeout)
    checks = []
    for check in examine(runner, arguments.dir):
        checks.append(check)
        if runner.rank == 0 and not arguments.json:
            print(printable(as_text(check)), flush=True)
    passed = all(check["passed"] for check in checks)
    nodes = sorted({problem["node"] for check in checks for problem in check["problems"] if problem["node"]})
    if runner.rank == 0:
        if arguments.json:
            print(json.dumps({"passed": passed, "bad_nodes": nodes, "checks": checks}), flush=True)
        if not passed:
            log.error("Checks have failed%s.", f" on {','.join(nodes)}" if nodes else "")
    passed = runner.broadcast(
        passed
    )  # only now: a launcher ends the leader as soon as another rank has failed
    runner.leave()
    if runner.is_stuck:
        os._exit(Failure.exit_status)  # the check's thread cannot be woken
    if not passed:
        raise Failure("")
