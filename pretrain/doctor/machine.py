"""A node's software, kernels, network interfaces and limits."""

import importlib.metadata
import os
import platform
import re
import resource
import socket
import time
from pathlib import Path

import torch

from pretrain.comm.environment import local_rank, local_size
from pretrain.comm.world import own_device
from pretrain.doctor import kernels as every_kernel
from pretrain.doctor.runner import EXCLUDE, CheckRunner, Values, report_outliers

DRIVER = Path("/proc/driver/nvidia/version")
INFINIBAND = Path("/sys/class/infiniband")
FILES_A_RANK = 3
OTHER_FILES = 256  # the store's two sockets and gloo's; maps of data, and libraries
_SAME_SOFTWARE = "Give every node the same environment or container."


def versions(runner: CheckRunner) -> None:
    def look() -> Values:
        runner.device = device = own_device(local_rank(), local_size())
        installed = {"python": platform.python_version(), "torch": str(torch.__version__)}
        installed |= {name: _installed(name) for name in ("pretrain", "triton")}
        driver = re.search(r"\d+\.\d+(\.\d+)?", DRIVER.read_text()) if DRIVER.exists() else None
        if device.type == "cuda":
            installed["gpu"], installed["nccl"] = torch.cuda.get_device_name(device), _nccl()
            installed["runtime"] = torch.version.cuda or f"ROCm {torch.version.hip}"
            installed["driver"] = driver[0] if driver else "unknown"
        elif driver and "SLURM_JOB_ID" not in os.environ and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            runner.report(
                f"There is an NVIDIA driver, {driver[0]}, and torch {torch.__version__} sees no GPU.",
                "Install a CUDA build of torch that this driver can run, or a newer driver.",
            )
        return installed | {"device": device.type}

    runner.run_on_all_ranks(look)
    for key in ("pretrain", "python", "torch", "triton", "runtime", "nccl"):
        report_outliers(runner, key, _SAME_SOFTWARE)
    for key in ("device", "gpu", "driver"):
        report_outliers(runner, key, EXCLUDE)


def _installed(package: str) -> str:
    return next(
        (distribution.version for distribution in importlib.metadata.distributions(name=package)), "absent"
    )


def _nccl() -> str:
    return ".".join(map(str, torch.cuda.nccl.version()))


def kernels(runner: CheckRunner) -> None:
    """In rounds: a GPU compiles about 800 binaries, which together may outlast the time limit."""
    checks = every_kernel.checks(runner.device) if runner.device else iter(())
    counts = {"checked": 0, "skipped": 0}

    def look() -> Values | None:
        until = time.monotonic() + runner.timeout / 10
        for title, check in checks:
            fault = every_kernel.outcome(check)
            counts["skipped" if fault == every_kernel.SKIPPED else "checked"] += 1
            if fault and fault != every_kernel.SKIPPED:
                runner.report(
                    f"{title}: {fault}",
                    f"If every node fails this, use train.kernels=reference. If not: {EXCLUDE}",
                )
            if time.monotonic() > until:
                return counts | {"more": True}
        return counts if runner.device else None

    advice = "The kernels need a C++ compiler, and on GPUs Triton. Without them training is slower."
    while True:
        more = [values.pop("more", False) for values in runner.run_on_all_ranks(look, advice).values()]
        if not runner.broadcast(any(more)):
            return


def interfaces(runner: CheckRunner) -> None:
    def look() -> Values:
        names = sorted(name for _, name in socket.if_nameindex())
        gloo, nccl = (os.environ.get(f"{library}_SOCKET_IFNAME", "") for library in ("GLOO", "NCCL"))
        advice = f"Choose from: {', '.join(names)}."
        if gloo and not set(gloo.split(",")) <= set(names):
            runner.report(f"GLOO_SOCKET_IFNAME={gloo} names an interface that is not here.", advice)
        if nccl and not any(_nccl_takes(name, nccl) for name in names):
            runner.report(f"NCCL_SOCKET_IFNAME={nccl} matches no interface.", advice)
        rates = [
            float((port / "rate").read_text().split()[0])  # such as "400 Gb/sec (4X NDR)"
            for port in INFINIBAND.glob("*/ports/*")
            if "ACTIVE" in (port / "state").read_text()
        ]
        return {"host": socket.gethostname(), "gloo": gloo or "auto", "infiniband Gb/s": sum(rates)}

    by_rank = {rank: values for rank, values in runner.run_on_all_ranks(look).items() if values}
    hosts = {values["host"] for values in by_rank.values()}
    for rank, values in by_rank.items():
        if len(hosts) > 1 and values["gloo"] == "lo":
            runner.report(
                "GLOO_SOCKET_IFNAME=lo is an interface that no other node can reach.",
                "Unset it, or name a real interface.",
                rank,
            )
        if (rate := values["infiniband Gb/s"]) < (
            best := max(v["infiniband Gb/s"] for v in by_rank.values())
        ):
            problem = f"Its active InfiniBand ports carry {rate:g} Gb/s, and another node's {best:g}."
            runner.report(problem, f"`ibstat` shows the port. {EXCLUDE}", rank)


def _nccl_takes(name: str, setting: str) -> bool:
    """A list of prefixes. `^` negates it, and `=` asks for whole names."""
    negated = setting.startswith("^")
    listed = setting.removeprefix("^")
    entries = listed.removeprefix("=").split(",")
    return negated != (name in entries if listed.startswith("=") else name.startswith(tuple(entries)))


def limits(runner: CheckRunner) -> None:
    def look() -> Values:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        needed = FILES_A_RANK * runner.size + OTHER_FILES
        locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        passed_on = "SLURM passes on the login shell's limits, unless PropagateResourceLimits says otherwise."
        if files != resource.RLIM_INFINITY and files < needed:
            runner.report(
                f"A rank may open {files} files, and a job of {runner.size} needs {needed}.",
                f"Have the hard limit raised (`ulimit -Hn`). {passed_on}",
            )
        if locked != resource.RLIM_INFINITY and any(INFINIBAND.glob("*")):
            runner.report(
                f"A rank may lock {locked // 1024:,} KiB, and InfiniBand locks every buffer.",
                f"Put `ulimit -l unlimited` in slurm.setup. {passed_on}",
            )
        shown = {"open files": files, "locked bytes": locked}
        return {name: "unlimited" if most == resource.RLIM_INFINITY else most for name, most in shown.items()}

    runner.run_on_all_ranks(look)
