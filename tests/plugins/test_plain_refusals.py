"""A plain module that cannot be right is refused with its file, its line and what to change."""

import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import pretrain
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.errors import UserError
from tests.support.configs import small_config
from tests.support.plugins import write_plugin
from tests.support.runs import SMALL, call, told_once

DIM = 24
SHARED = nn.Linear(DIM, DIM)
pytestmark = pytest.mark.usefixtures("place")


def with_mixer(make, forward, **changes):
    """`make()` gives the module's one member, and `forward(member, x)` its output."""

    @pretrain.register_attention("mine")
    class Mine(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.member = make()

        def forward(self, x):
            return forward(self.member, x)

    return small_config(**{"model.attention": "mine", "model.layers": 1} | changes)


def called(member, x):
    return member(x)


def first_result(member, x):
    return member(x)[0]


def zeros():
    linear = nn.Linear(DIM, DIM)
    nn.init.zeros_(linear.weight)
    return linear


def with_hook():
    weight = nn.Parameter(torch.ones(DIM))
    weight.register_hook(torch.sign)
    return weight


def unseeded():
    return nn.Parameter(torch.from_numpy(np.random.default_rng().normal(size=DIM)))


def attention():
    return nn.MultiheadAttention(DIM, 2, batch_first=True)


def masked(member, x):
    return member(x, x, x, attn_mask=torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1))[0]


def causal_in_training(member, x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=member.training)


def reporting(report):
    return nn.Identity, lambda member, x: report(x) or x


