"""The root mean square of each tensor's weight, gradient and update."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pretrain import kernels
from pretrain.engine.engine import Engine
from pretrain.engine.pieces import Shard

MEASURES = ("weight", "gradient", "update")


class RmsMeter:
    """Does nothing unless enabled. The update is the whole change of the weight, decay included."""

    def __init__(self, engine: Engine, enabled: bool) -> None:
        self._engine = engine
        self._enabled = enabled
        if enabled:
            specs = engine.plan.specs
            device = engine.world.device
            self._squares = torch.zeros(len(specs), len(MEASURES), dtype=torch.float64, device=device)
            self._of = dict(zip(specs, self._squares, strict=True))

    def before_step(self) -> None:
        for shard in self._engine.shards:
            if self._enabled and shard.primary:
                self._of[shard.spec.name][1] = kernels.sum_of_squares(shard.gradient)

    @contextmanager
    def updating(self, shard: Shard) -> Iterator[None]:
        before = shard.master.clone() if self._enabled and shard.primary else None
        yield
        if before is not None:
            self._of[shard.spec.name][0] = kernels.sum_of_squares(before)
            self._of[shard.spec.name][2] = kernels.sum_of_squares(before.sub_(shard.master))

    def read(self) -> dict[str, float]:
        if not self._enabled:
            return {}
        self._engine.everyone.all_reduce(self._squares).wait()
        return {
            f"rms/{spec.name}/{measure}": (total / spec.size) ** 0.5
            for spec, totals in zip(self._engine.plan.specs.values(), self._squares.tolist(), strict=True)
            for measure, total in zip(MEASURES, totals, strict=True)
        }
