"""A step with a teacher is one graph, in our kernels, and takes the memory that `plan` says."""

import json

import pytest

from pretrain.planner.estimate import Estimate
from tests.null_gpu.job import started
from tests.null_gpu.test_steps import cublas_work_space, documented_in_plain_torch
from tests.support.plugins import EXAMPLES, place

__all__ = ["place"]

# Llama 3.2 3B's widths, with a table that is padded further than the student's. Only its shape is read.
TEACHER = {
    "model_type": "llama",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 128512,
    "max_position_embeddings": 8192,
}
SPARSE = TEACHER | {"model_type": "mixtral", "num_local_experts": 4, "num_hidden_layers": 2}
STUDENT = "model=llama3_1b model.layers=2 data.seq_len=8192 train.global_batch=4 train.micro_batch=1"


@pytest.mark.parametrize(
    ("teacher", "layout", "ranks", "rank"),
    [
        (TEACHER, "parallel.shard=parameters", 2, 0),
        (TEACHER, "parallel.tp=2 parallel.pp=2", 4, 3),
        (SPARSE, "parallel.ep=2", 2, 0),
    ],
    ids=["sharded", "tp_and_pp", "experts"],
)
def test_a_step_with_a_teacher(tmp_path, caplog, teacher, layout, ranks, rank):
    (tmp_path / "config.json").write_text(json.dumps(teacher))
    words = f"{STUDENT} {layout} train.distill.teacher={tmp_path}".split()
    with started(*words, rank=rank, ranks=ranks) as job:
        planned = Estimate(job.config, ranks, "cuda").memory(job.engine.place.pp)
        steps = job.warm_up()
        work_space = cublas_work_space()

    assert not [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert steps[-1].replayed
    assert steps[-1].counts["syncs"] + steps[-1].counts["event syncs"] == 1
    assert steps[1].counts["kernel: jit _distilled_gradient"]
    assert steps[1].in_plain_torch <= documented_in_plain_torch()
    peak = max(step.peak_allocated for step in steps[1:]) - work_space
    assert sum(planned.values()) - planned["communicators"] == pytest.approx(peak, rel=0.03)


def test_a_plugins_loss_is_replayed_too(place):
    with started("+experiment=tiny", f"plugins={EXAMPLES / 'focal_loss.py'}", "train.loss=focal") as job:
        assert job.warm_up()[-1].replayed
