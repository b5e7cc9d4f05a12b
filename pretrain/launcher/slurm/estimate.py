"""What a job will need on the nodes that it asks for. The login node has none of their devices."""

import math
import os
import re
from typing import Any

from pretrain.comm.devices import DEVICES, GIB, WITHOUT_FP8, Device, recognise
from pretrain.config import Config
from pretrain.config.slurm import SlurmConfig
from pretrain.console import log
from pretrain.errors import UserError, suggest
from pretrain.launcher.slurm import jobs
from pretrain.planner.auto import fixed_keys, free_keys
from pretrain.planner.describe import describe, duration, summary, why_none
from pretrain.planner.hardware import this_machine, with_precision
from pretrain.planner.search import USABLE_MEMORY, Candidate, Search

ASSUMED = "H100"
LARGE_NODE = 512 * GIB  # what a node of unknown memory may turn out to have
MOST_COUNTS_BETWEEN = 32  # that are searched, from the fewest nodes on


def estimates(config: Config) -> list[dict[str, Any]]:
    """Tell one for the fewest nodes and one for the most, and refuse a job that cannot fit them."""
    if option := _given(config.slurm, "--(nodes|clusters)(=|$)|-[NM]"):
        log.warning("There is no estimate: %s in slurm.sbatch_args changes the job's nodes.", option)
        return []
    device, most_memory = _device(config.slurm, config.train.precision == "fp8")
    planned = with_precision(config, device)
    counts = config.slurm.node_counts
    fixed = fixed_keys(config)
    rows: list[dict[str, Any]] = []
    for nodes in sorted({counts[0], counts[-1]}):
        try:
            search = Search(planned, nodes * config.slurm.ranks, device, fixed)
        except UserError as error:  # a plugin's layer need not know its memory
            if free_keys(config):
                raise
            log.warning("There is no estimate. %s", error)
            return []
        layout = next(iter(search.layouts()), None) or _beyond_the_limit(search, most_memory)
        rows.append({"nodes": nodes, "device": device.name, **describe(layout, device)})
        whole = duration(rows[-1]["run_seconds"])
        log.info("Estimate for %s. The whole run takes about %s.", summary(layout, device), whole)
    # A count with few divisors may leave no layout, where fewer nodes have one.
    if config.parallel.auto:
        for nodes in counts[1:-1][:MOST_COUNTS_BETWEEN]:
            search = Search(planned, nodes * config.slurm.ranks, device._replace(memory=most_memory), fixed)
            if not search.layouts(most_shapes=1):
                raise UserError(
                    f"slurm.nodes={config.slurm.nodes} may give {nodes}. {why_none(search)} "
                    f"Or use slurm.nodes={counts[-1]}."
                )
    return rows


def _beyond_the_limit(search: Search, most_memory: int) -> Candidate:
    """A start chooses within the usable memory, but a layout that the user gave may fill all of it."""
    smallest = search.smallest
    is_chosen = free_keys(search.config)
    if not smallest:
        raise UserError(why_none(search))
    if smallest.memory_bytes > most_memory * (USABLE_MEMORY if is_chosen else 1):
        problem = (
            f"The job does not fit {summary(search.timed(smallest), search.device)}. Use more nodes, or "
        )
        problem = why_none(search) if search.config.parallel.auto else f"{problem}parallel.auto=true."
        raise UserError(f"{problem} If the nodes have more memory, give a rank's GiB in slurm.device_memory.")
    log.warning("The job may run out of memory on the %s. `pretrain plan` shows more.", search.device.name)
    return search.timed(smallest)


def _device(slurm: SlurmConfig, needs_fp8: bool) -> tuple[Device, int]:
    """The likeliest, and the most memory that a rank may turn out to have."""
    if slurm.device and slurm.device.upper() not in DEVICES:
        hint = suggest(slurm.device.upper(), DEVICES)
        raise UserError(
            f"slurm.device={slurm.device} is not a known GPU. {hint} Or give slurm.device_memory."
        )
    device = this_machine(slurm.ranks)
    most_memory = 0
    if slurm.gpus_per_node or _given(slurm, "--gpus|-G|(--gres=(.*,)?)?gpu:"):
        named = [DEVICES[slurm.device.upper()]] if slurm.device else _gpus(slurm)
        named = [gpu for gpu in named if not (needs_fp8 and gpu and gpu.name in WITHOUT_FP8)] or named
        device = max(filter(None, named), key=lambda gpu: gpu.memory, default=DEVICES[ASSUMED])
        if not (named and all(named)) and not slurm.device_memory:
            log.info(
                "SLURM does not name the GPUs, so the estimate assumes %s. See slurm.device.", device.name
            )
            most_memory = max(gpu.memory for gpu in DEVICES.values())
        device = device._replace(gpus_per_node=slurm.ranks)
    elif (memory := node_memory(slurm)) > 2**20:  # 1 MiB is SLURM's "unknown"
        device = device._replace(memory=memory // slurm.ranks)
    elif not slurm.device_memory:
        log.info("SLURM does not tell the nodes' memory, so the estimate assumes this machine's.")
        most_memory = max(device.memory, LARGE_NODE // slurm.ranks)
    if slurm.device_memory:
        device = device._replace(memory=math.ceil(slurm.device_memory * GIB))
    return device, most_memory or device.memory


def _given(slurm: SlurmConfig, pattern: str) -> str | None:
    """The user's own options for sbatch override the `slurm` keys."""
    return next((argument for argument in slurm.sbatch_args if re.match(pattern, argument)), None)


def node_memory(slurm: SlurmConfig) -> int:
    """The largest node's bytes, or 0 where SLURM does not answer."""
    return max(map(_number, _sinfo(slurm, "%m")), default=0) * 2**20


def smallest_gpu_node(slurm: SlurmConfig) -> float:
    """Its bytes, or infinity where SLURM names none."""
    sizes = [_number(line.split()[0]) for line in _sinfo(slurm, "%m %G") if "gpu" in line]
    return min(sizes, default=math.inf) * 2**20


def _gpus(slurm: SlurmConfig) -> list[Device | None]:
    """For each kind of node with GPUs, by its generic resources and features."""
    return [recognise(line) for line in _sinfo(slurm, "%G %f") if "gpu" in line.partition(" ")[0]]


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def partitions(slurm: SlurmConfig) -> str:
    """The list that sbatch will take. Empty for the cluster's default."""
    given = re.findall(r"(?:^| )(?:--partition[= ]|-p ?)(\S+)", " ".join(slurm.sbatch_args))
    return given[-1] if given else slurm.partition or os.environ.get("SBATCH_PARTITION", "")


def _sinfo(slurm: SlurmConfig, columns: str) -> list[str]:
    partition = [f"--partition={names}"] if (names := partitions(slurm)) else []
    try:
        return jobs.call("sinfo", "--noheader", "--exact", f"--format={columns}", *partition).splitlines()
    except jobs.Refused:  # --dry-run works on a laptop too
        return []
