"""Expert parallelism's buffers: no size, and no overflow, changes a result."""

import dataclasses
import itertools
import json
import random
from unittest import mock

import pytest
import torch

from pretrain.arch import dispatch
from pretrain.comm.group import Group
from pretrain.engine import expert_buffers, graphs
from pretrain.engine.engine import Engine
from pretrain.engine.expert_buffers import CALM_STEPS, BufferSize
from pretrain.kernels.ops.grouped_linear import GroupedLinear
from pretrain.kernels.registry import Kernels
from pretrain.optim.optimizer import Optimizer
from pretrain.verify.compare import verify
from tests.support.configs import random_batch, small_config
from tests.support.layouts import AWKWARD, layout
from tests.support.ranks import run_cli, run_ranks
from tests.support.replay import Recorder

MOE = {"experts": 8, "top_k": 2, "ffn_dim": 11, "router_bias": True, "bias_rate": 0.01, "balance_loss": 0.1}
SPARSE = AWKWARD | {"model.layers": 2, "model.moe": MOE, "train.steps": 3, "parallel.ep": 2}


def moe(**keys):
    return {f"model.moe.{key}": value for key, value in keys.items()}


def with_skewed_routers():
    """Most tokens choose the first experts, which are one rank's."""
    initialize = Engine.initialize

    def skewed(engine):
        initialize(engine)
        for piece in engine.pieces():
            if piece.name.endswith("router_bias"):
                piece.data.copy_(-0.4 * torch.arange(piece.box.start[0], piece.box.stop[0]))
        engine.copy_master_to_params()

    return mock.patch.object(Engine, "initialize", skewed)


def with_sizes(*sizes):
    """The buffers take these sizes in turn, after their first."""
    following = itertools.cycle(sizes)
    return mock.patch.object(
        BufferSize, "observe", lambda policy, load: setattr(policy, "size", next(following))
    )


def verified(world, cases):
    """Each case has a step that overflows, one that fits, and one with exact sizes."""
    outcomes = {}
    forward_backward = Engine.forward_backward
    for name, changes in cases.items():
        redone = []

        def noting(engine, batch, redone=redone):
            result = forward_backward(engine, batch)
            redone += [result.redone] * (engine.world.size > 1)
            return result

        config = small_config(**SPARSE | {"parallel.expert_buffer": 0.3} | changes)
        with with_skewed_routers(), with_sizes(4, 0), mock.patch.object(Engine, "forward_backward", noting):
            comparison = verify(config, world)
        largest = max(difference.size for difference in comparison.largest.values())
        outcomes[name] = comparison.failure, largest < 1e-8, redone
    return outcomes


TWO_RANKS = {
    "chunks": layout(expert_chunks=3) | moe(expert_bias=True),
    "shared, recomputed": layout(expert_chunks=2) | moe(shared_experts=1) | {"train.recompute": "full"},
    "reference": layout(expert_chunks=2)
    | moe(capacity=1.2, expert_bias=True)
    | {"train.kernels": "reference"},
    "idle rank": layout(expert_chunks=2) | moe(latent_dim=8) | {"train.global_batch": 1},
}
FOUR_RANKS = {
    "ep": layout(ep=4, expert_chunks=2) | moe(score="sigmoid", groups=4, top_groups=2),
    "tp": layout(tp=2, expert_chunks=2) | moe(shared_experts=1, expert_bias=True),
    "cp": layout(cp=2) | moe(capacity=1.0),
    "pp": layout(pp=2, expert_chunks=2) | {"train.recompute": "selective"},
    "zero bubble": layout(pp=2, pp_schedule="zero_bubble", expert_chunks=2),
    "parameters": layout(shard="parameters", expert_chunks=2) | {"train.micro_batch": 1},
    "replicas": layout(shard_size=1) | {"model.freeze": ["*.experts.gate", "*.experts.down"]},
}


@pytest.mark.parametrize(
    ("ranks", "cases"), [(2, TWO_RANKS), pytest.param(4, FOUR_RANKS, marks=pytest.mark.slow)], ids=["2", "4"]
)
def test_every_layout_equals_one_process_with_skewed_routers_and_overflows(ranks, cases):
    for outcomes in run_ranks(ranks, verified, cases):
        assert outcomes == dict.fromkeys(cases, (None, True, [True, False, False]))


