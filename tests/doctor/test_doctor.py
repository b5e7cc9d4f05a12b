"""Each check, with a fault planted on one of several nodes. The nodes are ranks with names of their own."""

import fcntl
import functools
import json
import os
import resource
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pretrain.doctor.kernels import SKIPPED
from pretrain.doctor.machine import kernels as check_kernels
from pretrain.doctor.report import examine
from pretrain.doctor.runner import CheckRunner
from pretrain.doctor.speed import WITHIN, _Links
from pretrain.sharding.ordering import Meeting, find_stall
from tests.support import replay
from tests.support.ranks import run_cli
from tests.support.runs import call, told_once


def become_a_node(faults):
    """Runs in each rank. `faults` maps a rank to the functions that plant them."""
    from pretrain.doctor import kernels, machine, speed

    rank = int(os.environ["RANK"])
    os.environ.update(SLURMD_NODENAME=f"n{rank}", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    every_check = kernels.checks
    kernels.checks = lambda device: (each for each in every_check(device) if "swiglu_forward," in each[0])
    speed.measured_flops = lambda device, dtype: 1e11  # the real one is timed alone
    machine.INFINIBAND = Path(f"infiniband-{rank}")
    for plant in faults.get(rank, ()):
        plant()


def findings(ranks, faults, *words):
    """For each failed check, its (node, problem) pairs; and the whole report."""
    result = run_cli(
        "doctor", "--json", *words, ranks=ranks, prepare=functools.partial(become_a_node, faults)
    )
    report = json.loads(result.stdout)
    assert result.status == (not report["passed"]) and "Traceback" not in result.stderr, result.stderr
    assert all(found["advice"] for check in report["checks"] for found in check["problems"])
    assert not list(Path().glob(".doctor-*"))
    failed = [check for check in report["checks"] if not check["passed"]]
    return {c["name"]: [(found["node"], found["problem"]) for found in c["problems"]] for c in failed}, report


def matches(found, wanted):
    """Exactly these checks fail, on exactly these nodes, with these words."""
    assert found.keys() == wanted.keys(), found
    for name, problems in wanted.items():
        assert len(found[name]) == len(problems), found[name]
        for (node, problem), (wanted_node, words) in zip(found[name], problems, strict=True):
            assert node == wanted_node and words in problem, found[name]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_this_machine_passes():
    result = run_cli("doctor")
    assert result.status == 0, result
    verdicts = [line.partition(":")[0].split(None, 1) for line in result.stdout.splitlines()]
    assert [name for verdict, name in verdicts if verdict != "ok"] == ["collectives"] and len(verdicts) == 7
    assert "TFLOP/s" in result.stdout and not list(Path().iterdir())


def slow_products():
    from pretrain.doctor import speed

    speed.measured_flops = lambda device, dtype: 1e10


def slow_link():
    from pretrain.comm.group import Group

    exchange = Group.exchange
    Group.exchange = lambda *arguments: time.sleep(0.25) or exchange(*arguments)


def wrong_kernel():
    from pretrain.kernels.backends.cpu import KERNELS

    sound = KERNELS["swiglu_forward"]
    KERNELS["swiglu_forward"] = lambda joined: sound(joined) * (1.001 if joined.itemsize == 4 else 1)


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))


def local_locks():
    fcntl.flock = fcntl.lockf = lambda *arguments: None


def test_slow_wrong_and_limited_nodes_are_named():
    faults = {1: [slow_link, few_files, local_locks], 2: [slow_products, wrong_kernel]}
    found, report = findings(3, faults)
    wanted = {
        "limits": [("n1", "200 files")],
        "file system": [("n1", "got a lock")],
        "matrix speed": [("n2", "0.01 TFLOP/s, and the others 0.1")],
        "collectives": [("n1", "GB/s to other nodes")],
        "kernels": [("n2", "swiglu_forward, torch.float32: an error of")],
    }
    matches(found, wanted)
    assert report["bad_nodes"] == ["n1", "n2"]


@pytest.mark.parametrize("size", [2, 4, 6, 8, 10])
def test_gpus_that_are_bridged_in_pairs_all_reach_the_bridges_speed(size):
    """As PCIe cards with NVLink are. A rank that never met its neighbour would be named as slow."""
    met = []
    for rank in range(size):
        links = _Links(None)
        links.world, links.peers = SimpleNamespace(rank=rank), {WITHIN: list(range(size))}
        links.sent = links.received = None
        links.group = SimpleNamespace(exchange=lambda sends, receives: sends[0][0])
        met.append(partners := [])
        links._speed = lambda start, own=partners, rank=rank: own.append(start()) or (start() == rank ^ 1)
        assert links.pairs(WITHIN) == {WITHIN: True}
    queues = [[[Meeting("", tuple(sorted((a, b))))] for b in partners] for a, partners in enumerate(met)]
    assert find_stall(queues) is None


