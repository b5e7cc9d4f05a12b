"""Rank 0's step on the null GPU's clock (driver/clock.cpp). The last line of the output is JSON.

The figures are simulated. They show how communication and launches overlap with the matrix
multiplications, and are no measured speed.
"""

import argparse
import json
import os
import sys
from contextlib import contextmanager
from unittest import mock

import torch

from pretrain.arch.dispatch import chunk_count
from pretrain.errors import UserError
from pretrain.kernels.registry import Kernels
from pretrain.planner.estimate import Estimate
from tests.null_gpu import counters, fast_triton
from tests.null_gpu.counters import GIB, driver
from tests.null_gpu.job import started

EAGER_LAUNCH_US = "30"


def simulate(overrides, ranks):
    launch_us = os.environ.get("NULL_LAUNCH_US", EAGER_LAUNCH_US)
    with started(*overrides, ranks=ranks) as job, timing_triton_matmuls(job.config, ranks):
        warm_up = job.warm_up()
        replayed = warm_up[-1].replayed

        # Beside its graphs, a replayed step makes only a few copies.
        with mock.patch.dict(os.environ, NULL_LAUNCH_US="0" if replayed else launch_us):
            if not replayed:
                job.step()  # the host runs ahead into the next step, so that one must pay too
            start = driver.null_seconds()
            matmul_start = driver.null_matmul_seconds()
            step = job.step()
        seconds = driver.null_seconds() - start
        matmul_seconds = driver.null_matmul_seconds() - matmul_start
    # A replay allocates nothing: it reuses what its capture did.
    peak = max(earlier.peak_allocated for earlier in warm_up[1:])
    return {
        "step_ms": round(1e3 * seconds, 3),
        "matmul_ms": round(1e3 * matmul_seconds, 3),
        "idle": round(1 - matmul_seconds / seconds, 3) if seconds else 0.0,
        "gb_sent": round(step.counts["bytes sent"] / 1e9, 3),
        "launches": step.counts["launches"],
        "syncs": step.counts["syncs"],
        "peak_gib": round(peak / GIB, 2),
        "replayed": replayed,
    }


@contextmanager
def timing_triton_matmuls(config, ranks):
    """The driver sees the sizes of cuBLAS's multiplications, but not of Triton's."""
    # Under even routing a rank's experts get as many rows as it routes. Any more in a buffer are padding.
    tokens = Estimate(config, ranks, "cuda").tokens
    routed_rows = tokens * config.model.moe.top_k * min(config.model.moe.capacity or 1, 1)
    if config.parallel.ep > 1:
        routed_rows /= chunk_count(config, tokens)

    def grouped_flops(rows, weights, counts):
        return 2 * min(len(rows), routed_rows) * weights.numel() / len(counts)

    flops_of = {
        "grouped_matmul": lambda rows, weights, counts, *rest: grouped_flops(rows, weights, counts),
        "grouped_weight_gradient_": lambda weights, grad, rows, counts: grouped_flops(rows, weights, counts),
        "scaled_grouped_matmul_": lambda out, rows, weights, scale, counts, *rest: grouped_flops(
            rows, weights, counts
        ),
        "scaled_grouped_weight_gradient_": lambda weights, grad, rows, scale, counts: grouped_flops(
            rows, weights, counts
        ),
        "symmetric_matmul": lambda left, right, *rest: left.numel() * right.shape[-1],  # half is mirrored
    }
    run = Kernels.run

    def run_timed(kernels, name, call):
        if name in flops_of:
            driver.null_add_matmul(torch.cuda.current_stream().cuda_stream, flops_of[name](*call))
        return run(kernels, name, call)

    with mock.patch.object(Kernels, "run", run_timed):
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()
    if options.ranks < 1:
        parser.error("RANKS must be at least 1, such as RANKS=8.")

    os.environ.setdefault("NULL_FAST", "1")
    fast_triton.install()
    try:
        with counters.counting() as counts:
            result = simulate(options.overrides, options.ranks)
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    except torch.OutOfMemoryError:
        card = torch.cuda.mem_get_info()[1] / GIB
        advice = "`pretrain plan` lists layouts that do, and NULL_GIB=400 simulates a larger card."
        parser.exit(2, f"error: The step does not fit in {card:.1f} GiB. {advice}\n")
    if faults := counters.faults(counts):
        sys.exit(f"error: A real GPU would not run this step: {faults}")
    print(f"Simulated, not measured: a step of rank 0 of {options.ranks}.")
    print(json.dumps(result))


if __name__ == "__main__":
    main()
