"""A digest of each tensor that a rank sends or receives in a step, in their order, kept on its device.

Where a step is computed twice, a wrong value shows first in what its rank sent, and on every other rank in
what it received.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

import torch
from torch import Tensor

from pretrain.comm.group import Finish, Group, Operation

ROUNDING = 0.02  # between two runs' gradient norms, where attention's backward sums in any order
BEYOND_DOUBT = 5 * ROUNDING
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Finding(IntEnum):
    SAME = 0
    DIFFERS = 1  # but it may have come from elsewhere
    ORIGIN = 2


class Trace:
    def __init__(self, repeats: bool, device: torch.device) -> None:
        """With kernels that repeat bit for bit a digest is a sum of the bits, and with others a norm."""
        self._is_on = False
        self._repeats = repeats
        self.digests = torch.zeros(0, dtype=torch.int64 if repeats else torch.float64, device=device)
        self._by_length: dict[int, Tensor] = {}  # each keeps its place, since a graph may write to it
        self._is_own: list[bool] = []
        self._fresh: list[Tensor] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._is_on = True
        self._is_own = []
        self._fresh = []
        Group.observer = self._observe
        try:
            yield
        finally:
            self._is_on = False
            Group.observer = None
        if (length := len(self._fresh)) not in self._by_length:
            self._by_length[length] = self.digests.new_empty(length)
        self.digests = self._by_length[length]
        torch.stack(self._fresh, out=self.digests)

    def note(self, tensors: Sequence[Tensor], is_own: bool = True) -> None:
        if self._is_on:
            for tensor in tensors:
                self._is_own.append(is_own)
                self._fresh.append(self._digest(tensor.detach()).to(self.digests.dtype))

    def _digest(self, tensor: Tensor) -> Tensor:
        if self._repeats:
            return tensor.view(_BITS[tensor.itemsize]).sum(dtype=_BITS[tensor.itemsize])
        tensor = tensor if tensor.is_floating_point() and tensor.itemsize > 1 else tensor.float()
        return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))

    def _observe(self, group: Group, operation: Operation) -> Finish | None:
        """Weights are left out, since not every step gathers them. So is the thread that saves."""
        if group.purpose == "host" or (group.purpose == "shard" and operation.kind == "all_gather"):
            return None
        self.note(operation.inputs)
        return lambda: self.note(operation.outputs, is_own=False)

    def compare(self, earlier: Tensor) -> Finding:
        """With the digests of another run of the same step."""
        moved = wrong = self.digests != earlier
        if not self._repeats:
            # Noise decides whether a sum just overflows, so all that is near or beyond that counts as equal.
            now, then = (digest.nan_to_num(1e18).clamp(max=1e18) for digest in (self.digests, earlier))
            distance = (now - then).abs()
            size = now.maximum(then)
            moved = distance > ROUNDING * size
            wrong = distance > BEYOND_DOUBT * size
        if not wrong.any():
            return Finding.SAME
        received = moved.cpu() & ~torch.tensor(self._is_own)
        return Finding.DIFFERS if received[: int(wrong.int().argmax()) + 1].any() else Finding.ORIGIN
