"""The most arithmetic that a device can do, which is MFU's denominator."""

import os
import platform
import re
import statistics
import time
from pathlib import Path

import torch

from pretrain.comm.devices import recognise
from pretrain.kernels.choice import has_fast_bf16
from pretrain.kernels.ops.linear import matmul


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
    return named[1] if named else platform.machine()


def measured_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of a square matmul, by our kernel or by torch's, on this process's threads."""
    emulated = dtype == torch.bfloat16 and not has_fast_bf16(device)
    size = 4096 if device.type == "cuda" else 768
    a = (
        torch.linspace(-1, 1, size**2, device=device)
        .view(size, size)
        .to(torch.float32 if emulated else dtype)
    )
    times: list[float] = []
    worked: list[float] = []  # the process's CPU seconds
    while len(times) < 4 or sum(times) < 0.2:
        synchronize(device)
        start = time.perf_counter()
        started_work = time.process_time()
        torch.mm(a, a) if len(times) % 2 else matmul(a, a, None, 1, 0)
        synchronize(device)
        times.append(time.perf_counter() - start)
        worked.append(time.process_time() - started_work)
    seconds = min(times)
    if device.type == "cpu":
        # On a busy machine every matmul also waits for a core. Means, since that clock may be coarse.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        pure_work = min(statistics.fmean(worked[::2]), statistics.fmean(worked[1::2]))
        seconds = min(seconds, pure_work / min(torch.get_num_threads(), cores) or seconds)
    return 2 * size**3 / seconds


def peak_flops(device: torch.device, dtype: torch.dtype, fp8_share: float = 0.0) -> float:
    """One rank's FLOP/s: the data sheet's for a known GPU in bf16, and otherwise measured in about 0.2 s.

    A GPU multiplies the share that is in fp8 twice as fast.
    """
    known = recognise(device_name(device)) if device.type == "cuda" else None
    peak = known.bf16_flops if known and dtype == torch.bfloat16 else measured_flops(device, dtype)
    return peak / (1 - fp8_share / 2) if device.type == "cuda" else peak
