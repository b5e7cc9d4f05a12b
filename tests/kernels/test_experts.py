"""The router, the buffers' layout and the fp8 experts, each against a reference of its own."""

import functools
import itertools
import random

import pytest
import torch

from pretrain import kernels
from pretrain.kernels.ops.dispatch import count_choices, place_choices, sort_arrivals
from pretrain.kernels.ops.fp8 import Fp8Linear
from pretrain.kernels.ops.grouped_fp8 import Fp8GroupedLinear
from pretrain.kernels.ops.router import RouterOptions, plain_route, route
from pretrain.kernels.registry import Kernels


def drawn_layout(seed, most_tokens=40):
    """Skewed choices with some dropped, their counts [ranks, experts], chunks, and any kind of capacity."""
    draw = random.Random(seed)
    ranks = draw.randint(1, 4)
    experts = draw.randint(1, 3)
    tokens = draw.randint(0, most_tokens)
    weights = [draw.choice([0, 1, 5]) + 1e-9 for _ in range(ranks * experts + 1)]
    flat = draw.choices(range(-1, ranks * experts), weights, k=2 * tokens)
    counts = torch.tensor([flat.count(expert) for expert in range(ranks * experts)]).view(ranks, experts)
    capacity = draw.choice([0, 2 * tokens + 1, tokens // 6 + 1])
    return torch.tensor(flat, dtype=torch.int64).view(tokens, 2), counts, draw.randint(1, 4), capacity


def buffer_by_hand(by_rank, chunks, capacity):
    """Each chunk as a list, with None for padding."""
    buffer = [[] for _ in range(chunks)]
    for chunk, rows in itertools.product(range(chunks), by_rank):
        step = min(-(-len(rows) // chunks), capacity or len(rows))
        part = rows[chunk * step : (chunk + 1) * step]
        buffer[chunk] += part + [None] * (capacity - len(part))
    return buffer


@pytest.mark.parametrize("seed", range(40))
def test_rows_lie_where_the_layout_says(seed):
    choices, counts, chunks, capacity = drawn_layout(seed)
    ranks, experts = counts.shape
    flat = choices.flatten().tolist()
    assert count_choices(choices, counts.numel()).tolist() == counts.flatten().tolist()
    by_rank = [
        sorted((expert % experts, rank, at) for at, expert in enumerate(flat) if expert // experts == rank)
        for rank in range(ranks)
    ]
    buffer = buffer_by_hand(by_rank, chunks, capacity)

    row_of = {entry[2]: row for row, entry in enumerate(itertools.chain(*buffer)) if entry}
    slots = place_choices(choices, counts, chunks, capacity)
    assert slots.flatten().tolist() == [row_of.get(at, -1) for at in range(len(flat))]

    sizes = list(map(len, buffer))
    sources, places, chunk_counts = sort_arrivals(counts, chunks, capacity, sum(sizes))
    for chunk, arrived in enumerate(buffer):
        in_order = sorted(filter(None, arrived))
        padding = [-1] * arrived.count(None)
        assert sources.split(sizes)[chunk].tolist() == [arrived.index(entry) for entry in in_order] + padding
        assert places.split(sizes)[chunk].tolist() == [in_order.index(x) if x else -1 for x in arrived]
        assert chunk_counts[chunk].tolist() == [sum(x[0] == e for x in in_order) for e in range(experts)]


ROUTERS = [
    RouterOptions(3, softmax, normalize, 1.7, *groups, z_loss)
    for softmax, normalize in itertools.product([True, False], repeat=2)
    for groups, z_loss in [((1, 1), True), ((3, 2), False)]
]


@pytest.mark.parametrize("options", ROUTERS, ids=str)
def test_the_routers_gradient_is_autograds(options):
    generator = torch.Generator().manual_seed(0)
    logits, bias, of_gates, of_totals = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in [(2, 5, 12), (12,), (2, 5, 3), (2, 13)]
    )
    mask = torch.arange(5) < torch.tensor([[5], [3]])

    def gradient(function):
        leaf = logits.clone().requires_grad_()
        _, gates, totals, _ = function(leaf, 0.1 * bias, mask, options)
        return torch.autograd.grad((gates * of_gates).sum() + (totals * of_totals).sum(), leaf)[0]

    with Kernels(tuned=True).in_use():
        torch.testing.assert_close(gradient(route), gradient(plain_route), rtol=0, atol=1e-13)


@pytest.mark.parametrize("tuned", [True, False])
def test_fp8_experts_are_exact_on_values_that_fp8_holds_and_never_meet_their_padding(tuned):
    generator = torch.Generator().manual_seed(0)
    sizes = [5, 0, 18]
    x, grad, gate, up, bias = (
        torch.randint(-2, 3, shape, generator=generator).float() * scale
        for shape, scale in [
            ((30, 9), 4),
            ((30, 14), 2**-20),
            ((3, 7, 9), 0.5),
            ((3, 7, 9), 0.5),
            ((3, 14), 1),
        ]
    )
    x[23:] = grad[23:] = torch.nan
    leaves = [tensor.requires_grad_() for tensor in (x, gate, up, bias)]
    experts = torch.arange(3).repeat_interleave(torch.tensor(sizes))
    exact = torch.einsum("ri,roi->ro", x[:23], torch.cat([gate, up], 1)[experts]) + bias[experts]
    wanted = torch.autograd.grad(exact, leaves, grad[:23])

    cast_counts = torch.zeros(3, 2, dtype=torch.float64)
    kind = functools.partial(Fp8GroupedLinear, Fp8Linear({}, "key", cast_counts))
    with Kernels(tuned).in_use():
        out = kernels.joined_grouped_linear(x, [gate, up], torch.tensor(sizes), bias, kind)
        grad_x, *others = torch.autograd.grad(out, leaves, grad)
    assert torch.equal(out[:23], exact) and torch.equal(grad_x[:23], wanted[0][:23])
    assert all(map(torch.equal, others, wanted[1:]))
    assert cast_counts.tolist() == [[0, 23 * 9], [0, 2 * gate.numel()], [0, 23 * 14]]
