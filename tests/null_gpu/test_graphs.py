"""The memory of CUDA graphs, on the device and on the host, with torch's own allocator."""

import pytest
import torch

from pretrain.engine.cuda_recorder import CudaRecorder
from pretrain.engine.engine import Engine
from pretrain.optim.optimizer import Optimizer
from tests.null_gpu import counters
from tests.null_gpu.counters import GIB, counting
from tests.null_gpu.job import load_config, started
from tests.null_gpu.ranks import as_rank

SMALL = ("model=llama3_1b", "model.layers=2", "data.seq_len=4096", "train.micro_batch=4")
UNMAPPED = "bytes unmapped under a running graph"


def test_a_stage_change_waits_for_the_update_before_it_frees_the_graphs():
    stages = "data.stages=[{start: 4, seq_len: 8192}]"
    with started(*SMALL, "train.global_batch=8", stages, "train.micro_batch=1", ranks=2) as job:
        steps = [job.step() for _ in range(6)]
    assert steps[3].counts["cuMemUnmap"] > 0  # the segments are expandable, and the pool was given back
    assert not any(step.counts[UNMAPPED] for step in steps)
    assert steps[5].counts["replays"] == 2


def test_eager_work_gets_the_memory_of_the_graphs_that_make_way_for_it(monkeypatch):
    monkeypatch.setattr(CudaRecorder, "has_room", lambda recorder: False)
    with started(*SMALL, "train.global_batch=4") as job:
        first = job.step()
        for _ in range(3):
            job.step()
        with job.engine.graphs.paused():
            assert counters.used_bytes() < torch.cuda.memory_allocated() + GIB
            eager = job.step()
        assert eager.peak_used < 1.1 * first.peak_used
        assert job.step().counts["replays"] == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_closing_the_graphs_waits_only_where_no_other_rank_can_hold_it_up(ranks):
    with started(*SMALL, "train.global_batch=8", ranks=ranks) as job:
        for _ in range(3):
            job.step()
        with counting() as counts:
            job.engine.graphs.close()
    assert counts["live graphs"] == -2
    assert bool(counts["syncs"]) == (ranks == 1)


def test_a_replica_copies_none_of_its_state_to_the_host_to_check_the_update():
    config = load_config("model=llama3_1b", "model.layers=2", "parallel.shard_size=1")
    config = config.replace({"train.global_batch": 32, "train.micro_batch": 1})
    with as_rank(9, 32) as world, counting() as counts:
        engine = Engine(config, world)
        Optimizer(engine)
        assert engine.graphs.enabled
    assert counts["replays"] == 1
    assert counts["bytes to host"] < 2**20


def test_no_step_copies_the_state_to_the_host():
    with started(*SMALL, "train.global_batch=32", "parallel.shard_size=1", rank=9, ranks=32) as job:
        steps = [job.step() for _ in range(3)]
    assert max(step.counts["bytes to host"] for step in steps) < 2**20
    assert steps[2].counts["replays"] == 2
