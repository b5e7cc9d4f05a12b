"""What `make gpu-check` runs: its parts and their checks, each with the most important first."""

import importlib.util
import itertools
import re
import subprocess
import sys
from dataclasses import dataclass

from tests.gpu.runner import CHECKOUT, FAILED, MISSED, PASSED, SKIPPED, Check, by_exit_status

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
KERNELS_PER_PROCESS = 6  # importing torch takes about as long as one check
RACE_ORDER = ["124M", "MoE/4", "1B", "8B/4", "135M"]
RACE_GIB = 70  # the shapes were sized for an H100

# A test goes to the part of the first pattern that its name matches, in the patterns' order.
# A test that matches none goes last in "steps".
TEST_ORDER = [
    ("replays", r"default_path_is_replayed\[1-"),
    ("replays", r"resumed_run"),
    ("replays", r"eager_bits_and.*\[(alone|dp|shard|tp-pp)\]"),
    ("replays", r"ruined_capture|default_path_is_replayed"),
    ("replays", r"eager_bits_and"),
    ("layouts", r"layout_trains.*\[(dp|shard|tp|pp|cp|ep)-bf16\]"),
    ("layouts", r"layout_trains.*bf16\]|expert_parallelism"),
    ("layouts", r"layout_trains"),
    ("steps", r"float64_reference\[bf16|fp8_steps|compiled_steps"),
    ("steps", r""),
]


@dataclass
class Part:
    name: str
    about: str
    checks: list[Check]
    jobs: int  # checks that run at once
    share: float  # of the time, before the later parts have had their turn
    shows_output: bool = False  # also where a check passes


def all_parts(machine):
    """`machine` is what machine.py prints."""
    # Each process holds about a GiB of the GPU. A test has up to four ranks, and compiling takes a core.
    kernel_jobs = max(1, min(machine["cores"], int(machine["gib"] // 3), 12))
    test_jobs = max(1, min(machine["cores"] // 3, int(machine["gib"] // 8), 5))
    tests = pytest_checks(collect_tests())
    near = [title for title in machine["kernel_checks"] if "2**31" not in title]
    far = [title for title in machine["kernel_checks"] if "2**31" in title]
    return [
        Part("kernels", "Each kernel against float64", kernel_checks(near), kernel_jobs, 0.15),
        Part("replays", "CUDA graphs against eager steps", tests["replays"], test_jobs, 0.15),
        Part("layouts", "Layouts over NCCL against one process", tests["layouts"], test_jobs, 0.1),
        Part("race", "Speed against torchtitan, both with Muon", race_checks(machine["gib"]), 1, 0.45, True),
        Part("steps", "Whole steps: float64, fp8, repeats, host syncs", tests["steps"], test_jobs, 0.1),
        Part("offsets", "Kernels past 2³¹ elements, which takes 28 GB", kernel_checks(far), 1, 0.05),
    ]


def kernel_checks(titles):
    """bf16 goes first, since GPUs train in it, and there a whole layer, which uses most kernels."""
    titles = sorted(titles, key=lambda title: ("float32" in title, "whole layer" not in title))
    groups = [titles[at : at + KERNELS_PER_PROCESS] for at in range(0, len(titles), KERNELS_PER_PROCESS)]
    return [
        Check("; ".join(group), [sys.executable, "tests/gpu/check.py", *group], judge_kernels)
        for group in groups
    ]


def judge_kernels(status, output):
    if status == 0 and re.search(r"^skipped ", output, re.MULTILINE):
        return SKIPPED
    return by_exit_status(status, output)


def collect_tests():
    """The node ids of the tests that need a GPU, but for the one that repeats the kernel checks."""
    command = [*PYTEST, "--collect-only", "-m", "gpu", "--ignore=tests/gpu/test_kernels.py", "tests/gpu"]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"pytest cannot collect tests/gpu:\n{result.stdout}{result.stderr}")
    return [line for line in result.stdout.splitlines() if line.startswith("tests/gpu/") and "::" in line]


def pytest_checks(node_ids):
    """One check for each test, by the name of its part."""

    def rank(node_id):
        return next(index for index, (_, pattern) in enumerate(TEST_ORDER) if re.search(pattern, node_id))

    by_part = itertools.groupby(sorted(node_ids, key=rank), key=lambda node_id: TEST_ORDER[rank(node_id)][0])
    return {
        part: [Check(node_id.partition("::")[2], [*PYTEST, node_id], judge_test) for node_id in group]
        for part, group in by_part
    }


def judge_test(status, output):
    if status == 0 and not re.search(r"^1 passed", output, re.MULTILINE):
        return SKIPPED
    return by_exit_status(status, output)


def race_checks(gib):
    def judge(status, output):
        if gib < RACE_GIB and "OutOfMemoryError" in output:
            return SKIPPED
        if status or "NOT replayed" in output:
            return FAILED
        return MISSED if "MISSED" in output else PASSED

    checks = [
        Check(shape, [sys.executable, "-m", "benchmarks.gpu", "--quick", shape], judge)
        for shape in RACE_ORDER
    ]
    if not importlib.util.find_spec("torchtitan"):
        for check in checks:
            check.verdict = SKIPPED
            check.output = "torchtitan is not installed: pip install --editable '.[bench]'"
    return checks
