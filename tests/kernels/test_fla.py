"""What lies between our primitives and fla-core's functions, whose kernels run only on a GPU."""

import pytest
import torch

from pretrain.arch import fla as versions
from pretrain.kernels import check
from pretrain.kernels.backends import fla
from pretrain.kernels.ops.recurrence import plain_recurrence
from pretrain.kernels.registry import Kernels
from pretrain.kernels.samples import Samples

CPU = torch.device("cpu")


def as_fla_documents_it(rule, arguments):
    """It knows nothing of documents. `chunk_simple_gla` has no β, and a key for every head."""
    q, k, v, g, state = (arguments[name] for name in ("q", "k", "v", "g", "initial_state"))
    assert g.dim() == 3 + (rule == "kda") and (rule != "mamba2" or q.shape[2] == v.shape[2])
    beta = torch.ones_like(g) if rule == "mamba2" else arguments["beta"]
    return plain_recurrence(rule, q, k, v, g.view(*beta.shape, -1), beta, None, state)


@pytest.mark.parametrize("name", fla.FLA)
def test_each_call_passes_the_start_up_check_or_is_declined(name, monkeypatch):
    monkeypatch.setattr(fla, "_run", as_fla_documents_it)
    kernel = fla.FLA[name]
    for call in Samples(CPU, torch.bfloat16, 70, 64).calls(name):
        assert kernel(*call) is not NotImplemented
        assert check.compare(name, kernel, call) is None
    with Kernels(deterministic=True).in_use():
        assert kernel(*call) is NotImplemented
    for dtype, width in (torch.float32, 64), (torch.bfloat16, 83), (torch.bfloat16, 2048):
        assert kernel(*Samples(CPU, dtype, 3, width).calls(name)[0]) is NotImplemented
    assert kernel(*Samples(CPU, torch.bfloat16, 1, 64).calls(name)[0]) is NotImplemented  # generation


@pytest.mark.parametrize(
    ("packages", "lacking"),
    [
        ({"triton": "3.8.0"}, "pip install"),
        ({"fla-core": "0.6.2", "triton": "3.7.0+git1"}, "in place of 3.7.0"),
        ({"fla-core": "0.6.2", "triton": "3.10.0"}, None),
    ],
)
def test_it_is_not_used_with_a_triton_that_miscompiles_it(packages, lacking, monkeypatch):
    monkeypatch.setattr(versions, "installed", packages.get)
    answer = versions.fla_lacks.__wrapped__()
    assert lacking in answer if lacking else answer is None
    monkeypatch.undo()
    assert versions.installed("no-such-package") is None
