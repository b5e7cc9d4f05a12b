"""The dtypes in which ops compute."""

import torch
from torch import Tensor


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def upcast(x: Tensor) -> Tensor:
    """At least fp32, in which every op computes."""
    return x.to(accumulation_dtype(x.dtype))


def new_tensor(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy, since a primitive may not return a view of its arguments."""
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)
