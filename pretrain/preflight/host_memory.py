"""Refuses to offload more than a host holds. Linux would kill the job, perhaps only at its first save."""

import statistics

from pretrain.arch.state import state_specs
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.planner.describe import in_bytes
from pretrain.planner.estimate import Estimate
from pretrain.planner.hardware import this_machine


def check_host_memory(config: Config, ranks: int, local_ranks: int, device: str) -> None:
    """It counts an average rank's state and nothing else, so what it refuses is sure not to fit."""
    estimate = Estimate(config, ranks, device)
    offloaded = local_ranks * statistics.fmean(map(estimate.offloaded, range(estimate.mesh.pp)))
    checkpoint = estimate.sum_itemsize * sum(spec.size for spec in state_specs(config).values())
    saved = checkpoint * local_ranks / ranks
    memory = this_machine(1).memory
    if offloaded + saved > memory:
        raise UserError(
            f"parallel.offload=optimizer needs {in_bytes(offloaded)} of this host's memory, and a save "
            f"{in_bytes(saved)} more, but it has {in_bytes(memory)}. "
            "Use more nodes, a host with more memory, or a smaller model."
        )
