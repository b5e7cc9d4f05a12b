"""Draws the sub-model of each step, and bypasses or narrows the blocks to fit it."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from pretrain.config import Config
from pretrain.model.inputs import Inputs, RoutingLimit
from pretrain.model.parts import Parts
from pretrain.model.randomness import hashed_key


class SubModel(NamedTuple):
    """The part of the model that a step trains."""

    layers: int
    experts: list[int] | None  # None: all
    top_k: int


def draw_sub_model(config: Config, step: int) -> SubModel | None:
    """A function of the seed and the step, so that all ranks agree."""
    model = config.model
    elastic = config.model.elastic
    if not (elastic.depth or elastic.width or elastic.sparsity):
        return None
    generator = np.random.default_rng(hashed_key(config.train.seed, "elastic", step))
    shallow, narrow, sparser = generator.random(3) < (elastic.depth, elastic.width, elastic.sparsity)
    layers = int(generator.integers(-(-model.layers // 2), model.layers)) if shallow else model.layers
    experts = (
        sorted(generator.permutation(model.moe.experts)[: model.moe.experts // 2].tolist())
        if narrow
        else None
    )
    top_k = int(generator.integers(1, model.moe.top_k)) if sparser else model.moe.top_k
    return SubModel(layers, experts, top_k)


class ElasticBlock(nn.Module):
    def __init__(self, block: nn.Module, layer: int, parts: Parts) -> None:
        super().__init__()
        self.block = block
        self.layer = layer
        self.config = parts.config

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        step = inputs.flags.get("elastic_step")
        sub_model = None if step is None else draw_sub_model(self.config, step)
        if sub_model is None:
            return self.block(x, inputs)
        if self.layer >= sub_model.layers:
            return x
        return self.block(x, inputs._replace(routing=RoutingLimit(sub_model.experts, sub_model.top_k)))
