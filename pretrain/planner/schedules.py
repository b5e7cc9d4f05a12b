"""What a pipeline's schedule costs: the micro-batches that a rank holds, and the time that it waits."""

import functools

from pretrain.arch.block import BlockSpec
from pretrain.arch.layer import RankSizes
from pretrain.arch.specs import SPLIT_BY
from pretrain.planner.footprint import UnitKind
from pretrain.sharding.pipeline import WeightGradients, compute_order, idle_ticks


@functools.lru_cache(maxsize=4096)
def in_flight(
    pp_rank: int, pp: int, own_stages: int, micro_batches: int, schedule: str, at_head: bool = False
) -> set[tuple[int, ...]]:
    """At each peak, or else `at_head`: the micro-batches whose activations each of a rank's stages holds.

    Where weight gradients are deferred, the counts of those whose operands it holds follow, and then
    whether the peak is at the end of a backward pass.
    """
    defers = schedule != "1f1b"
    held = [0] * own_stages * (1 + defers)
    moments = set()
    head_moments = set()
    for action in compute_order(pp_rank, pp, pp * own_stages, micro_batches, schedule):
        local_stage = action.stage // pp
        if isinstance(action, WeightGradients):
            moments.add((*held, 1))
            held[own_stages + local_stage] -= 1
        elif action.backward:
            moments.add(tuple(held))
            held[local_stage] -= 1
            if defers:
                held[own_stages + local_stage] += 1
        else:
            held[local_stage] += 1
            if action.stage == pp * own_stages - 1:
                head_moments.add(tuple(held))
    return head_moments if at_head else moments


@functools.lru_cache(maxsize=4096)
def deferred_bytes(kind: UnitKind, sizes: RankSizes) -> float:
    """For each token, every matmul's input and its output's gradient. Gathered tokens stay gathered."""
    if not isinstance(kind.spec, BlockSpec):
        return 0  # the head makes its gradient in forward
    in_fp8 = {spec.name.split(".", 2)[2] for spec in kind.in_fp8}
    total = 0.0
    for layer in kind.spec.layers:
        matmuls = set()
        for spec in (spec for spec in layer.tensors() if spec.kind == "matrix"):
            outputs, inputs = (
                size / (sizes.tp if SPLIT_BY.get(axis) == "tp" else 1)
                for size, axis in zip(spec.shape[-2:], spec.axes[-2:], strict=True)
            )
            elements = outputs + inputs * (spec.joined not in matmuls)
            matmuls.add(spec.joined or spec.name)
            copies = layer.model.moe.top_k if "expert" in spec.axes else 1
            total += copies * elements * (1 if f"{layer.name}.{spec.name}" in in_fp8 else sizes.itemsize)
    return total


_idle_ticks = functools.lru_cache(maxsize=4096)(idle_ticks)


def bubble(pp: int, own_stages: int, micro_batches: int, schedule: str, work: float, weights: float) -> float:
    """A rank's wait in a step. Of its `work` in that time, `weights` goes to the weight gradients.

    As much again of forward and of backward waits as on the ideal clock, and all the rest as under 1F1B.
    """
    turns = pp - 1 + (own_stages - 1) * max(0, pp - micro_batches)  # too few cannot fill a round of stages
    waits = turns * work
    if schedule != "1f1b":
        ticks = _idle_ticks(pp, pp * own_stages, min(micro_batches, 2 * pp), schedule)
        waits += (ticks - 3 * turns) * min(weights, work / 3)
    return waits / (micro_batches * own_stages)


def exposed_messages(pp: int, own_stages: int, micro_batches: int, schedule: str) -> int:
    """The messages between stages that a rank needs at once, while the pipeline is full.

    A zero-bubble schedule has weight gradients to compute meanwhile. Under 1F1B a rank waits once for each of
    its stages in a micro-batch; or twice for its only one, if that has a stage on either side.
    """
    if schedule != "1f1b":
        return 0
    if own_stages > 1:
        return own_stages * micro_batches
    return min(pp - 1, 2) * max(0, micro_batches - 2)
