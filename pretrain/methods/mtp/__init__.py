"""Multi-token prediction (DeepSeek-V3, arXiv 2412.19437): one more block predicts the token after next."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pretrain.arch.ends import EmbeddingSpec, HeadSpec
from pretrain.arch.layer import RankSizes, Statistic, means, stream_norm
from pretrain.arch.method import EMBEDDING, BatchField, Method
from pretrain.arch.specs import TensorSpec, tensor
from pretrain.config import Config
from pretrain.registry import METHODS


@METHODS.register("mtp")
class MultiTokenPrediction(Method):
    name = switch = "mtp"
    wrapper = "pretrain.methods.mtp.module:MultiTokenBlock"
    extra_blocks = 1

    def is_on(self) -> bool:
        return self.model.mtp

    def wraps(self, layer: int) -> bool:
        return layer == self.model.layers

    def tensors(self, layer: int) -> list[TensorSpec]:
        model = self.model
        norms = ("embedding_norm", "hidden_norm", "final_norm")
        specs = [spec for name in norms for spec in stream_norm(model, name)]
        return (
            [*specs, tensor("join", "matrix", out=model.dim, dim=2 * model.dim)] if self.wraps(layer) else []
        )

    def borrowed_tensors(self, layer: int) -> list[TensorSpec]:
        ends = (*EmbeddingSpec(self.model, EMBEDDING).tensors(), *HeadSpec(self.model, layer).tensors())
        tables = {spec.name: spec for spec in ends if not spec.is_vector}
        return list(tables.values()) if self.wraps(layer) else []

    def flops_per_token(self, layer: int) -> int:
        return super().flops_per_token(layer) + 6 * self.model.vocabulary * self.model.dim * self.wraps(layer)

    def saved_per_token(self, layer: int, sizes: RankSizes) -> float:
        """The inputs of its three norms and of the join, and the gradient that the head makes in forward."""
        return (5 * sizes.residual + self.model.dim) * sizes.itemsize * self.wraps(layer)

    def statistics(self, layer: int) -> dict[str, Statistic]:
        return {"mtp": Statistic(2, means("loss"))} if self.wraps(layer) else {}

    def batch_fields(
        self, tokens: np.ndarray, targets: np.ndarray, document_starts: np.ndarray | None
    ) -> dict[str, BatchField]:
        """The next position's token and target. A target in another document is not scored."""
        later = targets[:, 1:]
        if document_starts is not None:
            later = np.where(np.diff(document_starts) == 0, later, -1)
        later = np.pad(later, ((0, 0), (0, 1)), constant_values=-1)
        return {"mtp_tokens": BatchField(tokens[:, 1:], 0), "mtp_targets": BatchField(later, -1)}

    def conflicts(self, config: Config) -> Iterator[str]:
        elastic = self.model.elastic
        if elastic.depth or elastic.width or elastic.sparsity:
            yield "model.mtp adds a block that model.elastic would always bypass. Use model.mtp=false."

    def after_training(self) -> dict[str, Any]:
        return {"model.mtp": False}
