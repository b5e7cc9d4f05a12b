"""`plan`'s exposed communication beside the null GPU's clock. Both are simulated, and neither is a speed.

python -m tests.null_gpu.launch newest -m benchmarks.plan [JOB ...]
"""

import argparse
import os
from unittest import mock

from tests.null_gpu import fast_triton
from tests.null_gpu.planned import planned_and_simulated

LLAMA = "+experiment=llama3_8b"
TENSOR = f"{LLAMA} train.global_batch=2 parallel.tp=8"
PIPELINE = f"{LLAMA} train.global_batch=16 parallel.shard=optimizer parallel.pp=4"
QWEN = "model=qwen3_30b_a3b data.seq_len=4096 train.micro_batch=1 parallel.shard=parameters"

# Ranks, the links' GB/s, and the config.
JOBS = {
    "124M": (8, 360, "+experiment=gpt2_124m train.global_batch=256 train.micro_batch=32"),
    "8B sharded": (8, 360, f"{LLAMA} train.global_batch=8"),
    "8B on slow links": (64, 45, f"{LLAMA} train.global_batch=64"),
    "The same in bf16": (64, 45, f"{LLAMA} train.global_batch=64 parallel.reduce_dtype=bf16"),
    "8B in shard groups": (64, 45, f"{LLAMA} train.global_batch=128 parallel.shard_size=8"),
    "8B with ZeRO-1": (
        64,
        45,
        f"{LLAMA} train.global_batch=128 parallel.shard=optimizer train.recompute=full",
    ),
    "tp": (8, 360, TENSOR),
    "tp in 2 chunks": (8, 360, f"{TENSOR} parallel.sequence_chunks=2"),
    "tp in 4 chunks": (8, 360, f"{TENSOR} parallel.sequence_chunks=4"),
    "tp without sequence": (8, 360, f"{TENSOR} parallel.sequence=false"),
    "tp and data": (32, 360, f"{TENSOR} train.global_batch=8 train.recompute=full"),
    "ring": (4, 360, f"{LLAMA} train.global_batch=1 parallel.cp=4"),
    "Ulysses": (8, 360, f"{LLAMA} train.global_batch=2 parallel.cp=4 parallel.cp_method=ulysses"),
    "1F1B": (8, 45, PIPELINE),
    "zero bubble": (8, 45, f"{PIPELINE} parallel.pp_schedule=zero_bubble"),
    "experts": (16, 360, f"{QWEN} train.global_batch=64 parallel.ep=8"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    os.environ.setdefault("NULL_FAST", "1")
    fast_triton.install()
    print(f"{'Simulated ms':<22}{'step':>8}{'exposed':>10}{'by plan':>10}")
    for name in parser.parse_args().jobs or JOBS:
        ranks, link, overrides = JOBS[name]
        with mock.patch.dict(os.environ, NULL_LINK_GBS=str(link)):
            planned, simulated = planned_and_simulated(overrides.split(), ranks)
        exposed = simulated["step_ms"] - simulated["matmul_ms"]
        print(
            f"{name:<22}{simulated['step_ms']:>8.0f}{exposed:>10.1f}{1e3 * planned['communication']:>10.1f}"
        )
