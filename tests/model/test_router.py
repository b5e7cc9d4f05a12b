import math

import torch

from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from tests.support.configs import random_batch, small_config


def test_sigmoids_that_all_underflow_give_a_finite_loss_and_gradient():
    keys = {"experts": 4, "top_k": 2, "score": "sigmoid", "normalize": True, "router_bias": True}
    config = small_config(**{f"model.moe.{key}": value for key, value in keys.items()})
    config = config.replace({"train.precision": "fp32"})
    for bias in (-40.0, -60.0, -100.0, -1000.0):
        engine = Engine(config, World(0, 1, torch.device("cpu")))
        engine.initialize()
        for piece in engine.pieces():
            if piece.name.endswith("router_bias"):
                piece.data.fill_(bias)
        engine.copy_master_to_params()
        result = engine.forward_backward(random_batch(config, 1, range(config.train.global_batch)))
        assert math.isfinite(result.loss) and math.isfinite(result.grad_norm), bias
