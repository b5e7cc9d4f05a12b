"""With `parallel.reduce_dtype=bf16`, each rank's gradient is rounded once, and the sum is in fp32."""

import json
from collections import Counter
from unittest import mock

import torch

from pretrain.comm.group import Group
from pretrain.comm.rounded import all_gather_in_bf16, reduce_scatter_in_bf16
from pretrain.engine.bucket import Bucket
from pretrain.engine.engine import Engine
from pretrain.engine.trace import Finding
from pretrain.verify.compare import all_passes, verify
from tests.engine.test_graphs import replays_exactly
from tests.support.configs import random_batch, small_config
from tests.support.layouts import layout
from tests.support.ranks import run_ranks
from tests.support.runs import Workplace, call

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


def finding_after_a_fault(world):
    """Rank 1 spoils its term of a gradient that rank 0 keeps."""
    config = small_config(**ROUNDED | {"guard.replay": True})
    engine = Engine(config, world)
    engine.initialize()
    batch = random_batch(config, 1, engine.rows(7))
    engine.forward_backward(batch)
    clean = engine.trace.digests.clone()
    start_reduce = Bucket.start_reduce

    def faulty(bucket, last):
        bucket._gradients[0] += 64 * world.rank
        start_reduce(bucket, last)

    with mock.patch.object(Bucket, "start_reduce", faulty):
        engine.forward_backward(batch)
    return engine.trace.compare(clean)


def test_a_wrong_gradient_is_traced_to_its_sender():
    assert run_ranks(2, finding_after_a_fault) == [Finding.DIFFERS, Finding.ORIGIN]


def test_a_resume_records_the_change_and_compare_tells_the_runs_apart(tmp_path):
    place = Workplace(tmp_path)
    place.train("plain", "train.steps=2", "schedule.decay=0", "data.holdout=0.2")
    place.train("rounded", "train.steps=2", "schedule.decay=0", "data.holdout=0.2", "train.stop_at=1")
    place.resume("rounded", "parallel.reduce_dtype=bf16")
    (event,) = place.events("rounded", "change")
    assert "parallel.reduce_dtype: fp32 -> bf16" in event["message"]
    groups = json.loads(call("compare", tmp_path / "plain", tmp_path / "rounded", "--json").stdout)["groups"]
    assert {group["differences"]["parallel.reduce_dtype"] for group in groups} == {"fp32", "bf16"}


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
