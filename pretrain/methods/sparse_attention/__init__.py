"""MoBA (arXiv 2502.13189): each query attends to its own block of keys, and to the best earlier ones."""

import math
from collections.abc import Iterator
from typing import Any

from pretrain.arch.method import Method
from pretrain.config import Config
from pretrain.config.methods import SparseAttentionConfig
from pretrain.registry import METHODS

IS_DENSE = "attention_is_dense"  # a flag: before `start`, and after `until`


@METHODS.register("sparse_attention")
class SparseAttention(Method):
    name = "sparse_attention"
    order = -1
    wrapper = "pretrain.methods.sparse_attention.module:WithSparseAttention"
    switch = "sparse_attention.block"

    def is_on(self) -> bool:
        return self.model.sparse_attention.block > 0

    def is_on_at(self, step: int) -> bool:
        """Before its first step, a model is as it will be in that step."""
        sparse = self.model.sparse_attention
        return sparse.start <= max(step, 1) <= (sparse.until or math.inf)

    def wraps(self, layer: int) -> bool:
        """A layer with a window keeps it."""
        return super().wraps(layer) and self.model.attends(layer) and not self.model.window_of(layer)

    def attention_blocks(self, layer: int) -> tuple[int, int] | None:
        sparse = self.model.sparse_attention
        return (sparse.block, sparse.top_k) if self.wraps(layer) else None

    def step_flags(self, step: int, training: bool) -> dict[str, int]:
        return {IS_DENSE: not self.is_on_at(step)}

    def change_steps(self) -> list[int]:
        sparse = self.model.sparse_attention
        return [sparse.start, (sparse.until or 0) + 1]

    def at_step(self, step: int) -> dict[str, Any]:
        sparse = self.model.sparse_attention
        kept = {"block": sparse.block, "top_k": sparse.top_k} if self.is_on_at(step) else {}
        return {"sparse_attention": SparseAttentionConfig(**kept)}

    def conflicts(self, config: Config) -> Iterator[str]:
        attending = [layer for layer in range(self.model.layers) if self.model.attends(layer)]
        if not attending:
            yield "model.sparse_attention needs an attention layer. Use model.sparse_attention.block=0."
        elif all(map(self.model.window_of, attending)):
            yield (
                "model.sparse_attention is for the layers without a window, and model.window gives one to "
                "all. Use model.window=null or model.sparse_attention.block=0."
            )

    def shrunk(self) -> dict[str, Any]:
        sparse = self.model.sparse_attention
        return {
            "model.sparse_attention.block": min(sparse.block, 5),
            "model.sparse_attention.top_k": min(sparse.top_k, 2),
            "model.sparse_attention.start": min(sparse.start, 2),
            "model.sparse_attention.until": sparse.until and min(sparse.until, 4),
        }

    def without_hard_choices(self) -> dict[str, Any]:
        return {"model.sparse_attention.top_k": 0}
