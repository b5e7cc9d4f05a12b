"""Triton versions of the primitives, for NVIDIA and AMD GPUs.

All compute in fp32 and reach past 2**31 elements. None uses autotuning, or atomics whose order matters,
so each repeats bit for bit, and none makes the host wait. Attention and RoPE read the heads of a joined
projection where they lie, and the grouped matmuls and the head follow strides. Any other strided input is
copied: a model gives none. tma.py is a backend of its own, which is tried before this one.
"""

import importlib
import pkgutil

import torch

from pretrain.kernels.registry import Backend

TRITON = Backend()


def load(device: torch.device) -> Backend:
    for module in pkgutil.iter_modules(__path__):
        if module.name != "tma":
            importlib.import_module(f"{__name__}.{module.name}")
    return TRITON
