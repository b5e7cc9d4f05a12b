"""Primitives for CPUs, in C++ that is compiled for the processor at hand."""

import ctypes
import platform

import torch

from pretrain.kernels.backends.cpu.build import library
from pretrain.kernels.backends.cpu.wrappers import KERNELS
from pretrain.kernels.registry import Kernel


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, which the next step would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_max = -4  # M_TRIM_THRESHOLD and M_MMAP_MAX of malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def load(device: torch.device) -> dict[str, Kernel]:
    keep_freed_memory()
    library()
    return KERNELS
