"""What a rank takes of its machine: a GPU, and a share of the cores."""

import os
import socket
import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from pretrain.comm import environment, gloo, gpu_settings, world
from pretrain.errors import MachineFault, UserError

TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("variables", "ranks", "threads"),
    [({}, 2, [4]), ({}, 32, [1]), (TORCHRUN, 4, [4]), ({"OMP_NUM_THREADS": "3"}, 2, []), ({}, 1, [])],
)
def test_ranks_share_the_cores_unless_the_user_has_chosen(variables, ranks, threads, monkeypatch):
    chosen = []
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: int(variables.get("OMP_NUM_THREADS", 8)))
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    world._share_threads(ranks)
    assert chosen == threads


def test_each_rank_makes_a_gpu_of_its_own_the_current_one(monkeypatch):
    current, visible = [], 4
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    assert [world.own_device(3, 4)] == current == [torch.device("cuda", 3)]
    with pytest.raises(UserError, match="--nproc 4"):
        world.own_device(0, 8)
    visible, os.environ["SLURM_LOCALID"] = 1, "3"  # srun shows each task only its own
    with mock.patch.object(world, "log") as log:
        assert world.own_device(3, 4) == torch.device("cuda", 0)
    assert "--gpus-per-node" in log.warning.call_args.args[0]


def test_a_job_that_was_given_gpus_never_takes_the_cpu(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_GPUS_ON_NODE": "8", "CUDA_VISIBLE_DEVICES": "0,1"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "hip", None)
    for cuda, kind in (None, UserError), ("13.0", MachineFault):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        with pytest.raises(kind, match=socket.gethostname()):
            world.own_device(0, 8)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert world.own_device(0, 8) == torch.device("cpu")
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_GPUS": "0,1"})  # a batch script under SLURM 20
    assert environment.was_given_gpus()


def test_a_node_that_has_lost_a_gpu_is_blamed_and_not_the_user(monkeypatch):
    given = {"SLURM_GPUS_ON_NODE": "3", "CUDA_VISIBLE_DEVICES": "0,1,2", "SLURMD_NODENAME": "n7"}
    monkeypatch.setattr(os, "environ", given)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(MachineFault, match="sees only 2") as fault:
        world.own_device(0, 3)
    assert fault.value.host == "n7"
    with pytest.raises(UserError):
        world.own_device(0, 4)


def test_the_store_is_served_on_the_first_node_whatever_its_ranks_and_in_a_container(monkeypatch):
    srun = {
        "STEP_NUM_TASKS": "4",
        "STEP_TASKS_PER_NODE": "2(x2)",
        "PROCID": "2",
        "NODEID": "0",
        "LOCALID": "0",
    }
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in srun.items()})
    assert environment.serves_store()
    os.environ.update(SLURM_PROCID="0", SLURM_NODEID="1", RANK="0", WORLD_SIZE="4", LOCAL_RANK="0")  # pyxis
    assert not environment.serves_store() and environment.local_size() == 2
    os.environ["LOCAL_WORLD_SIZE"] = "1"  # torchrun
    assert environment.serves_store()


def test_slurm_is_asked_for_the_first_nodes_address_once_and_not_by_every_rank(monkeypatch):
    srun = {"JOB_NODELIST": "gpu[07-99]", "STEP_NUM_TASKS": "512", "JOB_ID": "5", "STEP_ID": "0"}
    srun |= {"STEP_TASKS_PER_NODE": "8(x64)", "NODEID": "0"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in srun.items()})
    scontrol = mock.Mock(return_value=SimpleNamespace(stdout="NodeName=gpu07 NodeAddr=ib-gpu07 Port=1"))
    monkeypatch.setattr(environment.subprocess, "run", scontrol)
    monkeypatch.setattr(socket, "gethostbyname", {"gpu08": "its address"}.get)
    os.environ.update(environment.first_node_variable(), SLURM_STEP_NODELIST="gpu[07-99]")
    assert environment.meeting_point()[0] == "ib-gpu07"
    os.environ["SLURM_STEP_NODELIST"] = "gpu[08-99]"  # a step without the job's first node
    assert environment.meeting_point()[0] == "its address" and scontrol.call_count == 1


