"""The host memory that a job asks for. SLURM's default, so much a CPU, may not hold a save's buffers.

A request is also a limit, so we never ask for less than that default, nor for more than SLURM allows.
"""

import math
import os
import re

from pretrain.arch.state import sharded_slots, state_specs
from pretrain.comm.devices import GIB
from pretrain.config import Config
from pretrain.config.slurm import SlurmConfig
from pretrain.launcher.slurm import jobs
from pretrain.launcher.slurm.estimate import partitions, smallest_gpu_node
from pretrain.planner.auto import free_keys
from pretrain.sharding.plan import Plan

RANK_BYTES = 12 * GIB  # the runtime, NCCL, compilers and the loader
MIB = 2**20


def memory_option(config: Config, cpus: int) -> str | None:
    """The value for sbatch's --mem, with this many CPUs on each node."""
    slurm = config.slurm
    if any(re.match(r"--mem(-per-.pu)?(=|$)", argument) for argument in slurm.sbatch_args):
        return None  # sbatch refuses two kinds of them
    if slurm.memory_gib is not None or not slurm.gpus_per_node:
        return f"{slurm.memory_gib}G" if slurm.memory_gib else None
    if any(name.startswith("SBATCH_MEM_PER_") for name in os.environ):
        return None
    needed = _node_bytes(config)
    try:
        partition = _partition(slurm)
        cluster = jobs.call("scontrol", "show", "config")
    except jobs.Refused:  # --dry-run works on a laptop too
        return f"{math.ceil(needed / GIB)}G"
    counts = {"GPU": slurm.gpus_per_node, "CPU": cpus, "Node": 1}
    default, most = (_setting(kind, counts, partition, cluster) for kind in ("Def", "Max"))
    if default >= min(needed, most):
        return None
    is_whole = "OverSubscribe=EXCLUSIVE" in partition or "--exclusive" in slurm.sbatch_args
    if is_whole or min(needed, most) > 0.9 * smallest_gpu_node(slurm):
        return "0"  # all that a node has, or allows
    return f"{math.ceil(needed / GIB)}G" if needed + GIB <= most else f"{int(most) // MIB}M"


def _node_bytes(config: Config) -> float:
    """What the fullest node needs, when the job gets its fewest nodes."""
    ranks = config.slurm.ranks
    nodes = config.slurm.node_counts[0]
    even_share = sum(spec.size for spec in state_specs(config).values()) / nodes

    # A save pins one replica of each bucket. With many replicas, the first node has the largest buckets.
    plan = Plan(config, nodes * ranks)
    first_node = offloaded = 0
    for rank in range(ranks):
        for name, box, primary in plan.state(rank):
            size = box.size * (1 + len(sharded_slots(plan.specs[name], config)))
            first_node += size * primary
            offloaded += size  # every replica has its own

    # One more share is room for the tensors that are in transit during a load.
    elements = max(first_node, even_share) + even_share
    # `parallel.auto` may offload at any start, if the GPUs' memory runs out.
    if config.parallel.offload == "optimizer" or "parallel.offload" in free_keys(config):
        elements += max(offloaded, even_share)
    return ranks * RANK_BYTES + elements * (8 if config.train.precision == "fp64" else 4)


def _partition(slurm: SlurmConfig) -> str:
    """SLURM's settings for the first one that the job names, or else for the default one."""
    name = partitions(slurm).split(",")[0]
    mark = f"PartitionName={name}" if name else "Default=YES"
    lines = jobs.call("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
    return next((line for line in lines if mark in line.split()), "")


def _setting(kind: str, counts: dict[str, int], *levels: str) -> float:
    """A node's bytes by DefMemPerCPU and its like, from the first level that sets any."""
    for level in levels:
        for unit, count in counts.items():
            if match := re.search(rf"\b{kind}MemPer{unit} *= *([1-9]\d*)", level):
                return int(match[1]) * count * MIB
    return math.inf
