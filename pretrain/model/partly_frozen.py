"""A projection of several matrices, of which only some are frozen."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pretrain.model.projection import Projection


class PartlyFrozen(nn.Module):
    """Answers a `Projection`'s calls with one matmul for each run of frozen or of trained matrices.

    The two kinds lie in different buckets, and only the trained ones take a weight gradient.
    """

    fp8 = None  # each run has its own

    def __init__(self, runs: Sequence[Projection]) -> None:
        super().__init__()
        self.runs = tuple(runs)
        self._registered = nn.ModuleList(runs)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([run(x) for run in self.runs], -1)

    def local(self, x: Tensor) -> Tensor:
        return torch.cat([run.local(x) for run in self.runs], -1)

    def grouped(self, x: Tensor, counts: Tensor) -> Tensor:
        return torch.cat([run.grouped(x, counts) for run in self.runs], -1)
