"""Rescales the queries and keys of the heads whose logits were too large."""

from collections import Counter

import torch

from pretrain.arch.specs import TensorSpec
from pretrain.optim.hooks import OptimizerHooks, weights


class QkClipHooks(OptimizerHooks):
    """A key head that queries share, or a frozen matrix, stays as it is. The other takes all the factor."""

    def concerns(self, spec: TensorSpec) -> bool:
        if not self.config.model.attends(spec.units[0] - 1):
            return False
        shared = self.config.model.key_heads < self.config.model.heads
        name = spec.name.removesuffix("_bias")
        return name.endswith("attention.query") or (name.endswith("attention.key") and not shared)

    def edit_weights(self) -> None:
        model = self.config.model
        limit = self.config.optim.qk_clip
        matrices = Counter(spec.units for spec in self.specs if spec.kind == "matrix")
        factors = {}
        for spec in self.specs:
            largest = torch.stack(
                [self.engine.metrics.total("logits", unit - 1) for unit in spec.units]
            ).amax(0)
            power = 1 / max(matrices[spec.units], 1)
            by_row = ((limit / largest.clamp(min=limit)) ** power).repeat_interleave(model.head_size)
            factors[spec.name] = by_row.unsqueeze(1) if len(spec.shape) > 1 else by_row
        self.scale_rows(weights, factors)
