"""`plan`'s model of a step against the clock: the same costs must give the same waits."""

import pytest

from pretrain.planner.estimate import Estimate
from pretrain.planner.launches import step_launches
from tests.null_gpu.job import started
from tests.null_gpu.planned import planned_and_simulated

DENSE = "model=llama3_8b model.layers=4 model.vocab_size=32000 data.seq_len=8192 train.micro_batch=1"
SPARSE = "model=qwen3_30b_a3b model.layers=2 model.vocab_size=32000 data.seq_len=4096 train.micro_batch=1"
SHARDED = "parallel.shard=parameters"
TENSOR = f"{DENSE} train.global_batch=1 parallel.tp=8 optim=adamw"
PIPELINE = f"{DENSE} train.global_batch=16 parallel.pp=2 optim=adamw"

# Ranks, the links' GB/s, and the config. benchmarks/plan.py has whole models.
JOBS = {
    "sharded": (16, 45, f"{DENSE} train.global_batch=32 {SHARDED} model.tie_embeddings=true"),
    "no overlap": (8, 360, f"{DENSE} train.global_batch=16 parallel.overlap=false optim=adamw"),
    "replicas": (8, 45, f"{DENSE} train.global_batch=8 parallel.shard_size=1 optim=adamw"),
    "tp": (8, 360, TENSOR),
    "tp in chunks": (8, 360, f"{TENSOR} parallel.sequence_chunks=4 train.recompute=selective"),
    "tp without sequence": (8, 360, f"{TENSOR} parallel.sequence=false"),
    "ring": (4, 360, f"{DENSE} train.global_batch=1 parallel.cp=4 optim=adamw"),
    "Ulysses": (8, 360, f"{DENSE} train.global_batch=2 parallel.cp=4 parallel.cp_method=ulysses optim=adamw"),
    "1F1B": (2, 45, PIPELINE),
    "experts": (16, 360, f"{SPARSE} train.global_batch=32 {SHARDED} parallel.ep=8 optim=adamw"),
}


@pytest.mark.parametrize("name", JOBS)
def test_exposed_communication_is_the_clocks(name, monkeypatch):
    ranks, link, overrides = JOBS[name]
    monkeypatch.setenv("NULL_LINK_GBS", str(link))
    planned, simulated = planned_and_simulated(overrides.split(), ranks)
    exposed_ms = simulated["step_ms"] - simulated["matmul_ms"]
    assert 1e3 * planned["communication"] == pytest.approx(exposed_ms, rel=0.1)


EAGER = {
    "dense": (1, f"{DENSE} train.precision=fp8 train.recompute=full"),
    "tp and a ring": (4, f"{DENSE} parallel.tp=2 parallel.sequence_chunks=4 parallel.cp=2"),
    "latent": (1, f"{DENSE} model.attention=mla model.kv_heads=null model.rope_dim=64"),
    "sparse": (1, SPARSE),
    "experts": (8, f"{SPARSE} parallel.ep=8 train.recompute=selective"),
}


@pytest.mark.parametrize("name", EAGER)
def test_an_eager_step_is_charged_its_launches(name):
    ranks, overrides = EAGER[name]
    words = *overrides.split(), f"train.global_batch={4 * ranks}", "train.graph=false", "optim=adamw"
    with started(*words, ranks=ranks) as job:
        estimate = Estimate(job.config, ranks, "cuda")
        job.step()  # it also checks the kernels
        launches = job.step().counts["launches"]
    assert sum(step_launches(estimate, estimate.ranks[0])) == pytest.approx(launches, rel=0.15)
