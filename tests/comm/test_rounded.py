"""With `parallel.reduce_dtype=bf16`, each rank's gradient is rounded once, and the sum is in fp32."""

from collections import Counter
from unittest import mock

import torch

from pretrain.comm.group import Group
from pretrain.comm.rounded import all_gather_in_bf16, reduce_scatter_in_bf16
from pretrain.engine.engine import Engine
from pretrain.verify.compare import all_passes, verify
from tests.engine.test_graphs import replays_exactly
from tests.support.configs import random_batch, small_config
from tests.support.layouts import layout
from tests.support.ranks import run_ranks

ROUNDED = layout(reduce_dtype="bf16") | {"model.layers": 2, "train.steps": 2}


def sums(world):
    """Of 100 elements, which three ranks do not divide."""
    terms = torch.randn(3, 100, generator=torch.Generator().manual_seed(0))
    group = world.group("test", [[0, 1, 2]])
    part = torch.empty(34)
    reduce_scatter_in_bf16(group, part, terms[world.rank]).wait()
    whole = torch.empty(100)
    all_gather_in_bf16(group, whole, part).wait()
    return terms, part, whole


def test_the_sum_is_that_of_rounded_terms():
    results = run_ranks(3, sums, strict=True)
    exact = results[0][0].bfloat16().double().sum(0)
    summed = torch.cat([part for _, part, _ in results])
    torch.testing.assert_close(summed.double(), torch.cat([exact, exact.new_zeros(2)]), rtol=0, atol=1e-6)
    assert all(torch.equal(whole, summed[:100].bfloat16().float()) for _, _, whole in results)


def on_four_ranks(world):
    cases = [layout(shard_size=1), layout(shard="parameters", shard_size=2), layout(pp=2, shard_size=1)]
    verdicts = [verify(small_config(**ROUNDED | changes), world) for changes in cases]
    return [(verdict.failure, verdict.largest["gradient"].size) for verdict in verdicts]


def test_shards_and_replicas_stay_within_the_rounding():
    for failure, difference in run_ranks(4, on_four_ranks)[0]:
        assert failure is None and 1e-4 < difference < 1e-2


def gradient_bytes(world, changes):
    """By dtype, and this rank's gradients."""
    config = small_config(
        **changes | {"train.precision": "fp32", "model.moe": {"experts": 2, "bias_rate": 0.1}}
    )
    engine = Engine(config, world)
    engine.initialize()
    sent = Counter()

    def count(group, operation):
        if group.purpose == "replica":
            sent[operation.inputs[0].dtype] += operation.inputs[0].nbytes

    with mock.patch.object(Group, "observer", count):
        engine.forward_backward(random_batch(config, 1, engine.rows(7)))
    return sent, {shard.spec.name: shard.gradient.tolist() for shard in engine.shards}


def on_two_ranks(world):
    replicas = ROUNDED | layout(shard_size=1)
    passes = all_passes(small_config(**ROUNDED), world)
    return (
        gradient_bytes(world, replicas),
        gradient_bytes(world, replicas | layout(reduce_dtype="fp32"))[1],
        [(each.rounds_gradients, each.failure) for each in passes],
        replays_exactly(world, replicas),
    )


def test_replicas_stay_equal_routing_stays_exact_and_steps_replay():
    ((sent, gradients), unrounded, passes, replays), ((_, twin), *_) = run_ranks(2, on_two_ranks)
    assert gradients == twin
    assert sent[torch.float32] < 0.05 * sent[torch.bfloat16]
    exact = {name for name in gradients if gradients[name] == unrounded[name]}
    assert {name.rpartition(".")[2] for name in exact} == {"router", "balance"}
    assert passes == [(False, None), (True, None)]  # `verify` still proves the layout in fp64
    assert replays
