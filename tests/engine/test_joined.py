"""Query, key and value take one product, as do gate and up, on weights that are never copied."""

import pytest
import torch

from pretrain.engine.engine import Engine
from tests.support.configs import random_batch, small_config
from tests.support.layouts import layout
from tests.support.ranks import run_ranks

PRODUCTS = {"matmul", "matmul_into_", "grouped_matmul", "grouped_weight_gradient_"}


def products_and_copies(world, changes):
    config = small_config(**{"model.layers": 1, "model.qkv_bias": True, "train.micro_batch": 7} | changes)
    engine = Engine(config, world)
    engine.initialize()
    with torch.profiler.profile() as profiler:
        engine.forward_backward(random_batch(config, 1, engine.rows(7)))
    names = [
        each.name for each in profiler.events() if each.cpu_parent and "_Project" in each.cpu_parent.name
    ]
    # Under tp, a block's last weight gradient runs when its backward ends, and has no parent.
    names += [each.name for each in profiler.events() if not each.cpu_parent and "matmul" in each.name]
    return sum(name.removeprefix("pretrain::") in PRODUCTS for name in names), names.count("aten::cat")


@pytest.mark.parametrize(
    ("ranks", "changes", "linears"),
    [(1, {}, 4), (2, layout(tp=2), 4), (2, layout(shard="parameters") | {"model.moe.experts": 4}, 5)],
)
def test_each_linear_of_a_block_takes_three_products(ranks, changes, linears):
    assert run_ranks(ranks, products_and_copies, changes) == [(3 * linears, 0)] * ranks
