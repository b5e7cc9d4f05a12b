"""The `pretrain` command: finds the subcommand's module, runs it, and turns failures into exit statuses.

A subcommand's module has `add_arguments(parser)` and `run(arguments)`.
"""

import argparse
import contextlib
import functools
import importlib
import io
import os
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from pretrain.comm.environment import ends_with_any_rank, launched_rank, launched_size
from pretrain.comm.openmp import limit_spinning
from pretrain.console import log, printable, start_logging
from pretrain.errors import (
    FAULT_SUFFIX,
    REFUSAL_FILE,
    Failure,
    MachineFault,
    UserError,
    classified,
    is_transient,
    suggest,
)
from pretrain.files import write_atomically
from pretrain.launcher.local import is_own_rank
from pretrain.plugins.blame import PluginError, is_lost_peer
from pretrain.plugins.loading import plugin_error
from pretrain.plugins.locate import installed_path
from pretrain.plugins.trust import trusting

COMMANDS = {
    "train": "train a model, or resume a run",
    "data": "tokenize ahead of training, look for duplicates and leaks, or show a batch",
    "eval": "measure a checkpoint's loss, bits per byte and task scores",
    "generate": "sample text from a checkpoint",
    "inspect": "check and describe a checkpoint",
    "export": "write a model for transformers or llama.cpp",
    "reshard": "rewrite a checkpoint for another layout",
    "average": "average the weights of several checkpoints",
    "prune": "drop weights by Wanda, SparseGPT or magnitude",
    "verify": "prove that a layout trains as one process does",
    "bench": "time the kernels and a whole step on this device",
    "doctor": "check this machine, or under a launcher every node",
    "plan": "find the layouts that fit a cluster",
    "submit": "queue a run on SLURM",
    "supervise": "in your own sbatch script: restart and requeue a run",
    "status": "show a run's state",
    "stop": "ask a run to save and stop",
    "rollback": "take a run back to an earlier checkpoint",
    "compare": "rank runs, and show how they differ",
    "scale": "carry what small runs teach over to a large one",
    "report": "compare runs in one HTML page",
    "completion": "print a script for your shell's Tab key",
}
_WITHOUT_PLUGINS = ("doctor", "status", "stop", "compare", "report", "supervise", "completion")
# These take no config keys but the two that say which plugins serve a checkpoint.
_PLUGIN_KEYS_ONLY = ("inspect", "export", "reshard", "average", "rollback")
PLUGIN_KEYS = ("plugins=", "run.allow_change=")
_PATHS = ("RUN", "CKPT", "DIR", "FILE")  # the metavars of arguments that are paths
_LEADER_FIRST_S = 3.0  # for the leader to tell a mistake, before another rank's exit ends it


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))

    def refuse_urls_for_paths(self) -> None:
        """`Path` takes s3://bucket/x for the local folder `s3:`, where a job would save its result."""
        for action in self._actions:
            if action.type is Path or action.metavar in _PATHS:
                name = action.option_strings[0] if action.option_strings else action.metavar
                action.type = functools.partial(_local_path, str(name), action.type or str)


def _local_path(name: str, convert: Any, text: str) -> Any:
    if "://" in text:
        raise UserError(
            f"{name} {text} is a URL, which this command does not take. Give a local path, such as that "
            "of a mounted bucket or of a copy."
        )
    return convert(text)


def _overview() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="pretrain",
        usage="pretrain COMMAND [options] [key=value ...]",
        description="Pretrain decoder-only language models. Start with: pretrain train +experiment=tiny",
        epilog="commands:\n" + "\n".join(f"  {name:<12}{job}" for name, job in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("pretrain"))
    return parser


def _action(prog: str, actions: dict[str, str], rest: Sequence[str]) -> str:
    """The second word of a command such as `scale check`."""
    epilog = "actions:\n" + "\n".join(f"  {name:<10}{job}" for name, job in actions.items())
    parser = _Parser(prog=prog, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=actions)
    return parser.parse_args(rest[:1]).action


def _dispatch(command_line: Sequence[str]) -> None:
    if not command_line or command_line[0].startswith("-"):
        _overview().parse_args(command_line or ["--help"])
    name, *rest = command_line
    if name not in COMMANDS:
        raise UserError(f"{name} is not a command. {suggest(name, COMMANDS)}")
    command = importlib.import_module(f"pretrain.cli.{name}")
    prog = f"pretrain {name}"
    job = COMMANDS[name]
    if actions := getattr(command, "ACTIONS", None):
        action = _action(prog, actions, rest)
        command = importlib.import_module(f"{command.__name__}_{action}")
        prog = f"{prog} {action}"
        job = actions[action]
        rest = rest[1:]
    parser = _Parser(prog=prog, description=job, allow_abbrev=False)
    command.add_arguments(parser)
    parser.refuse_urls_for_paths()
    if name not in _WITHOUT_PLUGINS:
        parser.add_argument(
            "--trust-plugins",
            action="store_true",
            help="run the code of plugins that a checkpoint or run names; or name them with plugins=FILE",
        )
    parser.set_defaults(command_line=list(command_line), trust_plugins=False)
    keys = [word for word in rest if name in _PLUGIN_KEYS_ONLY and word.startswith(PLUGIN_KEYS)]
    arguments = parser.parse_intermixed_args([word for word in rest if word not in keys])
    with trusting(arguments.trust_plugins):
        if keys:
            from pretrain.compose.arguments import load_named_plugins

            load_named_plugins(keys)
        command.run(arguments)


def run(words: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    start_logging(launched_rank() == 0)
    try:
        _dispatch(words)
    except Failure as failure:
        return _tell(classified(failure))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader of our output, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if (
            is_own_rank() and Path(os.environ.get(REFUSAL_FILE, "")).is_file()
        ):  # another rank's mistake came first
            return Failure.exit_status
        if launched_size() > 1 and is_lost_peer(error):  # that rank, or its launcher, tells why
            log.warning("Lost contact with another rank: %s", str(error).splitlines()[0])
            return Failure.exit_status
        if is_transient(error):
            return _tell(MachineFault(f"A file system, or the hub, fails for now: {error}"))
        if not (mistake := plugin_error(error)):
            raise
        return _tell(mistake)
    return 0


def _tell(failure: Failure) -> int:
    """Under torchrun or srun every rank reads the same command line, and one is enough to speak."""
    leader = launched_rank() == 0
    is_mistake = isinstance(failure, UserError)
    if is_mistake and str(failure) and REFUSAL_FILE in os.environ:
        with contextlib.suppress(OSError):
            write_atomically(Path(os.environ[REFUSAL_FILE]), printable(str(failure)))
            if is_own_rank():  # its launcher speaks
                return failure.exit_status
    if isinstance(failure, MachineFault) and str(failure) and REFUSAL_FILE in os.environ:
        with contextlib.suppress(OSError):  # or a first start that fails would count as the user's mistake
            write_atomically(Path(os.environ[REFUSAL_FILE] + FAULT_SUFFIX), printable(str(failure)))
    if is_mistake and not leader and ends_with_any_rank():
        time.sleep(_LEADER_FIRST_S)
    if str(failure) and (leader or isinstance(failure, PluginError)):
        log.error("%s", failure)
    return failure.exit_status


def main() -> None:
    sys.path[:] = installed_path()  # `python -m pretrain` must not import from a checkpoint that it stands in
    limit_spinning()
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may lie beyond the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))
