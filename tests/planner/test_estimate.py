"""The formulas against what ranks really allocate and send."""

import random

import pytest

from pretrain.arch.dispatch import GPU_BUFFER
from pretrain.compose.arguments import compose_config
from pretrain.kernels.ops import newton_schulz
from pretrain.kernels.ops.head import CHUNK_TOKENS
from pretrain.planner.estimate import HEAD_CHUNK_TOKENS, STACK_ELEMENTS, Estimate
from pretrain.sharding.checks import working_layouts
from pretrain.sharding.plan import Plan
from tests.support.configs import small_config
from tests.support.memory import fake_step, measured_steps
from tests.support.ranks import run_ranks

MODEL = {
    **{"model.dim": 128, "model.layers": 4, "model.heads": 4, "model.head_dim": 32, "model.ffn_dim": 384},
    **{"model.vocab_size": 2048, "data.seq_len": 128, "train.global_batch": 8, "train.precision": "fp32"},
}
SPARSE = {"model.moe.experts": 4, "model.moe.ffn_dim": 128}
ON_TWO = {
    "data": {},
    "sharded": {"parallel.shard": "parameters", "model.tie_embeddings": True, "optim.name": "adamw"},
    "tensor": {"parallel.tp": 2},
    "context": {"parallel.cp": 2, "train.recompute": "selective"},
    "pipeline": {"parallel.pp": 2},
    "expert": SPARSE | {"parallel.ep": 2},
}
ULYSSES = {"parallel.cp_method": "ulysses", "model.kv_heads": 1}
ON_FOUR = {
    "replicas, where Muon needs the most": {"parallel.shard_size": 2, "data.seq_len": 16},
    "no sequence parallelism": {"parallel.tp": 2, "parallel.sequence": False, "train.recompute": "full"},
    "interleaved": {"parallel.pp": 2, "parallel.interleave": 2, "train.global_batch": 16},
    "sharded pipeline": {"parallel.pp": 2, "parallel.shard": "parameters"},
    "window": {"parallel.cp": 4, "model.window": 9},
    "Ulysses in a ring": ULYSSES | {"parallel.cp": 4, "parallel.ulysses_size": 2},
    "sparse": SPARSE | {"parallel.tp": 2, "parallel.shard": "parameters", "train.recompute": "selective"},
}
LATENT = {"model.attention": "mla", "model.rope_dim": 16, "model.mla": {"kv_rank": 48, "query_rank": 64}}
SANDWICH = {"model.norm_placement": "sandwich", "model.activation": "geglu", "model.attention_gate": True}
POST = {"model.norm_placement": "post", "model.qk_norm": "across_heads", "model.kv_heads": 4}
PARALLEL = {"model.parallel_block": True, "model.norm": "layer", "model.activation": "gelu_exact"}
BIASED = {"model.moe.expert_bias": True, "model.activation": "clamped_swiglu", "model.attention_sinks": True}
PARTS = {
    "latent, tensor": LATENT | {"model.kv_heads": 4, "parallel.tp": 2},
    "latent, context": LATENT | {"model.kv_heads": 4, "parallel.cp": 2},
    "sparse attention": {"model.sparse_attention": {"block": 16, "top_k": 2}, "parallel.cp": 2},
    "sandwich": SANDWICH | {"parallel.tp": 2},
    "post": POST | {"parallel.tp": 2},
    "post, recomputed": POST | {"parallel.tp": 2, "parallel.sequence": False, "train.recompute": "full"},
    "parallel": PARALLEL,
    "speedrun": {"model.residual_scalars": True, "model.value_embeddings_every": 2, "parallel.pp": 2},
    "frozen, sharded": {"model.freeze": ["embedding", "layers.[01].*"], "parallel.shard": "parameters"},
    "bf16 gradients": {"parallel.reduce_dtype": "bf16", "parallel.shard": "parameters"},
    "bf16 gradients, replicas": {"parallel.reduce_dtype": "bf16", "parallel.shard_size": 1},
    "multi-token": {"model.mtp": True},
    "zero bubble": {"parallel.pp": 2, "parallel.pp_schedule": "zero_bubble", "train.recompute": "full"},
    "zbv": SPARSE | {"parallel.pp": 2, "parallel.pp_schedule": "zbv", "model.layers": 6},
    "biased experts": SPARSE | BIASED | {"parallel.ep": 2},
}


