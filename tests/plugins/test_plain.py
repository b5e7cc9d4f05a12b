"""A plain `nn.Module` is a layer: it trains as in a plain torch loop, on every layout."""

import functools
import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pretrain
from pretrain.arch.layer import RankSizes
from pretrain.arch.model import model_specs, plain_layers
from pretrain.arch.mup import settings_of
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.evaluate.generate import Sampling, generate
from pretrain.model.whole import LanguageModel
from pretrain.optim.optimizer import Optimizer
from pretrain.plugins import loading
from pretrain.verify.compare import verify
from pretrain.verify.shrink import shrink
from tests.support.configs import random_batch, small_config
from tests.support.layouts import layout
from tests.support.plugins import EXAMPLES, forget_plugins
from tests.support.ranks import run_ranks
from tests.support.runs import SMALL, call, told_once

PLUGINS = [str(Path(__file__).with_name("researchers.py")), str(EXAMPLES / "recurrent.py")]
EVERYTHING = {"model.attention": ["everything", "gqa"], "model.feed_forward": "shifted", "model.layers": 2}


@pytest.fixture(autouse=True)
def plugins(place):
    loading.load(PLUGINS)


def started(**changes):
    engine = Engine(small_config(**changes), World.alone())
    engine.initialize()
    return engine


def weights_of(engine):
    return {piece.name.removeprefix("model."): piece.data.clone() for piece in engine.pieces()}


def whole_batch(config, step):
    return random_batch(config, step, range(config.train.global_batch))


def whole_model(engine, dtype=torch.float64):
    model = LanguageModel(engine.config, dtype)
    model.load_state_dict({f"model.{name}": weight for name, weight in weights_of(engine).items()})
    return model


class PlainModel(nn.Module):
    """One block around the plugin's own class, with the checkpoint's names."""

    def __init__(self, mixer, weights):
        super().__init__()
        self.mixer = mixer.double()
        prefix = "layers.0.attention."
        own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        self.mixer.load_state_dict(own)
        self.weights = {name: nn.Parameter(value) for name, value in weights.items()}
        self.weights |= {prefix + name: value for name, value in self.mixer.named_parameters()}

    def forward(self, ids):
        w = self.weights

        def norm(x, name):
            return F.rms_norm(x, x.shape[-1:], w[name], 1e-5)

        x = w["embedding"][ids]
        x = x + self.mixer(norm(x, "layers.0.attention_norm"))
        hidden = norm(x, "layers.0.mlp_norm")
        hidden = F.silu(hidden @ w["layers.0.mlp.gate"].T) * (hidden @ w["layers.0.mlp.up"].T)
        return norm(x + hidden @ w["layers.0.mlp.down"].T, "final_norm") @ w["head"].T


@pytest.mark.parametrize("name", ["gru", "recurrent"])
def test_it_equals_the_same_module_in_a_plain_torch_loop(name):
    keys = {"model.attention": name, "model.layers": 1, "model.tie_embeddings": False}
    engine = started(**keys | {"optim.name": "adamw", "optim.clip": 0})
    optimizer = Optimizer(engine)
    config = engine.config
    plain = PlainModel(pretrain.registry.ATTENTIONS[name](config.model), weights_of(engine))
    groups = [
        {"params": [weight], "weight_decay": config.optim.weight_decay * (weight.dim() > 1)}
        for weight in plain.weights.values()
    ]
    adamw = torch.optim.AdamW(groups, 0.02, tuple(config.optim.betas), config.optim.eps)
    for step in (1, 2, 3):
        batch = whole_batch(config, step)
        ids = torch.from_numpy(batch.tokens).long()
        loss = F.cross_entropy(plain(ids[:, :-1]).mT, ids[:, 1:])
        adamw.zero_grad()
        loss.backward()
        result = engine.forward_backward(batch)
        assert result.loss == pytest.approx(loss.item(), rel=1e-10)
        for shard in engine.shards:
            expected = plain.weights[shard.spec.name].grad.flatten()
            torch.testing.assert_close(shard.gradient, expected, rtol=1e-8, atol=1e-12)
        adamw.step()
        optimizer.step(0.02, result.grad_norm, step)
    torch.testing.assert_close(weights_of(engine), plain.weights, rtol=1e-8, atol=1e-10)