def test_the_time_limit_is_for_each_kernel_and_not_for_compiling_them_all(monkeypatch):
    faults = [*10 * [None], SKIPPED, "It is wrong."]
    checks = [(f"kernel {at}", lambda x=x: time.sleep(0.1) or [x]) for at, x in enumerate(faults)]
    monkeypatch.setattr("pretrain.doctor.kernels.checks", lambda device: iter(checks))
    runner = CheckRunner(1)
    runner.device = torch.device("cpu")
    check_kernels(runner)
    assert runner.values == {0: {"checked": 11, "skipped": 1}}
    assert [found.problem for found in runner.problems] == ["kernel 11: It is wrong."]


def other_torch():
    torch.__version__ = "2.11.0"


def no_gpu():
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ["SLURM_GPUS_ON_NODE"] = "8"


def unusable_driver():
    from pretrain.doctor import machine

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.pop("SLURM_JOB_ID", None)
    machine.DRIVER = Path("driver")
    machine.DRIVER.write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  470.57.02  Tue Jul 13 2021")


def absent_interfaces():
    os.environ.update(GLOO_SOCKET_IFNAME="absent0", NCCL_SOCKET_IFNAME="=l")


def stale_reads():
    from pretrain.doctor import files

    files.CACHED_S = 1
    read = Path.read_text
    Path.read_text = lambda path, **more: "old" if path.name == "shared" else read(path, **more)


@pytest.mark.skipif(Path("/dev/nvidia0").exists(), reason="it plants a node without a GPU")
def test_odd_software_interfaces_and_stale_renames_are_named():
    found, report = findings(
        4, {1: [other_torch, stale_reads], 2: [no_gpu], 3: [absent_interfaces, unusable_driver]}
    )
    wanted = {
        "versions": [("n1", "torch is 2.11.0 here"), ("n2", "sees none"), ("n3", "driver, 470.57.02")],
        "interfaces": [("n3", "GLOO_SOCKET_IFNAME=absent0"), ("n3", "NCCL_SOCKET_IFNAME==l")],
        "file system": [("n1", "reads the old file")],
    }
    matches(found, wanted)
    assert [check["name"] for check in report["checks"] if check["skipped"]] == ["collectives"]


def own_host(interface, state):
    rank = os.environ["RANK"]
    socket.gethostname, os.environ["GLOO_SOCKET_IFNAME"] = lambda: f"host{rank}", interface
    port = Path(f"infiniband-{rank}/mlx5_0/ports/1")
    port.mkdir(parents=True)
    (port / "state").write_text(state)
    (port / "rate").write_text("400 Gb/sec (4X NDR)\n")
    limit = resource.getrlimit
    locked = 65536 if "DOWN" in state else resource.RLIM_INFINITY
    resource.getrlimit = lambda kind: (locked, locked) if kind == resource.RLIMIT_MEMLOCK else limit(kind)


def late_clock():
    now = time.time
    time.time = lambda: now() - 100


def own_disk():
    read = Path.read_text
    Path.read_text = lambda path, **more: read(path / "absent" if path.name == "shared" else path, **more)


def test_a_node_that_is_cut_off_is_named():
    sound = functools.partial(own_host, "", "4: ACTIVE\n")
    cut_off = functools.partial(own_host, "lo", "1: DOWN\n")
    found, _ = findings(2, {0: [sound, late_clock], 1: [cut_off, own_disk]})
    wanted = {
        "limits": [("n1", "64 KiB")],
        "interfaces": [("n1", "=lo"), ("n1", "carry 0 Gb/s")],
        "file system": [("n0", "by -100 s"), ("n1", "does not see")],
    }
    matches(found, wanted)


def wrong_sum():
    from pretrain.comm.group import Group, Pending

    def all_reduce(group, tensor):
        sound(group, tensor).wait()
        tensor[-1] += 1
        return Pending()

    sound, Group.all_reduce = Group.all_reduce, all_reduce


def test_a_node_that_gets_a_wrong_sum_is_named():
    matches(findings(2, {1: [wrong_sum]})[0], {"collectives": [("n1", "wrong sum")]})


