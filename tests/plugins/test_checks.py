"""A plugin trains rightly, or is refused with a message that says what to change."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import pretrain
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.errors import UserError
from pretrain.evaluate.generate import Sampling, generate
from pretrain.model.plugin_check import check_plugin_layers
from pretrain.model.whole import LanguageModel
from pretrain.optim.rules.plugin_check import check_plugin_rule
from tests.support.configs import small_config

CPU = torch.device("cpu")
DIM = 24
pytestmark = pytest.mark.usefixtures("place")


def with_feed_forward(forward=None, build=None, **changes):
    """`forward(layer, y, inputs)` edits the built-in layer's output, as [rows, positions, dim]."""

    class Layer(pretrain.FeedForward):
        def __init__(self, parts):
            super().__init__(parts)
            if build:
                build(self, parts)

        def forward(self, x, inputs):
            y = super().forward(x, inputs)
            if not forward:
                return y
            return forward(self, y.view(*inputs.tokens.shape, -1), inputs).reshape(y.shape)

    @pretrain.register_feed_forward("mine")
    class Spec(pretrain.FeedForwardSpec):
        module = Layer

    return small_config(**{"model.feed_forward": "mine"} | changes)


def holding(name, make):
    return lambda layer, parts: setattr(layer, name, make())


def running_mean(layer, y, inputs):
    return y.cumsum(1) / torch.arange(1, y.shape[1] + 1)[:, None]


def count_calls(layer, y, inputs):
    layer.calls += 1
    return y