def test_each_parameter_gets_the_rule_and_the_decay_that_suit_it():
    config = small_config(**EVERYTHING)
    prefix = "layers.0.attention."
    found = {
        name.removeprefix(prefix): (spec.shape, spec.rule(config), settings_of(spec, config).weight_decay > 0)
        for name, spec in model_specs(config.model).items()
        if name.startswith(prefix)
    }
    assert found["lstm.weight_ih_l0"] == ((96, 24), "muon", True)
    assert found["conv.weight"] == ((24, 24, 3), "adamw", True)
    assert found["table.weight"] == ((301, 24), "adamw", True)
    assert found["gain"] == ((1, 1, 24), "adamw", False)
    assert found["scale"] == ((1,), "adamw", False)
    assert found["fixed.weight"][1] == found["features"][1] == "frozen"
    assert "first.weight" in found and not found.keys() & {"tied.weight", "order", "frequencies"}


def test_it_starts_as_its_own_code_says_from_the_seed():
    torch.manual_seed(5)
    before = torch.get_rng_state()
    keys = {"model.attention": "everything", "model.layers": 2}
    first, again, other = (weights_of(started(**keys, **{"train.seed": seed})) for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    for name in ("lstm.weight_ih_l0", "features"):
        weight = first[f"layers.0.attention.{name}"]
        assert not weight.equal(other[f"layers.0.attention.{name}"])
        assert not weight.equal(first[f"layers.1.attention.{name}"])
    assert 0.9 < first["layers.0.attention.lstm.weight_ih_l0"].abs().max() * 24**0.5 <= 1
    assert first["layers.0.attention.scale"].item() == pytest.approx(0.7)
    length, direction = (first[f"layers.0.attention.widen.parametrizations.weight.original{i}"] for i in "01")
    torch.testing.assert_close(length, direction.norm(dim=1, keepdim=True))  # both are from one build


def test_the_hooks_give_the_batchs_mean_and_maximum():
    @pretrain.register_feed_forward("hooked")
    class Hooked(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor(2.0))

        def forward(self, x, tokens):
            pretrain.add_loss(self.weight * tokens)
            pretrain.add_statistic("even", tokens % 2 == 0)
            pretrain.add_statistic("id", -tokens, reduce="max")
            return 0 * x

    engine = started(**{"model.feed_forward": "hooked", "model.layers": 1})
    batch = whole_batch(engine.config, 1)
    ids = batch.tokens[:, :-1]
    expected = {"mlp.aux_loss/0/mean": 2 * ids.mean(), "mlp.even/0/mean": 1 - (ids % 2).mean()}
    assert engine.forward_backward(batch).statistics == pytest.approx(expected | {"mlp.id/0/max": ids.max()})
    (gradient,) = (shard.gradient for shard in engine.shards if shard.spec.name == "layers.0.mlp.weight")
    assert gradient.item() == pytest.approx(ids.mean(), rel=1e-12)


def test_dropout_has_its_rate_and_a_new_mask_for_each_row_call_layer_and_step():
    masks = []

    @pretrain.register_feed_forward("dropping")
    class Dropping(nn.Module):
        def __init__(self, model):
            super().__init__()

        def forward(self, x):
            for inplace in (False, True):
                masks.extend(F.dropout(torch.ones_like(x), 0.25, self.training, inplace))
            return x

    engine = started(**{"model.feed_forward": "dropping"})
    masks.clear()
    for step in (1, 2):
        engine.forward_backward(whole_batch(engine.config, step))
    tokens = torch.cat(masks)
    assert tokens.unique().tolist() == [0, 4 / 3]
    assert tokens.mean().item() == pytest.approx(1, abs=0.01)
    assert len(torch.stack(masks).unique(dim=0)) == len(masks) == 7 * 2 * 3 * 2
    assert len(tokens.unique(dim=0)) > 0.95 * len(tokens)
    masks.clear()
    engine.score(whole_batch(engine.config, 1))
    assert torch.cat(masks).eq(1).all()


def compare_layouts(world, model, layouts):
    """For each layout, its failure and the largest difference of its statistics from one process's."""
    loading.load(PLUGINS)

    def statistics(config, world):
        engine = Engine(config, world)
        engine.initialize()
        rows = engine.rows(config.train.global_batch)
        return engine.forward_backward(random_batch(config, 1, rows)).statistics

    outcomes = {}
    for name, keys in layouts.items():
        config = small_config(**{"train.steps": 2, "train.global_batch": 3} | model | keys)
        expected = statistics(config.replace({"parallel": {}, "train.micro_batch": 3}), World.alone())
        agree = statistics(config, world) == pytest.approx(expected, rel=1e-9)
        outcomes[name] = verify(config, world).failure or (None if agree else "the statistics differ")
    return outcomes


def assert_equal_to_one_process(ranks, model, layouts):
    assert run_ranks(ranks, compare_layouts, model, layouts)[0] == dict.fromkeys(layouts)


TWO_RANKS = {
    "data": layout(shard="parameters") | {"train.micro_batch": 1},  # one rank gets a row of padding
    "tensor": layout(tp=2, sequence_chunks=2),
    "context": layout(cp=2) | {"train.recompute": "full"},
    "pipeline": layout(pp=2, pp_schedule="zero_bubble"),
}
MORE = {
    "whole tokens": layout(tp=2, sequence=False) | {"train.recompute": "selective"},
    "ulysses": layout(cp=2, cp_method="ulysses"),
}
MODELS = {
    "example": {"model.attention": ["recurrent", "gqa"], "model.layers": 2, "model.block": "layer_scale"},
    "documents": {"model.attention": "documents", "model.feed_forward": "sequential", "model.layers": 2}
    | {"data.mask_documents": True},
    "described": {"model.attention": "adapted", "model.feed_forward": "penalized", "model.layers": 2}
    | {"model.block": "layer_scale"},
    "modules": {"model.attention": "dropping_inside", "model.activation": "learned_swish", "model.layers": 2}
    | {"train.loss": "weighted"},
}


def test_it_equals_one_process_on_every_axis():
    assert_equal_to_one_process(2, EVERYTHING, TWO_RANKS)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_other_modules_equal_one_process(name):
    assert_equal_to_one_process(2, MODELS[name], TWO_RANKS | MORE)


@pytest.mark.slow
def test_it_equals_one_process_on_two_axes_at_once():
    assert_equal_to_one_process(4, EVERYTHING, {"both": layout(tp=2, cp=2), "context": layout(cp=4)})


def test_parameters_inside_described_layers_are_trained_unless_frozen():
    engine = started(**MODELS["described"])
    before = weights_of(engine)
    Optimizer(engine).step(0.02, engine.forward_backward(whole_batch(engine.config, 1)).grad_norm, 1)
    after = weights_of(engine)
    assert {"layers.1.gains", "layers.1.attention.adapter.weight", "layers.1.attention.scale"} < after.keys()
    still = {name for name in after if after[name].equal(before[name])}
    assert still == {f"layers.{layer}.{name}" for layer in (0, 1) for name in ("attention.key", "mlp_norm")}


@pytest.mark.slow
def test_a_compiled_block_runs_around_it(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    keys = {"model.attention": ["everything", "adapted"], "model.layers": 2, "train.compile": True}
    keys |= {"model.activation": "learned_swish"}
    config = small_config(**keys | {"train.steps": 2, "train.global_batch": 2})
    assert verify(config, World.alone()).failure is None


@pytest.mark.parametrize("mixer", ["everything", "long_convolution"])
def test_bf16_stays_near_fp64(mixer):
    keys = EVERYTHING | {"model.attention": [mixer, "gqa"]}
    exact, rounded = (started(**keys, **{"train.precision": name}) for name in ("fp64", "bf16"))
    for engine in (exact, rounded):
        engine.forward_backward(whole_batch(engine.config, 1))
    ours, truth = (torch.cat([shard.gradient for shard in engine.shards]) for engine in (rounded, exact))
    assert 0 < (ours - truth).norm() < 0.05 * truth.norm()


@pytest.mark.parametrize("name", ["everything", "chunked"])
def test_it_generates_what_a_full_pass_gives(name):
    @pretrain.register_attention("chunked")
    class OnlyWholeChunks(nn.Module):
        def __init__(self, model):
            super().__init__()

        def forward(self, x, tokens):
            return x.unflatten(1, (-1, 13)).cumsum(2).flatten(1, 2) + tokens[..., None] % 3

    engine = started(**{"model.attention": [name, "gqa"], "model.init_std": 0.3})
    model = whole_model(engine, torch.float32).double()
    prompts = [[5, 9, 200], [7]]
    answers = generate(engine, prompts, Sampling(5), lambda new: False)
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = (prompt + answer + [0] * 13)[:13]
        predicted = model(torch.tensor([ids]))[0].argmax(-1).tolist()
        assert predicted[len(prompt) - 1 :][:5] == answer


def test_under_mup_a_rate_follows_the_axes_that_grow():
    config = small_config(**EVERYTHING, **{"model.base_dim": 6, "optim.name": "adamw"})
    specs = model_specs(config.model)
    expected = {"first.weight": 0.25, "conv.weight": 0.25, "unused.weight": 1, "table.weight": 1, "gain": 1}
    rates = {name: settings_of(specs[f"layers.0.attention.{name}"], config).lr_scale for name in expected}
    assert rates == expected


def test_plan_measures_what_it_keeps_for_backward():
    @pretrain.register_attention("scores")
    class Scores(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(model.dim, model.dim))

        def forward(self, x):
            return (x @ x.mT).tril() @ x @ self.weight

    layer = plain_layers(small_config(**{"model.attention": "scores"}).model)[0]
    for seq_len in (100, 8192):
        sizes = RankSizes(1, False, 24, itemsize=2, sum_itemsize=4, cp=4, seq_len=seq_len)
        assert layer.saved_per_token(sizes) == (24 + seq_len + 24) * 2 * 4  # x, the scores, and the mix


def test_verify_keeps_the_widths_that_a_module_needs():
    @pretrain.register_attention("heads_of_48")
    class Heads(nn.Module):
        def __init__(self, model):
            super().__init__()

        def forward(self, x):
            return x.unflatten(2, (-1, 48)).softmax(-1).flatten(2)

    for name, dim in (("gru", 32), ("heads_of_48", 96)):
        assert shrink(small_config(**{"model.attention": name, "model.dim": 96}), 1).model.dim == dim


KEYS = (f"plugins={PLUGINS[0]}", "model.attention=everything", "model.feed_forward=sequential")


def test_the_commands_take_it(place):
    place.train("whole", *KEYS, "train.steps=4", "schedule.decay=1")
    place.train("parts", *KEYS, "train.steps=4", "schedule.decay=1", "train.stop_at=2")
    forget_plugins()
    assert "--trust-plugins" in told_once(call("generate", "parts", status=2))
    assert "researchers" not in sys.modules
    place.resume("parts", "--trust-plugins")
    call("reshard", "parts", "--to-world-size", 4, "--tp", 2, "--out", "resharded")
    assert place.state("whole") == place.state("parts") == place.state("resharded")
    assert all(value > 0 for value in place.column("parts", "attention.aux_loss/0/mean"))

    ids = torch.arange(20)[None]
    logits = pretrain.load_model("whole")(ids)
    assert logits.equal(pretrain.load_model("whole", "train.seed=7")(ids))
    validation = f"data.validation={place.text}"
    assert json.loads(call("eval", "whole", validation, "--json").stdout)["loss"] > 0
    call("generate", "whole", "--max-new-tokens", 2)
    call("plan", "--world-size", 2, "--device", "H100", *SMALL, *KEYS)
    call("prune", "whole", "--out", "pruned")
    for kind in ("transformers", "gguf"):
        assert "everything" in told_once(call("export", "whole", "--format", kind, "--out", "out", status=2))
