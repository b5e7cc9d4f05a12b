"""`plan`'s model of a step, at the speeds of the null GPU's clock."""

import os

from pretrain.planner.estimate import Estimate
from pretrain.planner.speeds import Speeds
from pretrain.planner.step_time import StepTime
from tests.null_gpu.job import load_config
from tests.null_gpu.simulate import EAGER_LAUNCH_US, simulate


def clock_speeds():
    """The rules of driver/clock.cpp and nccl.cpp, by which only matmuls and collectives take time."""
    link = float(os.environ.get("NULL_LINK_GBS", 360)) * 1e9
    launch = float(os.environ.get("NULL_LAUNCH_US", EAGER_LAUNCH_US)) / 1e6
    return Speeds(
        flops=float(os.environ.get("NULL_TFLOPS", 480)) * 1e12,
        link_bandwidth=link,
        network_bandwidth=link,
        latency=15e-6,
        launch=launch,
        message_launch=launch,
    )


def planned_and_simulated(overrides, ranks):
    """Rank 0's step: its seconds by phase as `plan` reckons them, and what `make simulate` prints."""
    estimate = Estimate(load_config(*overrides), ranks, "cuda")
    return StepTime(estimate, clock_speeds()).seconds(0), simulate(overrides, ranks)
