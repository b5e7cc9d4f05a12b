"""Pinned host memory, and copies between it and the device that run beside the compute.

A copy is handled as a collective is: it is started, its buffers are held, and it is waited for.
"""

import itertools
import math
import mmap
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pretrain.comm.devices import GIB
from pretrain.comm.group import Pending
from pretrain.errors import Failure

ALIGNMENT = 64  # elements


def host_zeros(shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Tensors in one block of host memory, which is pinned if `device` is a GPU."""
    sizes = [math.prod(shape) for shape in shapes]
    starts = [0, *itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]
    if device.type == "cuda" and starts[-1]:
        block = _pinned_zeros(starts[-1] * dtype.itemsize, device).view(dtype)
    else:
        block = torch.zeros(starts[-1], dtype=dtype, device="cpu")
    return [
        block[start : start + size].view(shape)
        for start, size, shape in zip(starts, sizes, shapes, strict=False)
    ]


def _pinned_zeros(size: int, device: torch.device) -> Tensor:
    """torch's pinned allocator would round the size up to a power of two, so we pin our own pages."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_DONTFORK)  # Linux would copy pinned pages for each forked child
    array = np.frombuffer(pages, np.uint8)
    runtime = torch.cuda.cudart()
    try:
        with torch.cuda.device(device):
            torch.cuda.check_error(runtime.cudaHostRegister(array.ctypes.data, size, 0))
    except torch.cuda.CudaError as error:
        raise Failure(
            f"Cannot pin {size / GIB:.1f} GiB more host memory for parallel.offload=optimizer: {error}. "
            "`pretrain plan` says how much it needs. Give the job more, or use parallel.offload=none."
        ) from None
    weakref.finalize(array, runtime.cudaHostUnregister, array.ctypes.data).atexit = False
    return torch.from_numpy(array)


class CopyStream:
    """Copies in one direction. A GPU has an engine for each, so two of these run at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Pending:
        """The copies follow all that was launched so far. What is launched after `wait()` follows them.

        The host never blocks. The tensors are held until then, so torch's allocator cannot reuse them early.
        """

        def copy() -> None:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

        if self._stream is None or not targets:
            return Pending(copy)  # a CPU copies as late as a GPU may, so that a missing wait shows
        compute = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(compute)
        with torch.cuda.stream(self._stream):
            copy()
        done = self._stream.record_event()

        def finish(_held: object = (targets, sources)) -> None:
            compute.wait_event(done)

        return Pending(finish)
