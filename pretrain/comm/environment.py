"""What a launcher (ours, torchrun or srun) tells a rank through its environment."""

import contextlib
import os
import re
import socket
import subprocess

FIRST_NODE = "PRETRAIN_FIRST_NODE"  # an environment variable: NAME=ADDRESS
MOST_RANKS_THAT_ASK = 64  # a burst of scontrol calls slows the whole cluster's controller


def _under_srun() -> bool:
    # A batch script has SLURM_PROCID too, but no step: there, one process is one process.
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    # pyxis and enroot copy srun's numbers to torchrun's names, but set no LOCAL_WORLD_SIZE.
    copied = "LOCAL_WORLD_SIZE" not in os.environ and os.environ.get("WORLD_SIZE") == tasks
    return int(tasks) > 1 and ("RANK" not in os.environ or copied)


def is_launched() -> bool:
    """Whether this process is one rank of a job that something else started."""
    return ("RANK" in os.environ and "WORLD_SIZE" in os.environ) or _under_srun()


def ends_with_any_rank() -> bool:
    """Whether the launcher may kill all ranks the moment that one fails. Ours waits for the leader."""
    return "TORCHELASTIC_RUN_ID" in os.environ or _under_srun()


def own_cpus() -> int | None:
    """The processors that srun has set aside for this rank alone."""
    return (int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) or None) if _under_srun() else None


def _number(torchrun_name: str, srun_name: str, alone: int) -> int:
    if not is_launched():
        return alone
    return int(os.environ.get(srun_name if _under_srun() else torchrun_name, alone))


def launched_rank() -> int:
    return _number("RANK", "SLURM_PROCID", 0)


def launched_size() -> int:
    return _number("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)


def local_rank() -> int:
    return _number("LOCAL_RANK", "SLURM_LOCALID", 0)


def local_size() -> int:
    if not _under_srun():
        return _number("LOCAL_WORLD_SIZE", "", 1)
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])  # such as 8(x3),4
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return counts[int(os.environ["SLURM_NODEID"])]


def is_on_one_machine() -> bool:
    return launched_size() == local_size()


def host_name() -> str:
    """Under SLURM it is the node's name, which need not be the machine's own."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def node_index() -> int:
    return _number("GROUP_RANK", "SLURM_NODEID", launched_rank() // local_size())


def was_given_gpus() -> bool:
    """By SLURM, and the user has not hidden them."""
    given = os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0" or "SLURM_STEP_GPUS" in os.environ
    given |= "SLURM_JOB_GPUS" in os.environ and "SLURM_STEP_ID" not in os.environ  # a script, before 21.08
    return given and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def serves_store() -> bool:
    """Since SLURM 26.05 tasks follow the topology's order, so rank 0 need not be on the first node."""
    if _under_srun():
        return os.environ["SLURM_NODEID"] == os.environ["SLURM_LOCALID"] == "0"
    return launched_rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def meeting_point() -> tuple[str, int]:
    """The host and port of the ranks' store."""
    host = os.environ.get("MASTER_ADDR")
    port = os.environ.get("MASTER_PORT")
    if is_on_one_machine() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        host = "127.0.0.1"
    if not _under_srun():
        return host or "127.0.0.1", int(port or 29500)
    host = host or _store_address(_first(os.environ["SLURM_STEP_NODELIST"]))
    # Below the ephemeral ports, and different for each job and step.
    step = int(os.environ["SLURM_JOB_ID"]) * 31 + int(os.environ["SLURM_STEP_ID"])
    return host, int(port or 20000 + step % 10000)


def first_node_variable() -> dict[str, str]:
    """For a batch script to hand to its ranks, so that none of them has to ask SLURM."""
    node = _first(os.environ.get("SLURM_JOB_NODELIST", ""))
    return {FIRST_NODE: f"{node}={_node_address(node)}"} if node else {}


def _first(nodes: str) -> str:
    """Of a list such as gpu[007-008,12],x."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _store_address(node: str) -> str:
    told_node, _, address = os.environ.get(FIRST_NODE, "").partition("=")
    if told_node == node:
        return address
    if launched_size() > MOST_RANKS_THAT_ASK:
        with contextlib.suppress(OSError):
            return socket.gethostbyname(node)
    return _node_address(node)


def _node_address(node: str) -> str:
    """SLURM's name for a node need not be its host name. A container may lack scontrol."""
    try:
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return node
    address = re.search(r"NodeAddr=(\S+)", shown.stdout)
    return address[1] if address else node
