"""One process plays one rank of a job of any size, with torch's real NCCL process group."""

import gc
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from pretrain.comm import gloo, gpu_settings
from pretrain.comm.group import Group
from pretrain.comm.world import World


class AnsweringStore(dist.Store):
    """Hands out NCCL's unique id, which rank 0 would have stored."""

    def set(self, key, value):
        pass

    def get(self, key):
        return b"\1" * 128

    def add(self, key, value):
        return value

    def check(self, keys):
        return False

    def wait(self, *arguments):
        pass

    def clone(self):
        return self


@contextmanager
def as_rank(rank=0, size=1):
    """Yields its World. The other ranks do not exist: on the host, each agrees with this one."""
    device = torch.device("cuda", 0)
    torch.cuda.set_device(device)
    free_device_memory()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        if size > 1:
            stack.callback(torch._C._accelerator_setAllocatorSettings, "expandable_segments:False")
            gpu_settings.apply(device, 0)
            # Above 128 ranks, torch would wait for ids from several of the others.
            os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(size)
            store = dist.HashStore() if rank == 0 else AnsweringStore()
            dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
            stack.enter_context(mock.patch.object(gloo, "lazy_group", lambda timeout: None))
            stack.enter_context(mock.patch.object(Group, "reduce_json", _own_value))
        world = World(rank, size, device)
        stack.callback(world.leave)
        yield world


def _own_value(group, value, merge, to_all=True):
    return value


def free_device_memory():
    """So that what an earlier job left does not count towards the next one's peak."""
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
