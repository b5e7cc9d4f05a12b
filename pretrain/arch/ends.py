"""The descriptions of the embedding and of the head."""

import math
from typing import Any

from pretrain.arch.layer import LayerSpec, RankSizes, smaller, stream_norm
from pretrain.arch.specs import TensorSpec, tensor


class EmbeddingSpec(LayerSpec):
    module = "pretrain.model.ends:Embedding"

    def tensors(self) -> list[TensorSpec]:
        model = self.model
        specs = [tensor("embedding", "embedding", vocab=model.vocabulary, dim=model.dim)]
        if model.learned_positions:
            specs.append(tensor("positions", "embedding", entry=model.learned_positions, dim=model.dim))
        return specs

    def flops_per_token(self, seq_len: int) -> int:
        return 0  # a lookup multiplies nothing

    def saved_per_token(self, sizes: RankSizes) -> float:
        return 0

    def tp_collectives(self, sizes: RankSizes) -> tuple[int, int]:
        return 2 if sizes.splits_tokens else 4, 0

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        return {
            "model.dim": min(self.model.dim, 32),
            "model.base_dim": self.model.base_dim
            and math.ceil(min(self.model.dim, 32) / self.model.width_ratio),
            "model.vocab_size": smaller(self.model.vocabulary, 257, tp),
        }


class HeadSpec(LayerSpec):
    module = "pretrain.model.ends:Head"

    def tensors(self) -> list[TensorSpec]:
        model = self.model
        table = "embedding" if model.tie_embeddings else "head"
        kind: Any = table
        return [
            *stream_norm(model, "final_norm"),
            tensor(table, kind, vocab=model.vocabulary, dim=model.dim),
        ]

    def saved_per_token(self, sizes: RankSizes) -> float:
        return (sizes.residual + self.model.dim) * sizes.itemsize

    def tp_collectives(self, sizes: RankSizes) -> tuple[int, int]:
        return 2 if sizes.splits_tokens else 0, 0
