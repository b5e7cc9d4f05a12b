"""nanochat's residual scalars: before each block, x becomes a·x + b·x₀, where x₀ is the embedding."""

from dataclasses import replace

from pretrain.arch.layer import RankSizes
from pretrain.arch.method import Method
from pretrain.arch.specs import TensorSpec, tensor
from pretrain.registry import METHODS


@METHODS.register("residual_scalars")
class ResidualScalars(Method):
    """x₀ travels from unit to unit beside x, and so through a pipeline too."""

    name = switch = "residual_scalars"
    order = 1  # the methods inside it see x alone
    residual_stream = "pretrain.methods.residual_scalars.module:WithEmbedding"
    streams = 2
    identity_values = {"stream": 1.0, "embedding": 0.0}

    def is_on(self) -> bool:
        return self.model.residual_scalars

    def tensors(self, layer: int) -> list[TensorSpec]:
        """a compounds over the layers, so it learns at a hundredth of b's rate."""
        depth = layer / max(1, self.model.layers - 1)
        specs = [
            replace(tensor("stream", "scalar", entry=1), initial=1.15 - 0.1 * depth),
            replace(tensor("embedding", "scalar", entry=1), initial=0.2 - 0.15 * depth, lr_scale=100.0),
        ]
        return specs if layer < self.model.layers else []

    def flops_per_token(self, layer: int) -> int:
        return 0

    def saved_per_token(self, layer: int, sizes: RankSizes) -> float:
        return 2 * sizes.residual * sizes.itemsize
