"""The settings of torch's allocator and of NCCL for a job on several GPUs.

NCCL's variables are set in the environment, which also overrides a site's nccl.conf.
"""

import os

import torch

from pretrain.console import log

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
LOGGED = ("CUDA_DEVICE_MAX_CONNECTIONS", "NCCL_LAUNCH_ORDER_IMPLICIT")


def apply(device: torch.device, local_rank: int) -> None:
    """Call it before the first communicator: NCCL reads each variable once."""
    # srun does not set it, and from torch 2.15 NCCL takes its GPU from it, whatever `set_device` said.
    os.environ["LOCAL_RANK"] = str(local_rank)
    _choose_segments(device)

    # Each step launches an uncaptured all-reduce while its graph is still running.
    os.environ.setdefault("NCCL_GRAPH_MIXING_SUPPORT", "1")
    if torch.version.cuda:  # RCCL would serialise all collectives
        # Collectives of different communicators overlap, and can deadlock unless all ranks start them in one
        # order. Our hosts do, which `pretrain verify` checks, but inside a graph only this setting keeps the
        # hosts' order ("Using multiple NCCL communicators concurrently" in NCCL's user guide, from 2.26).
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")

    log.info("%s", ", ".join(f"{name}={os.environ.get(name, 'unset')}" for name in LOGGED))
    if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
        log.warning(
            "CUDA_DEVICE_MAX_CONNECTIONS=1 helps parallel.sequence_chunks, and hinders the overlap of "
            "sharding. Time `pretrain bench` with it and without."
        )


def why_graphs_are_unsafe() -> str | None:
    """The setting, if any, under which a job on several GPUs must not replay collectives."""
    if _is_off("NCCL_GRAPH_MIXING_SUPPORT"):
        return "NCCL_GRAPH_MIXING_SUPPORT=0 forbids a step's all-reduce beside its graph; unset it to replay"
    return None


def _choose_segments(device: torch.device) -> None:
    """NCCL must not register a graph's buffers that lie in expandable segments, so at most one of the two
    is on. Megatron-LM demands the same."""
    allocator = ",".join(os.environ.get(name, "") for name in ALLOCATOR_VARIABLES).strip(",")
    user_registers = "NCCL_GRAPH_REGISTER" in os.environ and not _is_off("NCCL_GRAPH_REGISTER")

    if allocator:
        expandable = "expandable_segments:True" in allocator.replace(" ", "")
    elif user_registers or not torch.version.cuda:
        expandable = False
    else:
        expandable = _try_expandable_segments(device)

    if expandable:
        if user_registers:
            log.warning("Setting NCCL_GRAPH_REGISTER=0, since NCCL cannot register expandable segments.")
        os.environ["NCCL_GRAPH_REGISTER"] = "0"


def _try_expandable_segments(device: torch.device) -> bool:
    """Buckets are freed and allocated again all the time, which fragments segments of a fixed size."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        torch.empty(1, device=device)
    except RuntimeError:  # a driver without virtual memory management
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        return False
    return True


def _is_off(variable: str) -> bool:
    return os.environ.get(variable, "").strip() == "0"
