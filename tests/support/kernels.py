"""Ops outside an engine. tests/kernels/conftest.py returns to plain torch after each test."""

import torch

from pretrain import kernels
from pretrain.kernels import registry


def use_kernels(choice, dtype):
    registry._thread.kernels = kernels.choose(choice, torch.device("cpu"), dtype, deterministic=False)
