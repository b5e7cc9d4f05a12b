"""The job's ranks: joining them, and forming groups of them."""

import atexit
import itertools
import os
import socket
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pretrain.comm import environment, gloo, gpu_settings
from pretrain.comm.group import Group
from pretrain.comm.placement import placed_rank
from pretrain.comm.store import open_store
from pretrain.comm.timer import PhaseTimer
from pretrain.console import log
from pretrain.errors import BadHost, MachineFault, UserError


class World:
    def __init__(
        self,
        rank: int,
        size: int,
        device: torch.device,
        local_rank: int = 0,
        local_size: int = 1,
        store: Any = None,
        timeout_s: float = 1800,
    ) -> None:
        """With more than one rank, torch's default process group must exist: see `join`."""
        self.rank = rank
        self.size = size
        self.device = device
        self.local_rank = local_rank
        self.local_size = local_size
        self.store = store
        self.timer = PhaseTimer(device)
        self.make_group: Callable[..., Group] = Group  # the strict communicator takes this place
        self._timeout = timedelta(seconds=timeout_s)
        self._handles: dict[tuple[int, ...], Any] = {}  # by members; a placeholder for those of others
        self._releases: list[weakref.WeakMethod] = []
        self._members: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._connected: set[tuple[int, ...]] = set()
        self._tags = itertools.count(1)
        self._host_handle = None  # torch's default group
        if size > 1 and dist.get_backend() == "nccl":
            self._host_handle = gloo.lazy_group(self._timeout)
        self.host = self.side_group()

    @staticmethod
    def alone() -> "World":
        return World(0, 1, own_device(environment.local_rank(), 1))

    @staticmethod
    def join(timeout_s: float = 1800) -> "World":
        rank = environment.launched_rank()
        size = environment.launched_size()
        local_rank = environment.local_rank()
        local_size = environment.local_size()
        device = own_device(local_rank, local_size)
        _share_threads(local_size)
        if size == 1:
            return World(0, 1, device)
        timeout = timedelta(seconds=timeout_s)
        server = open_store(timeout, size)
        # torchrun's store outlives a restart, and would hand out the dead ranks' ports.
        store = dist.PrefixStore(f"start-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", server)
        if size > local_size:
            gloo.choose_interface(store, environment.meeting_point()[0])
        if device.type == "cuda":
            gpu_settings.apply(device, local_rank)
        rank = placed_rank(store, rank, size, local_size)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        return World(rank, size, device, local_rank, local_size, store, timeout_s)

    def before_leaving(self, release: Callable[[], None]) -> None:
        """Call this method, if its object still lives, before the groups are destroyed in any way."""
        self._releases.append(weakref.WeakMethod(release))
        if len(self._releases) == 1:
            atexit.register(_release_all, self._releases)

    def leave(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        _release_all(self._releases)
        if self.size > 1 and dist.is_initialized():
            dist.destroy_process_group()

    def side_group(self) -> Group:
        """All ranks' hosts, for one thread. Only `host` may send anything but JSON."""
        return Group(range(self.size), self.rank, self._host_handle, "host", tag=next(self._tags))

    def group(self, purpose: str, partition: list[list[int]], lazy: bool = False) -> Group:
        """This rank's group, out of several disjoint ones. All ranks call it, in the same order.

        Groups with the same members share a communicator, and so a queue. A rank in none of them is alone.
        A `lazy` group must not `exchange`, and costs NCCL nothing unless it is used.
        """
        for members in map(tuple, partition):
            if 1 < len(members) < self.size and members not in self._handles:
                self._handles[members] = dist.new_group(members, self._timeout)
        ranks = tuple(next((ranks for ranks in partition if self.rank in ranks), [self.rank]))
        ranks = self._members.setdefault(ranks, ranks)  # one copy for all buckets
        handle = self._handles.get(ranks)  # for all ranks, torch's default group
        if len(ranks) > 1 and not lazy and ranks not in self._connected:
            self._connected.add(ranks)
            # NCCL wants the whole group in its first call, which a send may not be.
            dist.all_reduce(torch.zeros(1, device=self.device), group=handle)
        return self.make_group(ranks, ranks.index(self.rank), handle, purpose, self.timer)


def _release_all(releases: list[weakref.WeakMethod]) -> None:
    for release in filter(None, [method() for method in releases]):
        release()


def own_device(local_rank: int, local_size: int) -> torch.device:
    if not torch.cuda.is_available():
        if environment.was_given_gpus():
            raise _no_gpu()
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    bound_by_slurm = visible == 1 and "SLURM_LOCALID" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ
    listed = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    if os.environ.get("SLURM_GPUS_ON_NODE") == str(listed) and listed >= local_size > visible:
        host = environment.host_name()
        raise BadHost(f"SLURM gave this job {listed} GPUs on {host}, and torch sees only {visible}.", host)
    if local_size > visible and not bound_by_slurm:
        raise UserError(
            f"{local_size} ranks on this machine need a GPU each, and it has {visible}. "
            f"Use --nproc {visible}, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    if local_size > visible:
        log.warning(
            "SLURM shows each rank only its own GPU, so NCCL may not reach the others ('invalid device "
            "ordinal'). Ask with --gpus-per-node in place of --gpus-per-task, or add --gpu-bind=none."
        )
    device = torch.device("cuda", local_rank % visible)
    torch.cuda.set_device(device)
    return device


def _no_gpu() -> UserError | MachineFault:
    """A build without GPUs fails on every node, and a driver perhaps only on this one."""
    problem = f"SLURM gave this job GPUs on {socket.gethostname()}, and torch {torch.__version__} sees none."
    on_cpus = "To train on CPUs, ask for no GPUs (slurm.gpus_per_node=0)."
    if not (torch.version.cuda or torch.version.hip):
        return UserError(f"{problem} Install a CUDA or ROCm build of torch. {on_cpus}")
    advice = f"Check that `nvidia-smi` works there, with a driver new enough. {on_cpus}"
    return BadHost(f"{problem} {advice}", environment.host_name())


def _share_threads(local_size: int) -> None:
    """Split the cores among this machine's ranks, unless the user has chosen a count."""
    chosen = os.environ.get("OMP_NUM_THREADS")
    torchrun_default = chosen == "1" and "TORCHELASTIC_RUN_ID" in os.environ and local_size > 1
    if local_size > 1 and (not chosen or torchrun_default):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = cores if chosen else min(cores, torch.get_num_threads())  # torch counts physical cores
        torch.set_num_threads(min(cores, environment.own_cpus() or max(1, cores // local_size)))
