"""Tensor parallelism's backward: what runs beside each collective, and that the gradients stay right."""

import gc
import itertools
from unittest import mock

import pytest
import torch

from pretrain.comm.group import Group, Pending
from pretrain.comm.strict import CollectiveChecker
from pretrain.engine.engine import Engine
from pretrain.kernels.ops.linear import Linear
from pretrain.parallel.tensor import TensorParallel
from tests.support.configs import random_batch, small_config
from tests.support.layouts import layout
from tests.support.ranks import run_ranks

TOKENS, DIM, WIDTH = 12, 4, 6


def beside_the_weight_gradients(world):
    """For each setting, the collectives in flight during each of a block's weight gradients."""
    in_flight = []
    seen = []
    multiply = Linear.weight_gradient_

    class Watched(Group):
        def launch(self, operation):
            pending = super().launch(operation)
            if self.purpose != "tp":
                return pending
            in_flight.append(operation.kind)
            return Pending(lambda: (pending.wait(), in_flight.remove(operation.kind)))

    def noted(*arguments):
        seen[-1].append(list(in_flight))
        multiply(*arguments)

    world.make_group = Watched
    with mock.patch.object(Linear, "weight_gradient_", noted):
        for keys in layout(tp=2), layout(tp=2, sequence_chunks=2), layout(tp=2, sequence=False):
            config = small_config(**keys, **{"model.layers": 1, "train.global_batch": 1})
            engine = Engine(config, world)
            seen.append([])
            engine.accumulate(random_batch(config, 1, engine.rows(1)))
    return seen


def test_weight_gradients_run_beside_the_collectives():
    for whole, chunked, no_sequence in run_ranks(2, beside_the_weight_gradients):
        # gate_up's; down's, while the gradient and the input of attention are gathered; qkv's; output's.
        assert whole == [["reduce_scatter"], 2 * ["all_gather"], ["reduce_scatter"], []]
        assert chunked == [2 * collectives for collectives in whole]
        assert no_sequence == [["all_reduce"], ["all_reduce"], [], []]


class Mlp:
    """Two joined column-parallel weights and a row-parallel one, beside the same in plain torch."""

    def __init__(self, group, sequence, chunks, frozen=(), buckets=True):
        generator = torch.Generator().manual_seed(0)
        shapes = (TOKENS, DIM), (WIDTH, DIM), (WIDTH, DIM), (DIM, WIDTH)
        self.whole = [
            torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_() for shape in shapes
        ]
        self.tp = TensorParallel(group, sequence, chunks)
        self.own = [self.part(index, tensor.detach()).clone() for index, tensor in enumerate(self.whole)]
        for index, tensor in enumerate(self.own):
            if index not in frozen:
                tensor.requires_grad_()
                tensor.grad = torch.zeros_like(tensor) if buckets else None

    def part(self, index, tensor):
        if index == 0:
            return tensor[self.tp.own_tokens(torch.arange(TOKENS))]
        return tensor.chunk(self.tp.group.size, int(index == 3))[self.tp.group.rank]

    def backward(self, hook=lambda grad: grad):
        x, gate, up, down = self.own
        joined = self.tp.column_linear(x, [gate, up])
        joined.register_hook(hook)
        first, second = joined.chunk(2, 1)
        loss = self.tp.row_linear(first * second, down).square().sum()
        (loss if self.tp.splits_tokens else loss / self.tp.group.size).backward()

    def check(self):
        x, gate, up, down = self.whole
        ((x @ gate.T) * (x @ up.T) @ down.T).square().sum().backward()
        if not self.tp.splits_tokens:
            self.tp.group.all_reduce(self.own[0].grad).wait()
        for index, (own, whole) in enumerate(zip(self.own, self.whole, strict=True)):
            if own.requires_grad:
                torch.testing.assert_close(own.grad, self.part(index, whole.grad), rtol=1e-12, atol=1e-12)
            else:
                assert own.grad is None


def check_frozen_weights(world):
    checker = CollectiveChecker(world)
    group = world.group("tp", [[0, 1]])
    routes = (True, 1), (True, 3), (False, 1)
    # The frozen ones among (x, gate, up, down), and the weight gradients' matmuls that are left.
    cases = {(): 2, (1,): 2, (3,): 1, (1, 2): 1, (1, 2, 3): 0}
    for route, frozen, buckets in itertools.product(routes, cases, (True, False)):
        mlp = Mlp(group, *route, frozen, buckets)
        with mock.patch.object(
            Linear, "weight_gradient_", autospec=True, side_effect=Linear.weight_gradient_
        ):
            mlp.backward()
            assert Linear.weight_gradient_.call_count == cases[frozen]
        mlp.check()
    return checker.first_fault()


def test_gradients_are_those_of_plain_torch_and_frozen_weights_get_none():
    assert run_ranks(2, check_frozen_weights) == [None, None]


def check_after_a_failure(world):
    def run_out(grad):
        raise MemoryError

    gc.disable()  # nothing may depend on a collection
    mlp = Mlp(world.group("tp", [[0, 1]]), False, 1)
    with pytest.raises(MemoryError):
        mlp.backward(run_out)  # by now the row-parallel linear holds its weight gradient
    mlp.backward()
    mlp.check()


def test_a_backward_that_fails_leaves_no_weight_gradient_to_the_next():
    run_ranks(2, check_after_a_failure)