MISTAKES = {
    "no mask": (attention, lambda member, x: member(x, x, x)[0], "later tokens"),
    "a centred convolution": (lambda: nn.Conv1d(DIM, DIM, 3, padding=1), lambda m, x: m(x.mT).mT, "later"),
    "a faint leak": (nn.Identity, lambda member, x: x + 1e-4 * x.roll(-1, 1), "later tokens"),
    "a leak behind zeros": (zeros, lambda member, x: member(x.flip(1)), "later tokens"),
    "a leak in evaluation": (nn.Identity, causal_in_training, "later tokens"),
    "time first": (lambda: nn.GRU(DIM, DIM), first_result, "batch_first=True"),
    "batch norm": (lambda: nn.BatchNorm1d(DIM), lambda m, x: m(x.mT).mT, "member is a BatchNorm1d"),
    "the length": (nn.Identity, lambda member, x: x.cumsum(1) / x.shape[1], "how many tokens follow"),
    "a buffer": (
        lambda: parametrizations.spectral_norm(nn.Linear(DIM, DIM)),
        called,
        "buffer member.parametrizations.weight.0._u changes",
    ),
    "a clamp": (zeros, lambda m, x: x * m.bias.data.mul_(0.5), "parameter member.bias changes"),
    "a count": (list, lambda calls, x: calls.append(1) or x * len(calls), "holds state"),
    "a warm-up": (nn.Identity, lambda m, x: setattr(m, "n", getattr(m, "n", 0) + 1) or x, "member.n changes"),
    "the first batch": (dict, lambda kept, x: x - kept.setdefault("mean", x.mean().item()), "keep nothing"),
    "noise": (nn.Identity, lambda member, x: x + member.training * torch.randn_like(x), "randn_like draws"),
    "layer drop": (nn.Identity, lambda member, x: x * (random.random() > 1e-9), "draws random numbers"),
    "a bare tensor": (lambda: torch.ones(DIM, requires_grad=True), torch.mul, "Wrap it in nn.Parameter"),
    "dropout always": (nn.Identity, lambda member, x: F.dropout(x), "training=self.training"),
    "dropout of weights": (nn.Dropout, lambda m, x: x * m(torch.ones(DIM)), "rows as the first"),
    "dropout of shared weights": (nn.Dropout, lambda m, x: x @ m(torch.ones(DIM, DIM)), "its place"),
    "dropout with no gradient": (nn.Dropout, lambda m, x: torch.no_grad()(m)(x), "under no_grad"),
    "dropout run twice": (nn.Dropout, lambda m, x: checkpoint(m, x, use_reentrant=False), "backward fails"),
    "in place": (nn.Identity, lambda member, x: x.sigmoid().add_(1), "backward fails.*inplace"),
    "a list": (lambda: [nn.Parameter(torch.ones(DIM))], lambda m, x: x * m[0], "nn.ParameterList"),
    "a global": (lambda: SHARED, called, "member.weight is made outside __init__"),
    "lazy": (lambda: nn.LazyLinear(DIM), called, "no shape until"),
    "complex": (lambda: nn.Parameter(torch.ones(DIM) * 1j), called, "view_as_real"),
    "a gradient hook": (with_hook, torch.mul, "gradient hook"),
    "its own generator": (unseeded, torch.mul, "two builds from one seed"),
    "a tuple": (lambda: nn.GRU(DIM, DIM, batch_first=True), called, r"returns a tuple.*\[0\]"),
    "another width": (lambda: nn.Linear(DIM, 5), called, r"turns \[2, 13, 24\] into \[2, 13, 5\]"),
    "a batch's variance": (*reporting(lambda x: pretrain.add_loss(x.mean(1).var())), "aux_loss combines"),
    "a sum": (*reporting(lambda x: pretrain.add_statistic("size", x.abs().sum())), "size combines"),
    "a number": (*reporting(lambda x: pretrain.add_loss(1.0)), "takes a tensor"),
    "no name": (*reporting(lambda x: pretrain.add_statistic("a/b", x)), "needs a name"),
    "a median": (*reporting(lambda x: pretrain.add_statistic("x", x, "median")), 'reduce="max"'),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_module_that_cannot_be_right_is_refused(name):
    make, forward, cause = MISTAKES[name]
    with pytest.raises(UserError, match=rf"{re.escape(__file__)}, line \d+, in .*{cause}"):
        Engine(with_mixer(make, forward), World.alone())


@pytest.mark.parametrize(
    ("make", "forward", "keys", "cause"),
    [
        (attention, masked, {"data.mask_documents": True}, "document_ids.*data.mask_documents=false"),
        (zeros, called, {"optim.hyperball": True}, "member.weight starts at 0"),
    ],
)
def test_some_are_refused_only_beside_a_key(make, forward, keys, cause):
    Engine(with_mixer(make, forward), World.alone())
    with pytest.raises(UserError, match=cause):
        Engine(with_mixer(make, forward, **keys), World.alone())


def test_a_module_that_cannot_run_in_fp64_is_still_checked():
    def only_bf16(member, x):
        assert x.dtype != torch.float64
        return x.flip(1)

    with pytest.raises(UserError, match="later tokens"):
        Engine(with_mixer(nn.Identity, only_bf16, **{"train.precision": "bf16"}), World.alone())


PLUGIN = """
    import pretrain
    from torch import nn

    @pretrain.register_attention("mine")
    class Mine(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.linear = nn.Linear(model.dim, model.dim)

        def forward(self, x):
            return self.linear(x)
"""
KEYS = ("plugins=mine.py", "model.attention=mine")


@pytest.mark.parametrize(
    ("right", "wrong", "told"),
    [
        ("(self, model)", "(self, dim, heads)", "line 6, in Mine.__init__: it is built from the model's"),
        ("model.dim)", "model.width)", "line 8, raised AttributeError"),
        ("(self, x)", "(self, x, inputs)", "line 10, in Mine.forward: it is called with"),
        ("linear(x)", "linear(x.mT.mT[..., 1:])", "line 11, raised RuntimeError"),
    ],
)
def test_the_command_ends_with_the_file_and_the_line(place, right, wrong, told):
    plugin = write_plugin(place.folder / "mine.py", PLUGIN.replace(right, wrong))
    planned = call("plan", "--world-size", 2, "--device", "H100", *SMALL, *KEYS, status=2)
    for result in (place.train("a", *KEYS, status=2), planned):
        assert f"{plugin}, {told}" in told_once(result)


@pytest.mark.slow
def test_two_ranks_tell_it_once(place):
    write_plugin(place.folder / "mine.py", PLUGIN.replace("linear(x)", "linear(x.flip(1))"))
    words = [sys.executable, "-m", "pretrain", *place.words("a", "--nproc", "2", *KEYS)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2 and "line 10, in Mine.forward: a token's output" in told_once(result)


def test_a_built_in_model_is_planned_without_torch():
    code = """if True:
        import sys
        from pretrain.cli.main import run
        assert run(["plan", "--world-size", "8", "--device", "H100", "model=llama3_1b"]) == 0
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
