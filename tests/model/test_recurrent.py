"""Gated DeltaNet, KDA, Mamba-2 and the gated convolution, as layers of a model."""

import random

import numpy as np
import pytest
import torch

from pretrain.arch.model import model_specs, unit_flops
from pretrain.arch.mup import initial_std, settings_of
from pretrain.arch.traits import differing_traits
from pretrain.comm.world import World
from pretrain.config.changes import changes
from pretrain.config.unused import unused_keys
from pretrain.engine.engine import Engine
from pretrain.errors import UserError
from pretrain.model.cache import KeyValueCache
from pretrain.model.randomness import initial_values
from pretrain.model.whole import LanguageModel, plain_inputs
from pretrain.scale.check_sizes import sized
from pretrain.sharding.boxes import Box
from pretrain.sharding.checks import layout_problem
from pretrain.verify.compare import verify
from pretrain.verify.shrink import shrink
from tests.engine.test_devices_and_compile import verify_compiled
from tests.support.configs import random_batch, small_config
from tests.support.layouts import AWKWARD, layout
from tests.support.ranks import run_ranks

ALL = {
    "model.attention": ["gdn", "kda", "mamba2", "conv", "gqa"],
    "model.layers": 5,
    "model.init_std": 0.3,
    "model.gdn.key_heads": 3,
    "model.gdn.key_dim": 3,
    "model.gdn.value_dim": 5,
    "model.gdn.negative_eigenvalues": True,
    "model.mamba2": {"heads": 6, "groups": 3, "state_dim": 7, "bias": True, "max_step": 0.1},
    "model.conv.bias": True,
}
UNLIKE_BLOCKS = {
    "model.attention": ["mamba2", "none", "gqa"],
    "model.feed_forward": ["none", "moe", "mlp"],
    "model.norm_placement": ["pre", "post", "sandwich"],
    "model.moe": {"experts": 4, "latent_dim": 7, "shared_experts": 1, "shared_gate": True},
    "model.layers": 3,
    "model.mtp": True,
}


def started():
    engine = Engine(small_config(**ALL), World.alone())
    engine.initialize()
    model = LanguageModel(engine.config, torch.float64)
    model.load_state_dict({piece.name: piece.data for piece in engine.pieces()})
    return engine, model


def test_a_cached_pass_gives_the_logits_of_a_full_one():
    """Rows of different lengths, one with no prompt, one that is refilled, and one that is dropped."""
    engine, model = started()
    draw = random.Random(0)
    rows = [[draw.randrange(301) for _ in range(length)] for length in (70, 0, 2)]
    cache = KeyValueCache()
    for row, prompt in enumerate(rows):
        cache.refill(row, list(prompt))
    for step in range(6):
        if step == 2:
            rows[0] = [7, 8, 9, 10, 11]
            cache.refill(0, list(rows[0]))
        if step == 4:
            rows = [rows[0], rows[2]]
            cache.keep([0, 2])
        for row in rows:
            row.append(draw.randrange(301))
        cached = engine.logits(torch.tensor([row[-1:] for row in rows]), cache)
        full = torch.stack([model(torch.tensor([row]))[0, -1] for row in rows])
        torch.testing.assert_close(cached, full, rtol=0, atol=1e-10)


def test_the_state_of_generation_does_not_grow():
    engine = Engine(small_config(**ALL | {"model.layers": 4}), World.alone())

    def bytes_after(length):
        cache = KeyValueCache()
        cache.refill(0, [1] * length)
        engine.logits(torch.tensor([[2]]), cache)
        assert not cache._layers
        return sum(state.untyped_storage().nbytes() for state in cache._states[0].values())

    assert bytes_after(1) == bytes_after(200) > 0


def test_a_packed_document_gets_the_logits_that_it_gets_alone():
    _, model = started()
    lengths = [5, 1, 58, 2, 70]
    ids = torch.randint(301, (1, sum(lengths)), generator=torch.Generator().manual_seed(0))
    starts = torch.tensor(np.repeat(np.cumsum([0, *lengths[:-1]]), lengths), dtype=torch.int32)
    inputs = plain_inputs(model.config.model, ids, torch.float64)._replace(document_starts=starts[None])
    *layers, head = model._units
    x = None
    for layer in layers:
        x = layer(x, inputs)
    alone = torch.cat([model(document)[0] for document in ids.split(lengths, 1)])
    torch.testing.assert_close(head.logits(x), alone, rtol=0, atol=1e-10)
    assert (model(ids)[0] - alone).abs().max() > 0.01