@pytest.mark.parametrize(
    ("size", "layouts"),
    [(2, ON_TWO), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((4, ON_FOUR), (2, PARTS)))],
)
def test_memory_and_traffic_are_as_measured(size, layouts):
    configs = [small_config(**MODEL | changes) for changes in layouts.values()]
    by_rank = run_ranks(size, measured_steps, configs)
    for index, (name, config) in enumerate(zip(layouts, configs, strict=True)):
        estimate = Estimate(config, size)
        for pp_rank, ranks in enumerate(estimate.mesh.grouped_by(lambda place: place.pp)):
            peaks, sent = zip(*(by_rank[rank][index] for rank in ranks), strict=True)
            predicted = sum(estimate.memory(pp_rank).values())
            print(f"{name}: predicted / measured = {predicted / max(peaks):.3f}")
            assert predicted == pytest.approx(max(peaks), rel=0.1), name
            for axis, formula in estimate.sent(pp_rank).items():
                mean = sum(each.get(axis, 0) for each in sent) / len(sent)
                assert formula == pytest.approx(mean, rel=0.05, abs=4096), (name, axis)
            most = max(each.get("muon", 0) for each in sent)
            assert estimate.sent(pp_rank, busiest=True)["muon"] == pytest.approx(most, rel=0.05), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "model=llama3_8b parallel.shard=parameters",
        "model=llama3_70b parallel.tp=8 parallel.pp=4 train.global_batch=80 train.recompute=selective",
    ],
)
def test_memory_is_that_of_a_fake_rank_of_512(layout):
    run = "data.seq_len=8192 train.global_batch=512 train.micro_batch=1 train.precision=bf16"
    config = compose_config(f"{run} {layout}".split())
    peak, _ = fake_step(config, 512)
    predicted = sum(Estimate(config, 512).memory().values())
    print(f"{layout}: predicted / traced = {predicted / peak:.3f}")
    assert predicted == pytest.approx(peak, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pp_rank", "keys"),
    [(0, ""), (15, "model.mtp=true"), (7, "train.recompute=full parallel.tp=2 train.global_batch=128")],
)
def test_deepseek_v3_on_2048_h100s_is_as_a_fake_rank_traces(pp_rank, keys, monkeypatch):
    """In DeepSeek's own layout, with two micro-batches, and the experts' buffers of a GPU."""
    run = (
        "model=deepseek_v3 data.seq_len=4096 train.precision=bf16 train.global_batch=256 train.micro_batch=1"
    )
    layout = f"parallel.pp=16 parallel.ep=64 parallel.expert_buffer={GPU_BUFFER}"
    config = compose_config(f"{run} {layout} {keys}".split())
    estimate = Estimate(config, 2048, "cuda")
    monkeypatch.setitem(CHUNK_TOKENS, "cpu", CHUNK_TOKENS["cuda"])
    peak, _ = fake_step(config, 2048, pp_rank * 128)
    predicted = sum(size for kind, size in estimate.memory(pp_rank).items() if kind != "communicators")
    print(f"pipeline rank {pp_rank} {keys}: predicted / traced = {predicted / peak:.3f}")
    assert predicted == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize("seed", range(20))
def test_a_few_layers_give_the_buckets_of_the_whole_plan(seed):
    choose = random.Random(seed).choice
    size, either = choose([1, 4, 6, 8, 12]), [False, True]
    model = {
        "layers": 7,
        "moe.experts": choose([0, 4]),
        "moe.every": choose([1, 3]),
        "tape.entries": choose([0, 64]),
    }
    model |= {"tie_embeddings": choose(either), "share_layers": choose(either)}
    config = small_config(**{f"model.{key}": value for key, value in model.items()})
    config = choose(list(working_layouts(config.replace({"parallel.interleave": choose([1, 2])}), size)))
    plan, estimate = Plan(config, size), Estimate(config, size)
    for pp_rank, (rank, *_) in enumerate(plan.mesh.grouped_by(lambda place: place.pp)):
        buckets = plan.buckets_of(rank)
        elements = sum(plan.cuts(bucket, rank).shard_length * plan.shard_count(bucket) for bucket in buckets)
        assert estimate.memory(pp_rank)["weights"] == 8 * elements


def test_chunks_and_stacks_are_those_of_the_kernels():
    assert STACK_ELEMENTS == newton_schulz.STACK_ELEMENTS
    assert HEAD_CHUNK_TOKENS == CHUNK_TOKENS


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(16, ""), (64, "parallel.shard_size=8"), (32, "parallel.tp=8"), (32, "parallel.shard_size=1")],
)
def test_among_many_ranks_muons_formula_is_close_to_the_counted_routes(ranks, layout, monkeypatch):
    estimate = Estimate(compose_config(f"model=llama3_1b train.global_batch=64 {layout}".split()), ranks)
    mean, most = (estimate.sent(busiest=each)["muon"] for each in (False, True))
    monkeypatch.setattr("pretrain.planner.muon_traffic.MOST_COUNTED_RANKS", ranks)
    assert mean == pytest.approx(estimate.sent()["muon"], rel=0.05)
    assert most == pytest.approx(estimate.sent(busiest=True)["muon"], rel=0.2)
