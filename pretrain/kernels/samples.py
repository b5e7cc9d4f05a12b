"""Makes the small, awkward inputs on which a backend's kernels are checked. Each op lists its own calls."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pretrain.kernels.registry import Call

ALIGNED = 272, 256  # rows and width that span several tiles of each GPU kernel

Sampler = Callable[["Samples"], Iterator[Call]]  # yields (a primitive's name, *its arguments)
_samplers: dict[tuple[str, bool], Sampler] = {}


def samples(*primitives: str, options: bool = False) -> Callable[[Sampler], Sampler]:
    """Declare these primitives' sample calls, or those with the `options` that only some models give."""

    def declare(sampler: Sampler) -> Sampler:
        _samplers.update({(name, options): sampler for name in primitives})
        return sampler

    return declare


class Samples:
    """Calls of each primitive, with every flag. By default the sizes are odd, and some inputs strided.

    Where 16 divides the width, everything is contiguous and aligned instead, as it is in a real model.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, rows: int = 37, width: int = 83) -> None:
        self.device = device
        self.dtype = dtype
        self.rows = rows
        self.width = width
        self.aligned = width % 16 == 0
        self.generator = torch.Generator().manual_seed(0)

    def values(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def sums(self, *shape: int) -> Tensor:
        return self.values(*shape, dtype=torch.float32)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)

    def strided(self, *shape: int) -> Tensor:
        return self.values(*shape) if self.aligned else self.values(*shape[:-1], shape[-1] + 3)[..., 1:-2]

    def calls(self, name: str) -> list[Call]:
        return [call[1:] for call in _samplers[name, False](self) if call[0] == name]

    def calls_with_options(self, name: str) -> list[Call]:
        sampler = _samplers.get((name, True))
        return [call[1:] for call in sampler(self) if call[0] == name] if sampler else []