def drawn_case(seed, ranks):
    """A mix of layers with head counts that the ranks need not divide, and a layout that works."""
    draw = random.Random(seed)
    while True:
        kinds = draw.sample(["gdn", "kda", "mamba2", "conv", "gqa"], draw.randint(1, 4))
        key_heads, groups = draw.choice([1, 2, 3]), draw.choice([1, 2, 3])
        tp, cp, pp, ep = (draw.choice([1, 1, 2, 2, 4]) for _ in range(4))
        keys = AWKWARD | {
            "model.attention": kinds,
            "model.heads": 4,
            "model.layers": max(len(kinds), pp),
            "model.gdn": {"key_heads": key_heads, "heads": key_heads * draw.randint(1, 4), "value_dim": 5},
            "model.kda": {"heads": draw.randint(1, 6), "head_dim": 3, "conv_size": draw.randint(1, 5)},
            "model.mamba2": {"groups": groups, "heads": groups * draw.randint(1, 4), "bias": seed % 2 == 0},
            "model.conv": {"size": draw.randint(1, 6), "bias": seed % 2 == 1},
            "model.moe.experts": 4 * (ep > 1),
            "model.base_dim": draw.choice([None, 12]),
            "data.seq_len": draw.choice([8, 13, 29]),
            "data.mask_documents": draw.random() < 0.6,
            "optim.split_heads": draw.random() < 0.3,
            "train.steps": 2,
            "train.global_batch": 3,
            "train.recompute": draw.choice(["none", "none", "full"]),
        }
        keys |= layout(tp=tp, cp=cp, pp=pp, ep=ep, sequence=draw.random() < 0.7)
        keys |= layout(
            cp_method=draw.choice(["ring", "ulysses"]),
            shard=draw.choice(["optimizer", "parameters"]),
            pp_schedule=draw.choice(["1f1b", "zero_bubble"]),
        )
        if not layout_problem(small_config(**keys), ranks):
            return keys


def largest_errors(world, cases):
    verdicts = [verify(small_config(**keys), world) for keys in cases]
    return [each.failure or max(found.size for found in each.largest.values()) for each in verdicts]


def assert_all_equal_one_process(ranks, cases):
    for keys, error in zip(cases, run_ranks(ranks, largest_errors, cases)[0], strict=True):
        assert isinstance(error, float) and error < 1e-8, (keys, error)


def test_each_split_of_the_heads_and_of_the_sequence_equals_one_process():
    common = AWKWARD | ALL | {"model.heads": 4, "model.gdn.heads": 6, "train.steps": 2}
    common |= {"train.global_batch": 2}
    cases = [
        # Each rank has heads of two groups, and two ranks have the same ones. All share KDA's.
        layout(tp=4) | {"model.kda.heads": 3},
        # Fewer groups and key heads than ranks.
        layout(tp=4) | {"model.gdn.heads": 4, "model.gdn.key_heads": 2, "model.mamba2": {"groups": 2}},
        layout(cp=4) | {"data.seq_len": 16},  # chunks are shorter than the convolution
        layout(cp=2, tp=2, cp_method="ulysses") | {"model.gdn.key_heads": 2, "model.mamba2": {"groups": 2}},
        layout(tp=2) | {"model.qk_norm": False, "optim.qk_clip": 0.1},
        layout(cp=2, ep=2) | UNLIKE_BLOCKS,
    ]
    assert_all_equal_one_process(4, [common | case for case in cases])


@pytest.mark.slow
def test_drawn_mixes_of_layers_and_layouts_equal_one_process():
    assert_all_equal_one_process(4, [drawn_case(seed, 4) for seed in range(12)])


@pytest.mark.slow
def test_each_kind_compiles_as_one_graph_with_its_collectives():
    keys = ALL | layout(cp=2) | {"model.layers": 4, "train.steps": 2, "train.global_batch": 2}
    assert run_ranks(2, verify_compiled, keys, "aot_eager")[0] == (None, 4)


def first_gradients(**keys):
    engine = Engine(small_config(**keys), World.alone())
    engine.initialize()
    engine.forward_backward(random_batch(engine.config, 1, range(engine.config.train.global_batch)))
    return {shard.spec.name: shard.gradient.double() for shard in engine.shards}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1), ("fp8", 0.5)])
def test_the_kernels_give_the_gradients_of_autograd_in_float64(precision, tolerance):
    keys = {"model.attention": ALL["model.attention"], "model.layers": 4, "model.dim": 128, "model.heads": 4}
    keys |= {"model.head_dim": 32, "data.seq_len": 70, "data.mask_documents": True, "train.global_batch": 1}
    exact = first_gradients(**keys | {"train.kernels": "reference"})
    for name, gradient in first_gradients(**keys | {"train.precision": precision}).items():
        if precision != "fp8" or len(gradient) > 100:  # a few sums that cancel are all noise there
            assert (gradient - exact[name]).norm() < tolerance * exact[name].norm(), name


