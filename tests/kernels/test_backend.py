import logging
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map

from pretrain import kernels
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.kernels import check
from pretrain.kernels import choice as backend
from pretrain.kernels.ops.losses import logit_statistics
from pretrain.kernels.ops.swiglu import swiglu_forward
from pretrain.kernels.registry import PLAIN, Kernels, current
from tests.support.configs import random_batch, small_config
from tests.support.kernels import use_kernels

CPU = torch.device("cpu")


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(backend.log, "handlers", [caplog.handler])
    monkeypatch.setattr(backend.log, "propagate", False)
    caplog.set_level(logging.WARNING, "pretrain")
    return caplog


def slightly_wrong(name):
    def kernel(*call):
        if not any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in call):
            return tree_map(lambda x: x + 1, PLAIN[name](*call))
        return PLAIN[name](
            *(x * 1.001 if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in call)
        )

    return kernel


@pytest.mark.parametrize("name", PLAIN)
def test_the_check_passes_a_right_kernel_and_fails_a_slightly_wrong_one(name):
    assert check.disagreement(name, PLAIN[name], CPU, torch.float32) is None
    wrong = (lambda *call: None) if name.endswith("_") else slightly_wrong(name)
    assert check.disagreement(name, wrong, CPU, torch.float32)


def test_a_failing_kernel_is_replaced_with_a_warning_when_it_is_first_needed(warnings):
    offered = {
        "swiglu_forward": [slightly_wrong("swiglu_forward")],
        "swiglu_backward": [lambda *call: 1 / 0],
        "rms_norm_forward": [lambda x, *rest: torch.full_like(x, torch.nan)],
        "permute_forward": [lambda *call: 1 / 0],  # never used, and so never checked
    }
    chosen = Kernels(True, CPU, False, offered, backend.Checker(CPU, torch.float32, True, None).is_valid)
    x, weight = torch.randn(3, 4, requires_grad=True), torch.ones(2)

    def outcome():
        y = kernels.rms_norm(kernels.joined_swiglu(x), weight, 0.1)
        return y, torch.autograd.grad(y.square().sum(), x)

    wanted = outcome()
    for _ in range(2):
        with chosen.in_use():
            torch.testing.assert_close(outcome(), wanted)
    names = [message.split()[0] for message in warnings.messages]
    assert names == ["swiglu_forward", "rms_norm_forward", "swiglu_backward"]
    assert "ZeroDivisionError" in warnings.messages[2]


def test_a_pass_is_remembered_for_the_same_conditions_and_a_failure_is_not(warnings, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    warnings.set_level(logging.INFO, "pretrain")
    x = torch.ones(1, 1)

    def checks(kernel, call, *conditions):
        spy = mock.Mock(side_effect=kernel, __module__=kernel.__module__)
        checker = backend.Checker(CPU, torch.float32, True, backend.verdict_folder(*conditions))
        return checker.is_valid("dropout_add_forward", spy, call), spy.call_count

    right, wrong = PLAIN["dropout_add_forward"], slightly_wrong("dropout_add_forward")
    assert checks(right, (x, x, 0.1, x), "H100") == (True, 1)  # only the sample with these arguments
    assert "checking dropout_add" in warnings.messages[0]
    assert checks(right, (x, x, 0.1, x), "H100") == (True, 0)
    assert checks(right, (x, None, 0.1, x), "H100") == checks(right, (x, x, 0.1, x), "A100") == (True, 1)
    assert checks(wrong, (x, x, 0.1, x), "H100") == checks(wrong, (x, x, 0.1, x), "H100") == (False, 1)


def test_an_option_is_checked_only_when_a_model_gives_it(warnings):
    def ignores_the_cap(logits, targets, softcap=None):
        return PLAIN["logit_statistics"](logits, targets)

    checker, call = backend.Checker(CPU, torch.float32, True, None), (torch.randn(3, 5), torch.arange(3))
    with Kernels(True, CPU, False, {"logit_statistics": [ignores_the_cap]}, checker.is_valid).in_use():
        logit_statistics(*call, None)
        assert not warnings.messages
        capped = logit_statistics(*call, 0.5)
    assert "failed its check" in warnings.messages[0] and capped[0].max() <= 0.5


def test_a_declined_call_goes_to_the_next_kernel_and_float64_to_plain_torch():
    offered = {"swiglu_forward": [lambda *call: NotImplemented, lambda joined: joined[:, :1] + 7]}
    zeros = torch.zeros(1, 2)
    with Kernels(True, CPU, False, offered).in_use():
        assert swiglu_forward(zeros) == 7
        assert swiglu_forward(zeros.double()) == 0
    assert swiglu_forward(zeros) == 0


def test_reference_installs_no_kernel():
    use_kernels("auto", torch.float32)
    use_kernels("reference", torch.float32)
    assert not current().offered and not current().tuned


def test_each_engine_keeps_its_own_kernels():
    configs = [
        small_config(**{"train.kernels": name, "train.precision": "fp32"}) for name in ("auto", "reference")
    ]
    engines = [Engine(config, World(0, 1, CPU)) for config in configs]
    for engine, tuned in zip(engines, (True, False), strict=True):
        with mock.patch.object(Kernels, "run", autospec=True, side_effect=Kernels.run) as run:
            engine.forward_backward(random_batch(engine.config, 1, range(7)))
        assert ("swiglu_backward" in {call.args[1] for call in run.call_args_list}) == tuned
