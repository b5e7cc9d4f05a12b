"""ERNIE 5.0's elastic training (arXiv 2602.04705): some steps train a smaller model inside the whole one."""

from collections.abc import Iterator
from typing import Any

from pretrain.arch.method import Method
from pretrain.config import Config
from pretrain.registry import METHODS


@METHODS.register("elastic")
class Elastic(Method):
    name = "elastic"
    wrapper = "pretrain.methods.elastic.module:ElasticBlock"
    order = 2  # a bypassed block takes its tape and its scalars with it
    why_shapes_vary = "model.elastic trains another part of the model at each step"

    def is_on(self) -> bool:
        elastic = self.model.elastic
        return bool(elastic.depth or elastic.width or elastic.sparsity)

    def step_flags(self, step: int, training: bool) -> dict[str, int]:
        return {"elastic_step": step} if training else {}

    def conflicts(self, config: Config) -> Iterator[str]:
        elastic = self.model.elastic
        moe = self.model.moe
        if elastic.width and moe.experts < 2 * moe.top_k:
            yield (
                "model.elastic.width routes within half the experts. "
                f"Use model.moe.experts={2 * moe.top_k} or more, or model.elastic.width=0."
            )
        if elastic.width and moe.groups > 1:
            yield "model.elastic.width would break up model.moe.groups. Use model.elastic.width=0."
        if elastic.sparsity and not (moe.experts and moe.top_k > 1):
            yield (
                "model.elastic.sparsity lowers top_k. "
                "Use model.moe.experts=8 model.moe.top_k=2 or more, or model.elastic.sparsity=0."
            )
        if elastic.depth and self.model.layers < 2:
            yield "model.elastic.depth bypasses layers. Use model.layers=2 or more, or model.elastic.depth=0."

    def without_hard_choices(self) -> dict[str, Any]:
        return {"model.elastic": {"depth": self.model.elastic.depth}}

    def after_training(self) -> dict[str, Any]:
        return {"model.elastic": {}}
