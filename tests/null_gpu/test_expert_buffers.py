"""What an overflow of the experts' buffers does to the graphs and the memory of a GPU."""

from unittest import mock

import torch

from pretrain.engine.metrics import StepMetrics
from tests.null_gpu.job import started

JOB = (
    "model=qwen3_30b_a3b model.layers=1 data.seq_len=4096 train.global_batch=16 train.precision=fp8 "
    "parallel.shard=parameters parallel.ep=8"
)
EVEN_SHARE = 4096


def step_with_load(job, shares):
    """Every read gives 0 here, so the load is put into the step's result."""
    read = StepMetrics.read
    sent = round(shares * EVEN_SHARE)
    with mock.patch.object(StepMetrics, "read", lambda metrics: read(metrics)._replace(most_sent=sent)):
        return job.step()


def test_an_overflow_is_redone_eagerly_and_costs_one_new_capture():
    with started(*JOB.split(), ranks=16) as job:
        before = job.warm_up()[-1]
        overflowing = step_with_load(job, 1.6)
        after = [step_with_load(job, 1.6) for _ in range(4)]
    assert overflowing.counts["syncs"] == 3  # two reads of the metrics, and one of the layer's counts
    assert sum(step.counts["captures"] for step in after) == 2  # the passes, and the update
    assert after[-1].replayed and after[-1].counts["syncs"] == 1
    assert after[-1].counts["bytes sent"] > before.counts["bytes sent"]


def test_buffers_do_not_grow_where_no_memory_is_free():
    with started(*JOB.split(), ranks=16) as job:
        with mock.patch.object(torch.cuda, "mem_get_info", return_value=(0, 0)):
            job.step()
        steps = [step_with_load(job, 1.6) for _ in range(3)]
        assert job.engine.expert_buffers.are_exact
    assert not steps[-1].counts["replays"] and not steps[-1].counts["captures"]
