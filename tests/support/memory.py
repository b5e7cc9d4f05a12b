"""What a rank really allocates and sends in a step: on real tensors, or as one of many ranks on fake ones."""

import contextlib
import gc
import itertools
import time
import weakref
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pretrain.comm.group import Group
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.optim.optimizer import Optimizer
from pretrain.preflight.synthetic import random_batch

AXIS_OF = {"shard": "dp", "replica": "dp"}


def peak_tensor_bytes(work):
    """The most that torch's CPU allocator held at once for `work()`, scratch inside kernels included."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
        gc.collect()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = list(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
    assert held[-1] < max(held) / 200, f"the profiler never saw {held[-1]} bytes freed"
    return max(held)


def freed_by_the_waiter(operation):
    """The same operation, whose wait lasts until gloo's thread has let go of its tensors.

    Whichever thread lets go last frees a tensor, and the profiler sees nothing that gloo's threads free.
    """

    def start(inputs, outputs):
        lent = [tensor.detach() for tensor in inputs + outputs]
        finishes = [operation.start(lent[: len(inputs)], lent[len(inputs) :])]

        def finish():
            finishes.pop()()
            while any(tensor._use_count() > 1 for tensor in lent):
                time.sleep(1e-4)

        return finish

    return operation._replace(start=start)


class StorageMeter(TorchDispatchMode):
    """`peak` is the most bytes in live storages that ops have returned. Fake tensors count too."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak = {}, 0, 0

    def note(self, storage):
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        self.live += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.live)

    def _forget(self, key):
        self.live -= self.sizes.pop(key)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.note(tensor.untyped_storage())
        return result

    @contextlib.contextmanager
    def running(self):
        resize = torch.UntypedStorage.resize_

        def noted_resize(storage, size):
            resize(storage, size)
            self.note(storage)

        with self, mock.patch.object(torch.UntypedStorage, "resize_", noted_resize):
            yield self


def count_sent_bytes(world):
    """Call it before building an engine. The counter then gains each collective's bytes, by axis."""
    sent = Counter()

    class Counting(Group):
        def launch(self, operation):
            size, others = sum(tensor.nbytes for tensor in operation.inputs), self.size - 1
            shares = {"all_gather": others, "reduce_scatter": others / self.size, "exchange": 1}
            shares |= {"all_reduce": 2 * others / self.size, "broadcast": others / self.size}
            if operation.kind == "all_to_all":
                shares["all_to_all"] = 1 - operation.kept_rows / max(1, len(operation.inputs[0]))
            sent[AXIS_OF.get(self.purpose, self.purpose)] += size * shares[operation.kind]
            threaded = (
                operation.kind in ("all_reduce", "all_to_all", "broadcast") and dist.get_backend() == "gloo"
            )
            return super().launch(freed_by_the_waiter(operation) if threaded else operation)

    world.make_group = Counting
    return sent


def train_step(world, config, initialize=True):
    """Build a rank, and take one step with no read by the host."""
    engine = Engine(config, world)
    optimizer = Optimizer(engine)
    if initialize:
        engine.initialize()
    engine.accumulate(random_batch(config, 1, engine.rows(config.train.global_batch)))
    optimizer.step(1e-3, 1.0, 1)


def measured_step(world, config):
    """For `run_ranks`: this rank's peak tensor bytes, and its sent bytes by axis."""
    train_step(world, config)  # the kernels' checks are not part of a step
    gc.collect()
    sent = count_sent_bytes(world)
    return peak_tensor_bytes(lambda: train_step(world, config)), dict(sent)


def measured_steps(world, configs):
    return [measured_step(world, config) for config in configs]


def fake_step(config, world_size, rank=0):
    """The same for one rank of any number, on fake tensors, in this process.

    Fake tensors hold no routing counts, so `parallel.ep` needs a `parallel.expert_buffer` above 0.
    """
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        world = World(rank, world_size, torch.device("cpu"))
        sent = count_sent_bytes(world)
        with FakeTensorMode(), StorageMeter().running() as meter:
            train_step(world, config, initialize=False)
        return meter.peak, dict(sent)
    finally:
        dist.destroy_process_group()