MISTAKES = {
    "a hook": (lambda layer, y, inputs: pretrain.add_loss(y) or y, None, "only in a plain nn.Module"),
    "a size from the run": (
        None,
        lambda layer, parts: setattr(layer, "table", nn.Parameter(torch.ones(parts.config.data.seq_len))),
        "table depends on the layout, or on a key outside",
    ),
    "frozen in some runs": (
        None,
        lambda layer, parts: layer.requires_grad_(parts.config.data.seq_len != 13),
        "model.freeze",
    ),
    "a hidden parameter": (
        lambda layer, y, inputs: y + layer.hidden[0],
        holding("hidden", lambda: [nn.Parameter(torch.zeros(DIM))]),
        r"parameter of shape \[24\]",
    ),
    "a random table": (
        lambda layer, y, inputs: y * layer.table,
        holding("table", lambda: torch.from_numpy(np.random.default_rng().normal(size=DIM))),
        "two builds from one seed differ",
    ),
    "its own start": (
        None,
        lambda layer, parts: parts["down"].data.zero_(),
        "writes to its described weights",
    ),
    "a buffer": (count_calls, lambda layer, parts: layer.register_buffer("calls", torch.zeros(())), "calls"),
    "dropout": (lambda layer, y, inputs: nn.functional.dropout(y), None, "model.dropout"),
    "the next token": (lambda layer, y, inputs: torch.cat([y[:, 1:], y[:, -1:]], 1), None, "later tokens"),
    "the row's mean": (lambda layer, y, inputs: y - y.mean(1, keepdim=True), None, "later tokens"),
    "other rows": (lambda layer, y, inputs: y - y.mean(0), None, "micro-batch"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_layer_that_cannot_be_right_is_refused(name):
    forward, build, cause = MISTAKES[name]
    with pytest.raises(UserError, match=cause) as refusal:
        Engine(with_feed_forward(forward, build), World(0, 1, CPU))
    assert f"{__file__}, line " in str(refusal.value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "changes",
    [
        {"parallel.cp": 2, "data.mask_documents": True},
        {"model.moe.experts": 4, "model.moe.every": 2, "model.moe.capacity": 1.0, "model.window": 5},
    ],
)
def test_a_layer_that_works_token_by_token_passes(dtype, changes):
    def forward(layer, y, inputs):
        return y * layer.constant.to(y.dtype) * inputs.positions[:, None].cos().to(y.dtype)

    config = with_feed_forward(forward, holding("constant", lambda: torch.linspace(1, 2, DIM)), **changes)
    assert not check_plugin_layers(config, CPU, dtype).mixes_positions


@pytest.mark.parametrize(
    "forward", [running_mean, lambda layer, y, inputs: y * torch.arange(y.shape[1])[:, None]]
)
@pytest.mark.parametrize(
    ("changes", "advice"),
    [({"parallel.cp": 2}, {"parallel.cp": 1}), ({"parallel.tp": 2}, {"parallel.sequence": False})],
)
def test_a_layer_that_needs_whole_sequences_gets_them_or_is_refused(forward, changes, advice):
    config = with_feed_forward(forward, **changes)
    ((key, value),) = advice.items()
    with pytest.raises(UserError, match=f"Use {key}={str(value).lower()}"):
        check_plugin_layers(config, CPU, torch.float64)
    assert check_plugin_layers(config.replace(advice), CPU, torch.float64).mixes_positions


def test_a_split_matrix_is_multiplied_only_with_its_collectives():
    def forward(layer, y, inputs):
        return y @ layer.up.T @ layer.up

    def build(layer, parts):
        layer.up = parts["up"]
        layer.gate_up = nn.Identity()
        layer.activation = layer.down = nn.Identity()

    config = with_feed_forward(forward, build)
    check_plugin_layers(config, CPU, torch.float64)
    with pytest.raises(UserError, match=r"mlp\.up is split by parallel\.tp"):
        check_plugin_layers(config.replace({"parallel.tp": 2}), CPU, torch.float64)


def test_a_mixer_must_honour_document_masks():
    def previous_token(layer, y, inputs):
        starts = 0 if inputs.document_starts is None else inputs.document_starts
        return y + y.roll(1, 1) * (inputs.positions > starts)[..., None]

    masked = {"data.mask_documents": True}
    assert check_plugin_layers(
        with_feed_forward(previous_token, **masked), CPU, torch.float64
    ).mixes_positions
    with pytest.raises(UserError, match="across documents"):
        check_plugin_layers(with_feed_forward(running_mean, **masked), CPU, torch.float64)


def test_a_mixer_generates_what_a_full_pass_gives():
    config = with_feed_forward(lambda *given: 400 * running_mean(*given))
    engine = Engine(config, World(0, 1, CPU))
    engine.initialize()
    model = LanguageModel(config, torch.float64)
    model.load_state_dict({piece.name: piece.data.view(piece.box.shape) for piece in engine.pieces()})
    prompts = [[5, 9, 200], [7, 1]]
    answers = generate(engine, prompts, Sampling(max_new_tokens=6, temperature=0), lambda new: False)
    for ids, answer in zip(copy.deepcopy(prompts), answers, strict=True):
        for _ in answer:
            ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
        assert answer == ids[-6:]


def test_a_function_is_not_compiled_where_its_gradient_may_vanish():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone().mul_(x)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    config = with_feed_forward(lambda layer, y, inputs: Square.apply(y), **{"train.compile": True})
    if torch.__version__ < "2.13":
        with pytest.raises(UserError, match=r"Square.*train\.compile=false"):
            check_plugin_layers(config, CPU, torch.float32)
        config = config.replace({"train.compile": False})
    assert not check_plugin_layers(config, CPU, torch.float32).mixes_positions


def with_rule(direction):
    @pretrain.register_rule("mine")
    class Spec(pretrain.RuleSpec):
        module = type("Rule", (pretrain.UpdateRule,), {"direction": direction})

        def slots(self):
            return ("momentum",)

    return small_config(**{"optim.name": "mine"})


def test_a_rule_keeps_its_state_in_slots_and_works_element_by_element():
    def in_slot(rule, gradient, slots, rates):
        gradient.copy_(slots["momentum"].lerp_(gradient, 0.1) / rates.count)

    def on_self(rule, gradient, slots, rates):
        rule.count = getattr(rule, "count", 0) + 1
        gradient.div_(rule.count)

    def normalized(rule, gradient, slots, rates):
        gradient.div_(gradient.norm())

    check_plugin_rule(with_rule(in_slot), CPU, torch.float32, world_size=2)
    check_plugin_rule(with_rule(normalized), CPU, torch.float32, world_size=1)
    with pytest.raises(UserError, match="outside its slots"):
        check_plugin_rule(with_rule(on_self), CPU, torch.float32, world_size=1)
    with pytest.raises(UserError, match="element by element"):
        check_plugin_rule(with_rule(normalized), CPU, torch.float32, world_size=2)
