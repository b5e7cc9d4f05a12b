"""Gathers in fp8 give the bits of a cast after a gather in bf16, in half the bytes."""

from collections import Counter
from unittest import mock

import pytest
import torch

from pretrain.comm.group import Group
from pretrain.engine import engine as engines
from pretrain.engine.fp8_gathers import Fp8Gathers
from pretrain.optim.optimizer import Optimizer
from pretrain.sharding.plan import Plan
from tests.engine.test_fp8 import FP8, SPARSE
from tests.support.configs import random_batch, small_config
from tests.support.layouts import layout
from tests.support.ranks import run_ranks

SHARDED = FP8 | layout(shard="parameters") | {"train.global_batch": 4, "train.micro_batch": 1}
SHARDED |= {"optim.name": "adamw"}
LATENT = {"model.rope_dim": 16, "model.mla": {"kv_rank": 128, "query_rank": 128}}


def train(world, changes):
    """The results and the weights, and the bytes gathered in the last step by dtype."""
    config = small_config(**SHARDED | changes)
    engine = engines.Engine(config, world)
    engine.initialize()
    optimizer = Optimizer(engine)
    results = []
    gathered = Counter()

    def count(group, operation):
        if operation.kind == "all_gather":
            gathered[operation.outputs[0].dtype] += operation.outputs[0].nbytes

    for step in 1, 2:
        batch = random_batch(config, step, engine.rows(4))
        results.append(engine.score(batch).losses.tolist())
        gathered.clear()
        with mock.patch.object(Group, "observer", count):
            result = engine.forward_backward(batch)
        optimizer.step(0.02, result.grad_norm, step)
        results.append((result.loss, result.grad_norm))
    return (results, [piece.data.tolist() for piece in engine.pieces()]), gathered


def both_ways(world, cases):
    outcomes = {}
    for name, changes in cases.items():
        ours, in_fp8 = train(world, changes)
        with mock.patch.object(engines, "Fp8Gathers", lambda _, *rest: Fp8Gathers([], *rest)):
            theirs, in_bf16 = train(world, changes)
        saved = in_bf16[torch.bfloat16] - in_fp8[torch.bfloat16]
        outcomes[name] = ours == theirs, in_fp8[torch.uint8] > 0, saved == 2 * in_fp8[torch.uint8]
    return outcomes


def test_they_change_no_bit_and_halve_the_bytes():
    cases = {
        "recomputed": {"train.recompute": "full", "model.layers": 1, "model.mtp": True},
        "partly frozen": {"model.freeze": ["*.key", "*.down"], "model.layers": 1},
        "experts": SPARSE | {"model.moe.every": 1, "model.layers": 1},
        "other mixers": {"model.attention": ["gdn", "mamba2"]},
        # One frozen bias makes query, key and value a joined copy, so their bucket stays in bf16.
        "joined by copy": {"model.qkv_bias": True, "model.freeze": ["*key_bias"], "model.layers": 1},
    }
    expected = dict.fromkeys(cases, (True, True, True)) | {"joined by copy": (True, False, True)}
    assert run_ranks(2, both_ways, cases, strict=True) == [expected] * 2


@pytest.mark.slow
def test_with_other_axes_and_mixers():
    cases = {
        "tp": layout(tp=2) | {"model.layers": 1, "model.ffn_dim": 160},
        "pp": layout(pp=2, pp_schedule="zero_bubble"),
        "ep": layout(ep=2) | SPARSE | {"model.moe.every": 1, "model.layers": 1},
        "more mixers": {"model.attention": ["kda", "conv", "mla"], "model.layers": 3} | LATENT,
    }
    assert run_ranks(4, both_ways, cases, strict=True) == [dict.fromkeys(cases, (True, True, True))] * 4


def test_matrices_that_would_need_padding_or_a_copy_stay_in_bf16():
    def in_fp8(ranks, **changes):
        buckets = Plan(small_config(**SHARDED | changes), ranks).buckets
        return {spec.name.rpartition(".")[2] for bucket in buckets if bucket.in_fp8 for spec in bucket.specs}

    attention = {"query", "key", "value", "output"}
    assert in_fp8(2) == attention | {"gate", "up", "down"}
    assert in_fp8(4, **layout(tp=2)) == attention  # 72 of the 144 hidden features
    assert in_fp8(8, **layout(tp=4), **{"model.kv_heads": 2, "model.head_dim": 64}) == {"output"}
    assert not in_fp8(2, **{"train.compile": True}) and not in_fp8(2, **layout(shard="optimizer"))