def test_muon_takes_the_wide_matrices_and_the_decays_start_where_heads_remember():
    config = small_config(**ALL | {"model.heads": 600})
    specs = {
        name.split(".")[-1]: spec for name, spec in model_specs(config.model).items() if ".0.att" in name
    }
    by_muon = {name for name, spec in specs.items() if spec.rule(config) == "muon"}
    assert by_muon == {"query", "key", "value", "gate", "output"}
    assert not any(settings_of(specs[name], config).weight_decay for name in ("a_log", "dt_bias"))

    a_log, dt_bias = (
        initial_values(specs[name], Box.whole((600,)), 0, 0.02) for name in ("a_log", "dt_bias")
    )
    assert np.quantile(np.exp(a_log), [0, 0.5, 1]) == pytest.approx([1, 8.5, 16], rel=0.15)
    assert np.quantile(np.logaddexp(0, dt_bias), [0, 0.5, 1]) == pytest.approx([1e-3, 1e-2, 0.1], rel=0.25)


def test_mup_scales_what_sums_over_the_width_and_nothing_else():
    base = small_config(**ALL | {"model.base_dim": 24, "optim.name": "adamw"})
    wide = sized(base, "width", 96)
    assert (wide.model.gdn.key_heads, wide.model.mamba2.heads, wide.model.mamba2.groups) == (12, 24, 3)
    for name, spec in model_specs(wide.model).items():
        if ".attention." in name and not spec.is_vector:
            reads_width = spec.shape[-1] != model_specs(base.model)[name].shape[-1]
            assert settings_of(spec, wide).lr_scale == pytest.approx(1 / 4 if reads_width else 1), name
            assert initial_std(spec, wide.model) == pytest.approx(0.15 if reads_width else 0.3), name


def test_the_flops_of_a_token_do_not_depend_on_the_length():
    model = small_config(**{"model.attention": "gdn"}).model
    weights = sum(spec.size for spec in model_specs(model).values() if spec.units == (1,))
    assert unit_flops(model, 16)[1] == unit_flops(model, 16384)[1] == 6 * weights + 18 * 6 * 4 * 4


def test_a_default_that_is_spelled_out_changes_nothing():
    short = small_config(**{"model.attention": "gdn"})
    spelled = short.replace({"model.gdn": {"heads": 6, "key_dim": 4, "value_dim": 4}})
    assert not changes(short, spelled) and not differing_traits(short.model, spelled.model)
    other = short.replace({"model.gdn.negative_eigenvalues": True})
    assert differing_traits(short.model, other.model) == ["gdn.negative_eigenvalues"]


def test_keys_of_absent_layers_are_named():
    keys = {
        "model.attention": "gdn",
        "model.kda.heads": 2,
        "model.window": 4,
        "model.value_embeddings_every": 2,
    }
    named = {sentence.split()[0] for sentence in unused_keys(small_config(**keys), 5)}
    assert named == keys.keys() - {"model.attention"}


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"model.attention": "gdn", "model.gdn.key_heads": 4}, "Use model.gdn.key_heads=3"),
        ({"model.attention": "mamba2", "model.mamba2.groups": 5}, "Use model.mamba2.groups=4"),
        ({"model.mamba2": {"min_step": 0.2, "max_step": 0.1}}, "Use model.mamba2.max_step=null"),
        ({"model.attention": "kda", "optim.qk_clip": 10.0}, "Use optim.qk_clip=0"),
        (
            {"model.attention": "conv", "model.sparse_attention.block": 4},
            "Use model.sparse_attention.block=0",
        ),
    ],
)
def test_a_mistake_is_refused_with_a_value_that_works(keys, advice):
    with pytest.raises(UserError, match=advice):
        small_config(**keys)


@pytest.mark.parametrize("kinds", [["gdn", "kda", "mamba2", "conv"], ["gdn", "gqa"]])
def test_verify_shrinks_the_widths_and_keeps_the_counts_of_heads(kinds):
    keys = {"model.attention": kinds, "model.dim": 1536, "model.head_dim": None, "model.rope_dim": 64}
    large = small_config(**keys | {"model.layers": 4, "model.gdn.key_heads": 3})
    small = shrink(large, 1).model
    assert max(spec.size for spec in model_specs(small).values()) < 10_000
    assert (small.mixer_keys("gdn").heads, small.mixer_keys("gdn").key_heads) == (6, 3)