def poisoning_padding():
    """On a GPU, the rows that no kernel writes hold whatever the memory held."""
    run = Kernels.run

    def poisoning(kernels, name, call):
        result = run(kernels, name, call)
        if name == "grouped_matmul":
            result[int(call[2].sum()) :] = torch.nan
        elif name == "scaled_grouped_matmul_":
            call[0][int(call[4].sum()) :] = torch.nan
        elif name in ("permute_forward", "combine_backward"):
            rows, slots = (result, call[1]) if name == "permute_forward" else (result[0], call[2])
            rows[~torch.isin(torch.arange(len(rows)), slots)] = random.random() * 1e30
        return result

    return mock.patch.object(Kernels, "run", poisoning)


def trained(world, changes, first, sizes):
    """All that a run leaves behind, and which of its steps were redone."""
    config = small_config(**SPARSE | changes | {"parallel.expert_buffer": first})
    with with_skewed_routers(), with_sizes(*sizes), poisoning_padding():
        engine = Engine(config, world)
        engine.initialize()
        optimizer = Optimizer(engine)
        batches = {step: random_batch(config, step, engine.rows(5)) for step in range(1, len(sizes) + 2)}
        engine.prefetch_from(batches.get)
        seen = []
        redone = []
        with mock.patch.object(engine._splitter, "upload", wraps=engine._splitter.upload) as upload:
            for step, batch in batches.items():
                result = engine.forward_backward(batch)
                redone.append(result.redone)
                seen += [result._replace(redone=False), engine.trace.digests.tolist()]
                optimizer.step(0.02, result.grad_norm, step)
        assert upload.call_count == len(batches)
        seen.append(engine.score(batches[1]).losses.tolist())
    state = [piece.data.tolist() for piece in (*engine.pieces(), *optimizer.pieces())]
    return (seen, state, engine.placement.loads), redone


def same_bits_in_any_buffers(world, changes):
    exact, _ = trained(world, changes, 0, [0, 0, 0])
    varied, redone = trained(world, changes, 0.5, [2, 0.2, 3.1])
    return exact == varied, redone


WIDE = {"model.dim": 128, "model.layers": 1, "model.init_std": 0.05} | moe(experts=4, ffn_dim=128)


@pytest.mark.parametrize(
    "changes",
    [
        {"train.precision": "fp32", "guard.replay": True, "optim.qk_clip": 0.5, "model.qk_norm": False},
        {"train.precision": "fp8"} | WIDE,
    ],
    ids=["fp32", "fp8"],
)
def test_no_size_changes_a_bit_and_a_redone_step_leaves_no_trace(changes):
    changes = changes | layout(expert_chunks=2) | moe(expert_bias=True)
    assert run_ranks(2, same_bits_in_any_buffers, changes) == 2 * [(True, [True, False, True, False])]


def replayed(world):
    changes = {"train.precision": "fp32", "model.layers": 1} | layout(expert_chunks=2)
    sizes = [0.5, 0.5, 0, 2, 2, 2]
    eager, _ = trained(world, changes | {"train.graph": False}, 0.5, sizes)
    Recorder.replays = 0
    # The mocks that poison and count read values, so the check for host reads would refuse them.
    with mock.patch.dict(graphs.RECORDERS, cpu=Recorder), mock.patch(f"{__name__}.poisoning_padding"):
        replaying, redone = trained(world, changes, 0.5, sizes)
    return eager == replaying, redone, Recorder.replays


def test_a_replayed_step_that_overflows_is_redone_and_graphs_return_after_exact_steps():
    for same, redone, replays in run_ranks(2, replayed):
        assert same and redone == 3 * [True] + 4 * [False]
        assert replays == 1 + 2 * (2 + 2)  # the update's dry run; then both graphs, in steps 2, 3, 6 and 7


def order_of_work(world):
    """Of the rows' all-to-alls: > starts one and < waits for one. f, i and w are the experts' matmuls."""
    config = small_config(**SPARSE | {"model.layers": 1, "train.global_batch": 2} | layout(expert_chunks=2))
    engine = Engine(config, world)
    engine.initialize()
    events = []

    def observe(group, operation):
        if group.purpose == "ep" and operation.inputs[0].is_floating_point():
            events.append(">")
            return lambda: events.append("<")

    def noting(name):
        method = getattr(GroupedLinear, name)
        return mock.patch.object(GroupedLinear, name, lambda *call: events.append(name[0]) or method(*call))

    observing = mock.patch.object(Group, "observer", observe)
    with observing, noting("forward"), noting("input_gradient"), noting("weight_gradient_"):
        engine.forward_backward(random_batch(config, 1, engine.rows(2)))
    return "".join(events)


