"""MoBA, against its definition in loops, and through the engine, the layouts and the commands."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch

from pretrain import kernels, load_model
from pretrain.arch.method import model_at_step
from pretrain.arch.model import unit_flops
from pretrain.config.unused import unused_keys
from pretrain.convert.init_from import resolve_init_from
from pretrain.data.length import total_steps
from pretrain.errors import UserError
from pretrain.evaluate.generate import Sampling, generate
from pretrain.kernels import blocks
from pretrain.model.cache import KeyValueCache
from pretrain.verify.shrink import shrink
from tests.model.test_parts import MLA, started, whole_model
from tests.support.checkpoints import command, refusal, saved
from tests.support.configs import as_preset, random_batch, slow_but, small_config
from tests.support.layouts import assert_trains_as_one_process, layout

CPU = torch.device("cpu")


def sparse(block=3, top_k=1, **keys):
    keys |= {"block": block, "top_k": top_k}
    return {f"model.sparse_attention.{key}": value for key, value in keys.items()}


def by_definition(q, k, v, first, block, top_k, cap, sinks):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    seen = torch.zeros(len(q), q.shape[2], q.shape[1], k.shape[1], dtype=torch.bool)
    for row, query in itertools.product(range(len(q)), range(q.shape[1])):
        position = query + k.shape[1] - q.shape[1]
        *earlier, own = torch.arange(first[row, query], position + 1).split(block)
        seen[row, :, query, own] = True
        if earlier:
            earlier = torch.stack(earlier)
            merits = (k[row, earlier].mean(1) * q[row, query]).sum(-1).detach()
            for head, ranked in enumerate(merits.T.argsort(descending=True)):
                seen[row, head, query, earlier[ranked[:top_k]]] = True
    z = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5
    powers = (cap * (z / cap).tanh() if cap else z).exp() * seen
    total = powers.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", powers / total, v)


@pytest.mark.parametrize("seed", range(10))
def test_values_and_gradients_follow_the_definition(seed, monkeypatch):
    monkeypatch.setattr(blocks, "_QUERIES_AT_ONCE", 19)
    choose, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
    keys, block, top_k = [(41, 1, 5), (77, 7, 2), (230, 101, 1), (5, 8, 2), (64, 16, 0)][seed % 5]
    queries, cap = choose([keys, keys, keys // 2, 1]), choose([None, 1.5])
    shapes = (2, queries, 4, 10), (2, keys, 2, 10), (2, keys, 2, choose([10, 7])), (4,)
    inputs = [torch.randn(shape, generator=generator).double().requires_grad_() for shape in shapes]
    inputs = inputs[: choose([3, 4])]
    starts = (torch.rand(2, keys, generator=generator) < 2 / keys * (seed > 4)) * torch.arange(keys)
    first = starts.cummax(1).values[:, -queries:].int()
    wanted = by_definition(*inputs[:3], first, block, top_k, cap, [*inputs, None][3])
    grad = torch.randn(wanted.shape, generator=generator).double()
    wanted = [wanted, *torch.autograd.grad(wanted, inputs, grad)]
    for choice, dtype in ("reference", torch.float64), ("auto", torch.float64), ("auto", torch.float32):
        q, k, v, sinks = [*(x.to(dtype) for x in inputs), None][:4]
        with kernels.choose(choice, CPU, dtype, False).in_use():
            given = first if seed > 4 else None
            out = kernels.attention(
                q, k, v, given, kernels.AttentionOptions(None, cap, kernels.Sparsity(block, top_k)), sinks
            ).double()
            found = [out, *torch.autograd.grad(out, inputs, grad)]
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-11 if dtype == torch.float64 else 2e-5)


def outcome(engine, step=1):
    loss = engine.forward_backward(random_batch(engine.config, step, range(7))).loss
    return torch.cat([torch.tensor([loss]), *(shard.gradient for shard in engine.shards)])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-12), ("fp32", 1e-5)])
def test_with_every_block_chosen_it_is_dense(precision, tolerance):
    common = {"train.precision": precision, "data.mask_documents": True}
    dense, every, fewer = (outcome(started(common | keys)) for keys in ({}, sparse(3, 4), sparse(3, 1)))
    torch.testing.assert_close(every, dense, rtol=0, atol=tolerance)
    assert not torch.allclose(fewer, dense, atol=1e-4)


@pytest.mark.parametrize("parts", [{"model.window": [None, 4]}, MLA], ids=["gqa", "mla"])
def test_no_logit_depends_on_a_later_token_and_generation_reads_the_same_blocks(parts):
    engine = started(sparse() | parts | {"model.init_std": 0.5})
    model, ids = whole_model(engine), torch.arange(5, 75, 5)[None]
    for length in range(1, 14):
        changed = torch.cat([ids[:, :length], ids[:, length:] + 1], 1)
        torch.testing.assert_close(model(changed)[:, :length], model(ids[:, :length]), rtol=0, atol=1e-11)
    prompts = [ids[0, :length].tolist() for length in (1, 7, 11)]
    for prompt, new in zip(prompts, generate(engine, prompts, Sampling(9), lambda _: False), strict=True):
        assert model(torch.tensor([prompt + new[:-1]]))[0, -9:].argmax(-1).tolist() == new


def test_a_document_gets_the_same_losses_wherever_it_stands():
    engine = started(sparse() | {"data.mask_documents": True, "data.seq_len": 19})
    batch, document = random_batch(engine.config, 1, range(7)), np.arange(20, 33)
    tokens, starts = batch.tokens.copy(), np.zeros((7, 19), np.int32)
    for row in range(7):
        tokens[row, row : row + 13], starts[row, row:], starts[row, row + 12 :] = document, row, row + 12
    losses = engine.score(dataclasses.replace(batch, tokens=tokens, document_starts=starts)).losses
    for row in range(1, 7):
        np.testing.assert_allclose(losses[row, row : row + 12], losses[0, :12], rtol=1e-11)


def test_steps_and_the_evaluations_after_them_are_sparse_from_start_through_until():
    engine, dense, always = (started(keys) for keys in (sparse(start=2, until=3), {}, sparse()))
    batch = dataclasses.replace(random_batch(engine.config, 1, range(7)), step=0)
    for step, like in enumerate([dense, always, always, dense], 1):
        assert torch.equal(outcome(engine, step), outcome(like, step))
        assert np.array_equal(engine.score(batch).losses, like.score(batch).losses)
        assert torch.equal(*(each.logits(torch.arange(13)[None], KeyValueCache()) for each in (engine, like)))


LAYOUTS = {
    "ring": (2, layout(cp=2)),
    "ring of 3": (3, layout(cp=3) | MLA | {"model.qk_norm": False, "model.qkv_bias": False}),
    "ring, tp": (4, layout(cp=2, tp=2) | {"model.attention_sinks": True, "model.window": [0, 3]}),
    "ulysses": (3, layout(cp=3, cp_method="ulysses")),
    "ulysses in the ring": (4, layout(cp=4, cp_method="ulysses", ulysses_size=2)),
    "pp, sharded": (4, layout(pp=2, shard="parameters") | {"train.recompute": "full"}),
    "tp through the key heads": (3, layout(tp=3) | {"data.mask_documents": False}),
    "ep": (2, layout(ep=2) | {"model.moe.experts": 4, "model.sparse_attention.start": 2}),
}


@pytest.mark.parametrize("name", slow_but(LAYOUTS, "ring"))
def test_it_trains_as_one_process(name):
    ranks, changes = LAYOUTS[name]
    assert_trains_as_one_process(ranks, sparse(2), {"train.steps": 2, "data.seq_len": 23}, changes)


def test_flops_count_the_chosen_keys_and_the_choice():
    dense, some = (unit_flops(small_config(**keys).model, 100) for keys in ({}, sparse(10, 2)))
    assert dense[1] - some[1] == 6 * (12 * 4 * (100 - 30) - 2 * 4 * 10)  # 6 heads of 4 features
    budget = 7 * 100 * (3 * sum(dense) + 5 * sum(some))
    keys = sparse(10, 2, start=3, until=7) | {"data.seq_len": 100, "train.steps": None}
    steps = [total_steps(small_config(**keys | {"train.flops": budget + more})) for more in (0, 1)]
    assert steps == [8, 9]


def test_verify_shrinks_it_so_that_blocks_are_still_left_out():
    small = shrink(small_config(**sparse(512, 3, start=100, until=900) | {"data.seq_len": 8192}), 1)
    keys = small.model.sparse_attention
    assert keys.block * (keys.top_k + 1) < small.data.seq_len
    blocks = [model_at_step(small.model, step).sparse_attention.block for step in range(1, 6)]
    assert blocks == [0, keys.block, keys.block, keys.block, 0]


def test_mistakes_are_named():
    with pytest.raises(UserError, match=r"until=2 comes before model\.sparse_attention\.start=3"):
        small_config(**sparse(start=3, until=2))
    with pytest.raises(UserError, match=r"model\.window gives one to all"):
        small_config(**sparse() | {"model.window": 4})
    for keys, key in (sparse(0, 1), "top_k"), (sparse(start=9), "start"):
        assert any(f"{key} has no effect" in line for line in unused_keys(small_config(**keys), 5))


def test_a_checkpoint_has_the_attention_of_its_step(tmp_path, capsys):
    config, ids = small_config(**sparse(start=2, until=2)), torch.arange(13)[None]
    for step in 1, 2, 3:
        path = saved(tmp_path / f"run{step}", config, [step])
        as_stored, dense = (load_model(path, *keys)(ids) for keys in ([], ["model.sparse_attention.block=0"]))
        assert torch.equal(as_stored, dense) == (step != 2)
        words = "export", path, "--out", tmp_path / f"out{step}"
        if step == 2:
            assert "model.sparse_attention.block=3" in refusal(capsys, *words)
        else:
            assert command(capsys, *words)["architecture"] == "LlamaForCausalLM"
    begun = resolve_init_from(as_preset(**sparse(5) | {"model.init_from": str(path)}))
    assert begun.model.sparse_attention.block == 5
