"""Coded gathers change no bit."""

from unittest import mock

import pytest
import torch

from pretrain.comm import coding
from pretrain.engine import coded_gathers
from pretrain.engine.engine import Engine
from pretrain.kernels.registry import Kernels
from pretrain.optim.optimizer import Optimizer
from pretrain.sharding.code_layout import code_sizes
from tests.engine.test_graphs import replays_exactly
from tests.support.configs import random_batch, small_config
from tests.support.layouts import layout
from tests.support.ranks import run_ranks

EVERY_VALUE = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)  # every NaN's payload too
BF16 = {
    "model.vocab_size": 128,
    "train.global_batch": 2,
    "train.precision": "bf16",
    "model.dim": 64,
    "model.head_dim": 16,
    "model.ffn_dim": 192,
    "model.layers": 2,
}


def round_trip(shards):
    """Whether each shard overflowed, and else whether it came back."""
    codes = torch.empty(len(shards), sum(code_sizes(shards.shape[1])), dtype=torch.uint8)
    if any(map(coding.encode_, codes, shards)):
        return "overflow"
    decoded = torch.empty_like(shards)
    coding.decode_(decoded, codes)
    return torch.equal(decoded.view(torch.int16), shards.view(torch.int16))


def test_every_value_comes_back_from_a_window_and_from_the_escapes():
    assert round_trip(EVERY_VALUE.view(2, -1)) is True
    among_ones = torch.ones(2**16, 20, dtype=torch.bfloat16)
    among_ones[:, 7] = EVERY_VALUE[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    assert round_trip(among_ones.view(4, -1)) is True


@pytest.mark.parametrize("seed", range(8))
def test_any_length_and_scale_in_several_spans(seed, monkeypatch):
    monkeypatch.setattr(coding, "ELEMENTS_AT_ONCE", 9000)
    generator = torch.Generator().manual_seed(seed)
    length = 64 * int(torch.randint(9, 200, (), generator=generator))
    assert (
        round_trip((torch.randn(1 + seed % 3, length, generator=generator) * 1e5 ** (seed - 4)).bfloat16())
        is True
    )


def test_every_shards_code_starts_on_an_aligned_address():
    assert all(sum(code_sizes(length)) % 16 == 0 for length in range(0, 2**16, 64))


def test_the_escape_area_fills_to_its_last_byte():
    shard, room = torch.ones(1, 1152, dtype=torch.bfloat16), code_sizes(1152)[-1]
    shard[0, : 2 * room : 2] = 1e-9
    assert round_trip(shard) is True
    shard[0, -1] = 1e9
    assert round_trip(shard) == "overflow"


def train(world, changes):
    """Results, the weights' bits after a gather, and each step's gathered bytes."""
    config, results, sent = small_config(**BF16 | changes), [], []
    make_group = world.make_group

    def counting(*arguments):
        group = make_group(*arguments)
        launch = group.launch

        def counted(operation):
            sent[-1] += operation.inputs[0].nbytes * (operation.kind == "all_gather")
            return launch(operation)

        group.launch = counted
        return group

    with mock.patch.object(world, "make_group", counting):
        engine = Engine(config, world)
    engine.initialize()
    optimizer, shard = (
        Optimizer(engine),
        next(each for each in engine.shards if "layers.1.mlp" in each.spec.name),
    )
    for step in range(1, 6):
        sent.append(0)
        batch = random_batch(config, step, engine.rows(2))
        results.append(result := engine.forward_backward(batch))
        optimizer.step(1e-3, result.grad_norm, step)
        if step == 2 and world.rank == 1:  # a third of them zero: far too many escapes, on one rank
            kept = shard.master.clone()
            shard.master[::3] = 0
        elif step == 3 and world.rank == 1:
            shard.master.copy_(kept)
        engine.copy_master_to_params()
    sent.append(0)
    return results, engine.score(batch).losses.tolist(), sent


def compare(world, changes):
    with mock.patch.object(coded_gathers, "RETRY_EVERY", 4):
        plain, coded = (train(world, changes | layout(compress_gathers=on)) for on in (False, True))
    assert plain[:2] == coded[:2]
    return [ours / theirs for ours, theirs in zip(coded[2], plain[2], strict=True)]


@pytest.mark.parametrize("shard", ["optimizer", pytest.param("parameters", marks=pytest.mark.slow)])
def test_a_bucket_that_overflows_travels_uncoded_until_it_fits_again(shard):
    for shares in run_ranks(2, compare, layout(shard=shard), strict=True):
        assert [share <= 0.72 for share in shares] == [True, True, False, False, True, True]
        assert max(shares) < 0.9


def primitives_of_a_step(world):
    engine = Engine(small_config(**BF16 | layout(compress_gathers=True)), world)
    engine.initialize()
    with mock.patch.object(Kernels, "run", autospec=True, side_effect=Kernels.run) as run:
        engine.forward_backward(random_batch(engine.config, 1, engine.rows(2)))
    return {call.args[1] for call in run.call_args_list if call.args[0] is engine.kernels}


def test_a_gather_is_decoded_by_the_engines_kernels():
    assert all("decode_weights_" in names for names in run_ranks(2, primitives_of_a_step))


@pytest.mark.slow
def test_a_graph_replays_them_exactly():
    assert all(run_ranks(2, replays_exactly, BF16 | layout(compress_gathers=True)))