def test_all_to_alls_are_under_way_while_the_experts_multiply():
    forward = ">>" + "<ff>" + "<ff>" + "<<"
    backward = ">>" + "<iwiw>" + "<ii>" + "ww<<"
    assert run_ranks(2, order_of_work) == 2 * [forward + backward]


def sizes_for(loads, first=1.5, worst_load=8.0, limit=None):
    """The size that each step meets."""
    policy = BufferSize(first, worst_load)
    policy.limit = limit or policy.limit
    sizes = []
    for load in loads:
        sizes.append(policy.size)
        policy.observe(load)
    return sizes


@pytest.mark.parametrize("seed", range(5))
def test_noisy_drifting_loads_seldom_overflow_or_change_the_size(seed):
    noise = random.Random(seed)
    trend = [1.2 + min(step / 20, 1) * 1.5 * 0.998**step for step in range(3000)]  # a collapse, which heals
    loads = [mean * noise.lognormvariate(0, 0.05) for mean in trend]
    sizes = sizes_for(loads)
    assert sum(load > size > 0 for load, size in zip(loads, sizes, strict=True)) <= 3
    assert sum(before != after for before, after in itertools.pairwise(sizes)) <= 15
    assert sizes[-1] < 0.7 * max(sizes)


def test_sizes_are_exact_while_the_load_exceeds_the_limit_and_stop_at_the_worst_load():
    sizes = sizes_for([1.0, 1.9, 2.5] + (CALM_STEPS + 1) * [1.0], limit=2.0)
    assert sizes[:4] == [1.5, 1.5, 2.0, 0] and set(sizes[3:-1]) == {0} and 1 < sizes[-1] < 1.5
    assert sizes_for([1.9, 2.0, 2.0], worst_load=2.0) == [1.5, 2.0, 2.0]


def test_a_capacity_or_few_experts_bound_the_first_buffers():
    def padding(device="cuda", **changes):
        return dispatch.padding(small_config(**SPARSE | changes), device)

    assert padding() == 1.5 and padding("cpu") == padding(**layout(ep=1)) == padding(**moe(top_k=8)) == 1
    assert padding(**moe(capacity=1.25)) == 1.25 and padding(**moe(capacity=0.5)) == 1


def told_and_sizes(world):
    config = small_config(**SPARSE | {"parallel.expert_buffer": 0.5})
    buffers = Engine(config, world).expert_buffers
    batch = random_batch(config, 1, range(3))
    small = dataclasses.replace(batch, global_rows=2)
    capacities = []
    with mock.patch.object(expert_buffers, "log") as log, mock.patch.object(expert_buffers, "LARGEST", 1.5):
        for step_batch, most_sent in (small, 13), (small, 26), (small, 26), (batch, 13):
            capacities.append(buffers.for_step(step_batch).capacity)
            buffers.follow(most_sent)
    return capacities, [call.args[0] % call.args[1:] for call in log.info.call_args_list]


def test_each_change_is_told_and_larger_micro_batches_begin_anew():
    capacities, messages = run_ranks(2, told_and_sizes)[0]
    assert capacities == [7, 20, 0, 13]  # an even share is 13 rows, and then 26
    assert "hold 1.50 even shares" in messages[0] and "Steps run eagerly" in messages[1]


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_in_other_buffers_and_records_a_redone_step(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(str(number**3) for number in range(2000)))
    keys = [f"data.train={tmp_path}/text.txt", f"data.cache={tmp_path}/cache", "data.tokenizer=bytes"]
    keys += ["data.seq_len=16", "train.global_batch=4", "train.steps=4", "model.layers=1", "model.dim=32"]
    keys += ["model.moe.experts=4", "parallel.ep=2", "parallel.expert_chunks=2"]

    def train(run, *others):
        result = run_cli("train", *keys, f"run.dir={tmp_path / run}", *others, ranks=2)
        assert result.status == 0, result.stderr
        return [json.loads(line) for line in (tmp_path / run / "metrics.jsonl").read_text().splitlines()]

    whole = train("whole")
    train("parts", "train.stop_at=2", "parallel.expert_buffer=2")
    parts = train("parts", "parallel.expert_buffer=0.5")
    assert [line["step"] for line in whole + parts if line.get("redone")] == [3]
    assert [line["grad_norm"] for line in whole] == [line["grad_norm"] for line in parts]
    saved = [json.loads(run_cli("inspect", tmp_path / run, "--json").stdout) for run in ("whole", "parts")]
    assert saved[0]["tensors"] == saved[1]["tensors"]
