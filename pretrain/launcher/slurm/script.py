"""The sbatch script of a run. Of the user's text, a shell reads only `slurm.setup`."""

import os
import re
import shlex
import sys
from pathlib import Path

from pretrain.config import Config
from pretrain.config.slurm import SlurmConfig
from pretrain.console import printable
from pretrain.errors import UserError
from pretrain.evaluate.tasks import is_task_file
from pretrain.launcher.slurm.jobs import gpus_in
from pretrain.launcher.slurm.memory import memory_option

SCRIPT = "job.sbatch"
LOG = "slurm.log"
CPUS_PER_GPU = 4
SAVE_SECONDS = 300


def batch_script(config: Config) -> str:
    slurm = config.slurm
    run_dir = config.run.dir
    _check_variables(slurm)
    srun = ["srun", "--kill-on-bad-exit=1", "--export=ALL", f"--ntasks-per-node={slurm.ranks}"]
    if _cpus(slurm):
        srun += [f"--cpus-per-task={_cpus(slurm)}"]
    size = f'--nodes="$SLURM_JOB_NUM_NODES" --ntasks=$((SLURM_JOB_NUM_NODES * {slurm.ranks}))'
    train = [*slurm.wrapper, _python(slurm), "-m", "pretrain", "train", "--resume", run_dir]
    command = [
        "exec " + shlex.join([sys.executable, "-m", "pretrain", "supervise", run_dir, "--"]),
        f"{shlex.join(srun)} {size} {shlex.join(slurm.srun_args)}".strip(),
        shlex.join(train + _for_this_job(config)),
    ]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_directive(argument)}" for argument in _options(config)),
        *(["#SBATCH " + " ".join(map(_directive, slurm.sbatch_args))] if slurm.sbatch_args else []),
        "",
        "export HF_HUB_OFFLINE=1  # `pretrain submit` has fetched what the run needs",
        *slurm.setup,
        "",
        "# `supervise` starts the ranks again after a failure, and requeues the job when its time is up.",
        " \\\n    ".join(command),
    ]
    return "\n".join(lines) + "\n"


def _options(config: Config) -> list[str]:
    slurm = config.slurm
    folder = Path(config.run.dir)
    save_seconds = slurm.save_seconds or max(1, min(SAVE_SECONDS, (slurm.seconds or 4 * SAVE_SECONDS) // 4))
    log = str(folder / LOG)
    cpus = slurm.ranks * (_cpus(slurm) or 1)
    options = {
        "job-name": re.sub(r"[^\w.-]+", "-", folder.name, flags=re.ASCII)[:100],
        "nodes": slurm.nodes,
        "gpus-per-node": _gpus_per_node(slurm),
        # With --ntasks-per-node, SLURM may count the tasks for the fewest nodes, and never give more.
        "mincpus": cpus,
        "mem": memory_option(config, cpus),
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        # In a file name SLURM expands %, unless there is a backslash anywhere in it.
        "output": log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%"),
        "open-mode": "append",
        "signal": f"B:USR1@{save_seconds}",
    }
    return [*(f"--{name}={value}" for name, value in options.items() if value), "--requeue"]


def _gpus_per_node(slurm: SlurmConfig) -> str | None:
    """sbatch refuses --gpus-per-node beside a --gres that names GPUs, so only one of them asks."""
    given = re.findall(r"(?:^| )--gres[= ](\S+)", " ".join(slurm.sbatch_args))
    if given and (gpus := gpus_in(given[-1])):
        count = sum(count for _, count in gpus)
        if count < slurm.ranks:
            raise UserError(
                f"slurm.sbatch_args asks for {count} GPUs on each node with --gres, and the job has "
                f"{slurm.ranks} ranks on each. Use slurm.gpus_per_node={count}."
            )
        return None
    if not slurm.gpus_per_node:
        return None
    # Our count overrides the variable's, which sbatch will not see. The type of GPU is taken from it.
    inherited = [] if given else gpus_in(os.environ.get("SBATCH_GRES", ""))
    kind = inherited[0][0] if inherited else None
    return f"{kind}:{slurm.gpus_per_node}" if kind else str(slurm.gpus_per_node)


def _check_variables(slurm: SlurmConfig) -> None:
    """`${oc.env:NAME}` has become `${NAME?}`. A later `submit --resume` may come from a shell without it."""
    setup = "\n".join(slurm.setup)
    for name in re.findall(r"\$\{(\w+)\?\}", setup):
        is_set_for_job = name.startswith("SLURM") or re.search(rf"\b{name}=(?!\W*{name}\?)", setup)
        if name not in os.environ and not is_set_for_job:
            raise UserError(f"slurm.setup reads the variable {name}, which is not set. Export it first.")


def _directive(argument: str) -> str:
    """sbatch splits these lines itself, with quotes and backslashes of its own."""
    if printable(argument) != argument or "\n" in argument:
        raise UserError(f"sbatch cannot take the control character in {argument!r}. Leave it out.")
    return (
        argument
        if re.fullmatch(r"[\w@%+=:,./-]+", argument)
        else '"' + re.sub(r'["\\]', r"\\\g<0>", argument) + '"'
    )


def _cpus(slurm: SlurmConfig) -> int | None:
    return slurm.cpus_per_rank or (CPUS_PER_GPU if slurm.gpus_per_node else None)


def _python(slurm: SlurmConfig) -> str:
    contained = slurm.wrapper or any(argument.startswith("--container") for argument in slurm.srun_args)
    return slurm.python or ("python3" if contained else sys.executable)


def _for_this_job(config: Config) -> list[str]:
    """What a run's saved config never holds."""
    runs_code = config.plugins or any(map(is_task_file, config.eval.tasks))
    arguments = ["--trust-plugins"] if runs_code else []  # `submit` has run it already
    arguments += [] if config.train.stop_at is None else [f"train.stop_at={config.train.stop_at}"]
    keys = ",".join("'" + key.replace("'", "\\'") + "'" for key in config.run.allow_change)
    return [*arguments, f"run.allow_change=[{keys}]"] if keys else arguments
