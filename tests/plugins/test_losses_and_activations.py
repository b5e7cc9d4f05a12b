"""A plugin's loss or activation may be a module, and one that cannot be right is refused with its line."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pretrain
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.errors import UserError
from pretrain.model.plugin_check import check_plugin_layers
from tests.support import plain
from tests.support.configs import random_batch, small_config
from tests.support.plugins import write_plugin
from tests.support.runs import told_once

pytestmark = pytest.mark.usefixtures("place")
RESEARCHERS = f"plugins={Path(__file__).with_name('researchers.py')}"
HERE = r"test_losses_and_activations.py, line \d+.*"
TEMPERATURE = nn.Parameter(torch.ones(()))


def nll(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none")


LOSSES = {
    "must take .logits, targets.": lambda logits: logits.sum(1),
    "one value for each token": lambda x, t: nll(x, t).mean(),
    "no gradient": lambda x, t: nll(x, t).detach(),
    "neither trained nor saved": lambda x, t: nll(x / TEMPERATURE, t),
    "rand draws": lambda x, t: nll(x, t) * (torch.rand(len(t)) > 1e-6),
    "is random": lambda x, t: nll(x, t) * (random.random() > 1e-9),
    "other tokens": lambda x, t: nll(x, t).clamp(max=nll(x, t).quantile(0.9).item()),
    "in its chunk": lambda x, t: nll(x + x.mean(0) - x.mean(0).detach(), t),  # only its gradient
    "fails in backward": lambda x, t: nll(x.exp().mul_(2), t),
    "only in a layer": lambda x, t: pretrain.add_loss(x) or nll(x, t),
}


@pytest.mark.parametrize("told", LOSSES)
def test_a_loss_that_cannot_be_right_is_refused(told):
    pretrain.register_loss("mine")(LOSSES[told])
    with pytest.raises(UserError, match=HERE + told):
        Engine(small_config(**{"train.loss": "mine"}), World.alone())


def gradients(**keys):
    engine, _ = plain.started(small_config(**{"model.layers": 1} | keys))
    engine.forward_backward(random_batch(engine.config, 1, range(7)))
    return plain.tensors(engine, "gradient")


def test_a_loss_that_was_written_for_fp32_is_exact_in_fp64():
    halves = torch.full((301,), 0.5)
    pretrain.register_loss("module")(nn.CrossEntropyLoss(halves, reduction="none"))
    pretrain.register_loss("function")(lambda x, t: F.cross_entropy(x.float(), t, halves, reduction="none"))
    expected = {name: gradient / 2 for name, gradient in gradients().items()}
    for name in ("module", "function"):
        plain.assert_close(gradients(**{"train.loss": name}), expected, 1e-13)


def test_an_activations_parameter_gets_the_gradient_of_its_formula():
    @pretrain.register_activation("scaled")
    class Scaled(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.gains = nn.Parameter(torch.ones(model.ffn_dim))

        def forward(self, gate, up):
            return F.silu(gate) * up * self.gains

    engine, _ = plain.started(small_config(**{"model.layers": 1}))
    expected = gradients()
    down = "layers.0.mlp.down"  # a gain scales one of its columns
    expected["layers.0.mlp.activation.function.gains"] = (expected[down] * plain.tensors(engine)[down]).sum(0)
    plain.assert_close(gradients(**{"model.activation": "scaled"}), expected)


class PerFeature(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.gains = nn.Parameter(torch.ones(model.ffn_dim))

    def forward(self, x):
        return x * self.gains


@pytest.mark.parametrize(
    ("activation", "keys", "told"),
    [
        (lambda x: x * x.softmax(-1), {"parallel.tp": 2}, HERE + "all hidden features"),
        (PerFeature, {"parallel.tp": 2}, HERE + "all hidden features"),
        (PerFeature, {"model.moe.experts": 4}, HERE + "experts cannot hold"),
        (nn.PReLU(), {}, "Register its class"),
    ],
)
def test_an_activation_that_cannot_be_right_is_refused(activation, keys, told):
    pretrain.register_activation("mine")(activation)
    config = small_config(**{"model.activation": "mine"} | keys)
    with pytest.raises(UserError, match=told):
        check_plugin_layers(config, torch.device("cpu"), torch.float32)


def test_they_are_trained_saved_and_resumed(place):
    keys = (RESEARCHERS, "model.activation=learned_swish", "train.loss=weighted", "train.steps=2")
    keys += ("model.attention=dropping_inside", "schedule.decay=0", "train.precision=bf16")
    place.train("whole", *keys)
    place.train("parts", *keys, "train.stop_at=1")
    halfway = place.state("parts")
    place.resume("parts", "--trust-plugins")
    assert place.state("parts") == place.state("whole")
    for name in ("model.layers.0.mlp.activation.function.beta", "model.layers.0.attention.gains"):
        assert halfway[name] != place.state("whole")[name]


def test_one_of_torchs_functions_is_an_activation():
    pretrain.register_activation("mine")(F.gelu)
    plain.assert_close(
        gradients(**{"model.activation": "mine"}), gradients(**{"model.activation": "gelu_exact"})
    )


@pytest.mark.parametrize(("kind", "arguments"), [("schedule", "config, step"), ("reader", "file, field")])
def test_a_function_of_other_arguments_is_told_which_it_needs(place, kind, arguments):
    write_plugin(place.folder / "mine.py", f"import pretrain\npretrain.register_{kind}('mine')(lambda x: x)")
    told = told_once(place.train("a", "plugins=mine.py", status=2))
    assert "mine.py, line 2" in told and f"must take ({arguments}" in told


def test_a_callbacks_hook_with_other_arguments_is_told_before_the_first_step(place):
    code = """
        import pretrain

        @pretrain.register_callback("mine")
        class Mine(pretrain.Callback):
            def on_end(self):
                pass
    """
    write_plugin(place.folder / "mine.py", code)
    assert "mine.py, line 5, in Mine.on_end" in told_once(place.train("a", "plugins=mine.py", status=2))