def test_gloo_is_given_the_interface_to_the_store_where_it_would_listen_on_loopback(monkeypatch):
    assert sys.platform != "linux" or gloo._interface_towards("127.0.0.1") == "lo"
    store = torch.distributed.HashStore()
    monkeypatch.setattr(gloo, "_interface_towards", {"10.0.0.1": "ib0"}.get)

    def chosen(node, names, **variables):
        place = {"RANK": str(node), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
        monkeypatch.setattr(os, "environ", place | variables)
        monkeypatch.setattr(socket, "gethostname", lambda: f"n{node}")
        monkeypatch.setattr(socket, "gethostbyname", names.get)
        gloo.choose_interface(store, "n0")
        return os.environ.get("GLOO_SOCKET_IFNAME")

    debian = {"n0": "10.0.0.1", "n1": "127.0.1.1"}
    assert chosen(1, debian) == chosen(0, {"n0": "127.0.1.1"}) == "ib0"
    assert chosen(1, debian, GLOO_SOCKET_IFNAME="eth1") == "eth1"
    assert chosen(1, {"n0": "10.0.0.1", "n1": "10.0.0.2"}) is None
    assert chosen(1, {"n0": "127.0.0.1", "n1": "127.0.1.1"}) is None  # two "nodes" on one machine
    store.delete_key("store-address")
    store.set_timeout(timedelta(seconds=1))
    assert chosen(1, {"n0": "127.0.0.1", "n1": "127.0.1.1"}, LOCAL_RANK="1") is None  # a user's own launcher


@pytest.mark.parametrize(
    ("variables", "works", "settings", "registers"),
    [
        ({}, True, ["True"], "0"),
        ({}, False, ["True", "False"], None),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:512", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}, True, [], None),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, True, [], "0"),
        ({"NCCL_GRAPH_REGISTER": "0"}, True, ["True"], "0"),
        ({"NCCL_GRAPH_REGISTER": "1"}, True, [], "1"),
        ({"NCCL_GRAPH_REGISTER": "1", "PYTORCH_ALLOC_CONF": "expandable_segments: True"}, True, [], "0"),
    ],
)
def test_segments_expand_unless_the_user_or_the_driver_refuses(variables, works, settings, registers):
    with (
        mock.patch.object(os, "environ", dict(variables)),
        mock.patch.object(torch.version, "cuda", "13.0"),
        mock.patch.object(torch._C, "_accelerator_setAllocatorSettings") as setter,
        mock.patch.object(torch, "empty", side_effect=None if works else RuntimeError("not supported")),
        mock.patch.object(gpu_settings, "log") as log,
    ):
        gpu_settings.apply(torch.device("cuda", 3), 3)
        assert (os.environ["LOCAL_RANK"], os.environ.get("NCCL_GRAPH_REGISTER")) == ("3", registers)
    assert [call.args[0] for call in setter.call_args_list] == [
        f"expandable_segments:{on}" for on in settings
    ]
    overridden = variables.get("NCCL_GRAPH_REGISTER", registers) != registers
    assert log.warning.called == ("CUDA_DEVICE_MAX_CONNECTIONS" in variables or overridden)


@pytest.mark.parametrize(
    ("cuda", "variables", "ordered"),
    [("13.0", {}, "1"), ("13.0", {"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, "0"), (None, {}, None)],
)
def test_nccl_keeps_the_hosts_order_across_communicators(cuda, variables, ordered):
    with (
        mock.patch.object(os, "environ", variables | {"PYTORCH_ALLOC_CONF": "expandable_segments:False"}),
        mock.patch.object(torch.version, "cuda", cuda),
    ):
        gpu_settings.apply(torch.device("cuda", 0), 0)
        assert os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == ordered
        assert os.environ["NCCL_GRAPH_MIXING_SUPPORT"] == "1"
