"""Training steps of one rank on random tokens, with no run directory, and what each step cost."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

import pretrain
from pretrain.data.length import global_batch
from pretrain.engine.engine import Engine
from pretrain.optim.optimizer import Optimizer
from pretrain.parallel.expert import ExpertParallel
from pretrain.run.synthetic import random_batch, without_data
from tests.null_gpu import counters
from tests.null_gpu.ranks import as_rank


@dataclass
class Step:
    counts: Counter
    peak_allocated: int  # bytes in tensors, by torch's allocator
    peak_used: int  # bytes of the card


class Job:
    """The weights are never drawn, since no value is ever computed."""

    def __init__(self, config, world):
        self.config = config
        self.world = world
        self.engine = Engine(config, world)
        self.engine.publish_weights()
        self.optimizer = Optimizer(self.engine)
        self.steps_done = 0

    def step(self, measure_rms=False):
        self.steps_done += 1
        rows = self.engine.rows(global_batch(self.config, self.steps_done))
        batch = random_batch(self.config, self.steps_done, rows)
        counters.reset_peak()
        torch.cuda.reset_peak_memory_stats()
        with counters.counting() as counts:
            self.engine.forward_backward(batch)
            self.optimizer.step(1e-3, 1.0, self.steps_done, measure_rms)
        return Step(counts, torch.cuda.max_memory_allocated(), counters.peak_bytes())


def load_config(*overrides):
    """A preset's own vocabulary stands, so its tokenizer need not be downloaded."""
    given = {override.partition("=")[0] for override in overrides}
    defaults = {"data.train": "builtin:python-docs", "data.tokenizer": "bytes"}
    missing = [f"{key}={value}" for key, value in defaults.items() if key not in given]
    return without_data(pretrain.load_config(*missing, *overrides), set())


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
def even_routing():
    """Every read gives 0, so expert parallelism would send nothing. Here it reads an even split instead."""
    read = torch.Tensor.tolist

    def read_even_counts(tensor):
        values = read(tensor)  # the host still waits
        caller = sys._getframe(1)
        if caller.f_code is not ExpertParallel.dispatch.__code__:
            return values
        ranks = tensor.shape[1]  # [sent or received, rank]
        return 2 * [[len(caller.f_locals["x"]) // ranks] * ranks]

    with mock.patch.object(torch.Tensor, "tolist", read_even_counts):
        yield
