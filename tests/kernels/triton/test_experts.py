"""The router's, the dispatch's and the fp8 experts' kernels in the interpreter, beyond their samples."""

import pytest
import torch

from pretrain.kernels.ops.router import RouterOptions, plain_route
from pretrain.kernels.samples import Samples
from tests.kernels.test_experts import drawn_layout
from tests.support import triton
from tests.support.triton import CPU

pytest.importorskip("triton")
SHARED_MEMORY = 64 * 1024


@pytest.fixture(scope="module")
def run():
    with triton.worker(triton.interpret) as run:
        yield run


@pytest.mark.parametrize(("seed", "most_tokens"), [(1, 40), (3, 40), (4, 40), (2, 6000), (14, 6000)])
def test_drawn_layouts(run, seed, most_tokens):
    choices, counts, chunks, capacity = drawn_layout(seed, most_tokens)
    calls = {
        "count_choices": (choices, counts.numel()),
        "place_choices": (choices, counts, chunks, capacity),
        "sort_arrivals": (counts, chunks, capacity, chunks * len(counts) * capacity or int(counts.sum())),
    }
    assert not any(run(triton.call_fault, name, call, SHARED_MEMORY) for name, call in calls.items())


def test_a_router_of_many_experts_over_several_programs(run):
    samples = Samples(CPU, torch.float32)
    logits = 3 * samples.values(1, 9, 384)
    mask = torch.arange(9)[None] < 8
    options = RouterOptions(8, False, True, 2.5, 8, 4, True)
    forward = logits, 0.1 * samples.values(384), mask, options
    experts, gates, totals, _ = plain_route(*forward)
    backward = logits, experts, mask, samples.values(*gates.shape), samples.values(*totals.shape), options
    assert run(triton.call_fault, "route_forward", forward, SHARED_MEMORY) is None
    assert run(triton.call_fault, "route_backward", backward, SHARED_MEMORY) is None


def routed(*call):
    return triton.offered(SHARED_MEMORY)["route_forward"](*call)


@pytest.mark.parametrize(
    "options", [RouterOptions(3), RouterOptions(3, False, groups=3, top_groups=2)], ids=str
)
def test_ties_and_values_that_are_not_finite_still_choose_different_experts(run, options):
    logits = torch.tensor([0.0, -1000, torch.nan, torch.inf, -torch.inf])[None, :, None].repeat(1, 1, 6)
    experts, gates, *_ = run(routed, logits, None, torch.ones(1, 5, dtype=torch.bool), options)
    assert experts.tolist() == [5 * [[0, 1, 2]]]
    assert gates[0, :2].isfinite().all() and gates[0, 2].isnan().all()  # the guard must see a NaN


def test_fp8_weight_gradients_with_whole_steps_between_ragged_ends(run):
    name = "scaled_grouped_weight_gradient_"
    (call,) = Samples(CPU, torch.bfloat16, 300, 8).calls(name)
    for counts in [5, 7, 280], [64, 64, 130], [70, 0, 58]:
        assert run(triton.call_fault, name, (*call[:-1], torch.tensor(counts)), SHARED_MEMORY) is None
