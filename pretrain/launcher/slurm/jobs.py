"""SLURM's commands, and the record of the job that a run directory belongs to."""

import itertools
import os
import re
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from pretrain.errors import Failure
from pretrain.files import DamagedFile, read_versioned, write_versioned

VERSION = 1
_ENDED = ("CANCELLED", "COMPLETED", "FAILED", "PREEMPTED", "TIMEOUT")
_ENDED_BY_FAULT = ("BOOT_FAIL", "DEADLINE", "NODE_FAIL", "OUT_OF_MEMORY")
_NAMES_THE_CLUSTER = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
_VARIABLE_OF = {"time": "timelimit", "requeue": "no-requeue", "mem": "mem-per-node"}
_VARIABLE_OF |= {"p": "partition", "A": "account", "t": "timelimit", "q": "qos", "C": "constraint"}
_GPUS = re.compile(r"(?:gres[:/])?gpu(?::(?P<type>(?!\d+$)[^:=]+))?(?:[:=](?P<count>\d{1,9}))?")


class Refused(Failure):
    """A SLURM command failed, and this is what it said."""


class QueueEntry(NamedTuple):
    state: str
    requeues: int
    preempted: bool
    reason: str
    name: str

    @property
    def active(self) -> bool:
        return self.state not in _ENDED + _ENDED_BY_FAULT


@dataclass(frozen=True)
class JobRecord:
    """`slurm.json` in a run directory."""

    id: int
    name: str  # SLURM reuses ids, and so does another cluster
    failed_after: int | None = None  # the newest checkpoint when failures last made the job leave its nodes
    failures: int = 1  # how often they have done so since that checkpoint

    @staticmethod
    def read(run_dir: Path) -> "JobRecord | None":
        try:
            values = read_versioned(run_dir / "slurm.json", VERSION) or {}
            failures = int(values.get("failures", 1))
            return JobRecord(int(values["id"]), str(values["name"]), values["failed_after"], failures)
        except (DamagedFile, ValueError, KeyError, TypeError, OverflowError):
            return None  # the next start writes it anew

    def write(self, run_dir: Path) -> None:
        write_versioned(run_dir / "slurm.json", VERSION, asdict(self))


def call(*arguments: str, without: Collection[str] = (), variables: Mapping[str, str] | None = None) -> str:
    # SQUEUE_ and SCANCEL_ variables would hide our job; those of an allocation would leak into a new one.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_", "SLURM_"))
        or name.startswith(_NAMES_THE_CLUSTER)
        if name not in without
    }
    environment.update(variables or {})
    try:
        done = subprocess.run(
            arguments, capture_output=True, text=True, errors="replace", env=environment, timeout=120
        )
    except FileNotFoundError:
        raise Refused(
            f"{arguments[0]} is not on the PATH. Run this on a SLURM cluster's login node."
        ) from None
    except subprocess.TimeoutExpired:
        raise Refused(f"{arguments[0]} got no answer from SLURM.") from None
    if done.returncode:
        raise Refused(
            done.stderr.replace(": error: ", ": ").strip()
            or f"{arguments[0]} exited with status {done.returncode}."
        )
    return done.stdout


def gpus_in(gres: str) -> list[tuple[str | None, int]]:
    """The type and count of each GPU entry in a value of --gres, such as `gpu:a100:4,nvme:1`."""
    entries = (_GPUS.fullmatch(entry) for entry in gres.split(","))
    return [(entry["type"], int(entry["count"] or 1)) for entry in entries if entry]


def queue_script(script: Path, after: int | None = None) -> int:
    """A variable such as SBATCH_PARTITION would override the script, so sbatch does not see it."""
    directives = b" ".join(re.findall(rb"^#SBATCH( .*)", script.read_bytes(), flags=re.MULTILINE))
    options = [option.decode() for option in re.findall(rb' "?--?((?<=--)[a-z-]+|\w)', directives)]
    rivals = {"SBATCH_" + _VARIABLE_OF.get(option, option).upper().replace("-", "_") for option in options}
    variables = {}
    # sbatch refuses GPUs that are asked for both by --gres and by --gpus-per-node.
    if "gres" in options and "gpus-per-node" not in options:
        if re.search(rb'--gres[= ]"?(\S*[,/:])?gpu\b', directives):
            rivals.add("SBATCH_GPUS_PER_NODE")
    elif "gpus-per-node" in options and "gres" not in options:
        rivals.add("SBATCH_GRES")
        entries = os.environ.get("SBATCH_GRES", "").split(",")
        if others := [entry for entry in entries if entry and not gpus_in(entry)]:
            variables["SBATCH_GRES"] = ",".join(others)
    waits = [f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"] if after else []
    answer = call("sbatch", "--parsable", *waits, str(script), without=rivals, variables=variables)
    return int(answer.split()[-1].split(";")[0])  # ID or ID;CLUSTER


def look_up(job: int, name: str | None = None) -> QueueEntry | None:
    """None for a job that ended so long ago that SLURM has forgotten it."""
    columns = "--Format=State:40,RestartCnt:40,PreemptTime:40,Reason:200,Name:1024"
    try:
        line = call("squeue", "--noheader", "--states=all", f"--jobs={job}", columns).partition("\n")[0]
    except Refused as refusal:
        if "Invalid job id" in str(refusal):
            return None
        raise
    edges = (0, 40, 80, 120, 320, None)
    state, requeues, preempted, reason, its_name = (line[a:b].strip() for a, b in itertools.pairwise(edges))
    if not state or name not in (None, its_name):
        return None
    return QueueEntry(state, int(requeues), any(map(str.isdigit, preempted)), reason, its_name)