def lose_a_replayed_all_reduce():
    """Its result is right in the first replay only."""
    from pretrain.comm.group import Group

    replay.install()
    capture, launch = replay.Recorder.capture, Group.launch
    replays = []

    def lossy_launch(group, operation):
        if len(replays) > 1 and operation.kind == "all_reduce" and operation.outputs[0].numel() > 1:
            elsewhere = [operation.outputs[0].clone()]
            operation = operation._replace(inputs=elsewhere, outputs=elsewhere)
        return launch(group, operation)

    def counted_capture(recorder, work):
        sound = capture(recorder, work)
        return lambda: replays.append(None) or sound()

    Group.launch, replay.Recorder.capture = lossy_launch, counted_capture


def test_a_node_whose_replayed_collectives_are_wrong_is_named():
    faults = {rank: [replay.install] for rank in range(4)} | {2: [lose_a_replayed_all_reduce]}
    found, report = findings(4, faults)
    matches(found, {"collectives": [("n2", "was replayed, the all-reduce gave it a wrong result")]})
    [collectives] = [check for check in report["checks"] if check["name"] == "collectives"]
    assert [rank["graph replays"] for rank in collectives["ranks"]] == [3, 3, 3, 3]


def hang_in_replays():
    replay.install()
    replay.Recorder.capture = lambda recorder, work: lambda: time.sleep(1000)


@pytest.mark.slow
def test_replays_that_hang_are_found_within_the_time_limit():
    found, report = findings(2, {0: [hang_in_replays], 1: [hang_in_replays]}, "--timeout=3")
    matches(found, {"collectives": [("n0", "did not end within 3 s"), ("n1", "did not end within 3 s")]})
    [collectives] = [check for check in report["checks"] if check["name"] == "collectives"]
    assert "train.graph=false" in collectives["problems"][0]["advice"]


def cannot_join():
    from pretrain.comm import world

    def fail(*arguments):
        raise RuntimeError("Its adapter is gone.")

    world.placed_rank = fail


@pytest.mark.slow
def test_the_nodes_that_only_wait_for_a_bad_one_are_not_named():
    matches(findings(2, {1: [cannot_join]}, "--timeout=3")[0], {"collectives": [("n1", "adapter is gone")]})


def test_a_node_that_has_lost_a_gpu_fails_the_first_check(monkeypatch):
    given = {"SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "0,1", "LOCAL_WORLD_SIZE": "2"}
    monkeypatch.setattr(os, "environ", given | {"RANK": "0", "WORLD_SIZE": "1"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    (found,) = next(examine(CheckRunner(10), Path()))["problems"]
    assert "sees only 1" in found["problem"]


def test_the_store_may_open_more_sockets_than_the_soft_limit(monkeypatch):
    limits, seen = resource.getrlimit(resource.RLIMIT_NOFILE), []

    def store(*arguments, **options):
        seen.append(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        return torch.distributed.HashStore()

    monkeypatch.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "2048"})
    monkeypatch.setattr(torch.distributed, "TCPStore", store)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1] - 1, limits[1]))
    try:
        CheckRunner(10)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert seen == [limits[1]]


def impatient():
    from pretrain.doctor import runner as runner

    runner.GRACE_S = 1


@pytest.mark.slow
def test_a_node_that_never_comes_is_named_by_slurm(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho n0; echo n1")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_STEP_NODELIST", "n[0-1]")
    found, _ = findings(2, {0: [impatient], 1: [sys.exit]}, "--timeout=3")
    matches(found, {"versions": [("n1", "No answer")]})


def hang():
    from pretrain.doctor import speed

    speed.measured_flops = lambda device, dtype: time.sleep(1000)


def die():
    from pretrain.doctor import speed

    speed.measured_flops = lambda device, dtype: os._exit(0)


@pytest.mark.slow
def test_a_node_that_hangs_or_dies_is_named_within_the_time_limit():
    found, report = findings(3, {1: [hang], 2: [die]}, "--timeout=3")
    matches(found, {"matrix speed": [("n1", "did not end within 3 s"), ("n2", "No answer")]})
    assert [check["name"] for check in report["checks"] if check["skipped"]] == ["collectives", "kernels"]


@pytest.mark.parametrize(
    ("word", "hint"), [("--dir=absent", "not a folder"), ("--timeout=nan", "--timeout 900")]
)
def test_refusals(word, hint):
    assert hint in told_once(call("doctor", word, status=2))
