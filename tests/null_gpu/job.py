"""Training steps of one rank on random tokens, with no run directory, and what each step cost."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import pretrain
from pretrain.data.length import global_batch
from pretrain.engine.engine import Engine
from pretrain.kernels import registry
from pretrain.optim.optimizer import Optimizer
from pretrain.parallel.expert import _Exchange
from pretrain.preflight.synthetic import random_batch, without_data
from tests.null_gpu import counters
from tests.null_gpu.ranks import as_rank


@dataclass
class Step:
    counts: Counter
    peak_allocated: int  # bytes in tensors, by torch's allocator
    peak_used: int  # bytes of the card
    in_plain_torch: set  # the primitives that no kernel took

    @property
    def replayed(self):
        """Whether graphs did all its work: one for forward and backward, and one for the update."""
        return self.counts["replays"] >= 2 and not self.counts["captures"]


class Job:
    """The weights are never drawn, since no value is ever computed."""

    def __init__(self, config, world):
        self.config = config
        self.world = world
        self.engine = Engine(config, world)
        self.engine.copy_master_to_params()
        self.optimizer = Optimizer(self.engine)
        self.steps_done = 0

    def step(self, measure_rms=False):
        self.steps_done += 1
        rows = self.engine.rows(global_batch(self.config, self.steps_done))
        batch = random_batch(self.config, self.steps_done, rows)
        counters.reset_peak()
        torch.cuda.reset_peak_memory_stats()
        in_plain_torch = set()
        with counters.counting() as counts, noting_plain_torch(in_plain_torch):
            self.engine.forward_backward(batch)
            self.optimizer.step(1e-3, 1.0, self.steps_done, measure_rms)
        return Step(counts, torch.cuda.max_memory_allocated(), counters.peak_bytes(), in_plain_torch)

    def warm_up(self):
        """Returns its steps, after which all are alike.

        The first checks the kernels and the second captures. Where the update's check found no room beside
        the graph of forward and backward, the third captures that again.
        """
        steps = [self.step(), self.step()]
        while steps[-1].counts["captures"]:
            assert len(steps) < 5, "graphs are captured again and again"
            steps.append(self.step())
        return steps


def load_config(*overrides):
    """No corpus is read. A model whose vocabulary nothing names gets that of bytes."""
    if not any(override.startswith("data.train=") for override in overrides):
        overrides = ("data.train=builtin:python-docs", *overrides)
    config = pretrain.load_config(*overrides)
    if not config.data.tokenizer:
        config = config.replace({"data.tokenizer": "bytes"})
    return without_data(config)


@contextmanager
def started(*overrides, rank=0, ranks=1):
    """Yields a Job. Its first step is eager, its second captures, and later ones replay."""
    config = load_config(*overrides)
    with as_rank(rank, ranks) as world, even_routing():
        job = Job(config, world)
        try:
            yield job
        finally:
            torch.cuda.synchronize()  # the graphs' memory is freed next
            job.engine.graphs.release()
            vars(job).clear()  # whoever still holds the job holds no device memory


@contextmanager
def noting_plain_torch(names):
    """Adds to the set `names` each primitive that no kernel took."""

    def noting(name, plain):
        def run(*call):
            first = tree_leaves(call)[0]
            if first.is_cuda and first.dtype != torch.float64:  # float64 is a kernel check's reference
                names.add(name)
            return plain(*call)

        return run

    table = {name: noting(name, plain) for name, plain in registry.PLAIN.items()}
    with mock.patch.object(registry, "PLAIN", table):
        yield


@contextmanager
def even_routing():
    """Every read gives 0, so with exact sizes no token would travel. Here the loads read as even instead."""
    read = torch.Tensor.tolist

    def read_even_counts(tensor):
        values = read(tensor)  # the host still waits
        caller = sys._getframe(1)
        if caller.f_code is not _Exchange.__init__.__code__:
            return values
        chunks, both_ways = tensor.shape  # [chunks, to and then from each rank]
        rows = caller.f_back.f_locals["choices"].numel() // (chunks * both_ways // 2)
        return [[rows] * both_ways] * chunks

    with mock.patch.object(torch.Tensor, "tolist", read_even_counts):
        yield
