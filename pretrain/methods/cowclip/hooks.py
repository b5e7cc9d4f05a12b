"""Clips the embedding's gradient row by row."""

from torch import Tensor

from pretrain.arch.method import EMBEDDING
from pretrain.arch.specs import TensorSpec
from pretrain.optim.hooks import OptimizerHooks, gradients, weights

LEAST_NORM = 1e-5


class CowClipHooks(OptimizerHooks):
    def concerns(self, spec: TensorSpec) -> bool:
        return spec.kind == "embedding" and "vocab" in spec.axes

    def edit_gradients(self, clip: Tensor) -> None:
        weight, gradient = (self.row_squares(of)["embedding"].sqrt() for of in (weights, gradients))
        counts = self.engine.metrics.total("occurrences", EMBEDDING).unsqueeze(1)
        limit = counts * self.config.optim.cowclip * weight.clamp(min=LEAST_NORM)
        self.scale_rows(
            gradients, {"embedding": (limit / (clip * gradient)).where(clip * gradient > limit, 1)}
        )
