"""The calls of torch's GPU kernels, through the real schemas, with CPU stand-ins behind them."""

from unittest.mock import patch

import pytest
import torch
from torch.nn.attention import SDPBackend

from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.kernels.backends import vendor
from pretrain.kernels.backends.strides import head_spacing
from pretrain.kernels.check import compare
from pretrain.kernels.ops.attention import KernelOptions
from pretrain.kernels.registry import Kernels
from pretrain.kernels.samples import ALIGNED, Samples
from pretrain.model.cache import KeyValueCache
from pretrain.model.whole import LanguageModel
from tests.support.configs import random_batch, small_config

CPU, aten = torch.device("cpu"), torch.ops.aten
CHOICES = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


@pytest.fixture(params=CHOICES)
def reached(request, monkeypatch):
    """Each stand-in is torch's CPU flash attention, in the shapes that the GPU op's meta function gives."""
    name, reached = f"_scaled_dot_product_{request.param}_attention", []

    def bound(op, arguments):
        names = [argument.name for argument in getattr(aten, op).default._schema.arguments]
        reached.append(arguments)
        for x in (x for x in arguments[:5] if isinstance(x, torch.Tensor)):
            assert (
                x.data_ptr() % 16 == 0 and x.stride(3) == 1 and not any(each % 8 for each in x.stride()[:3])
            )
        return {"is_causal": False} | dict(zip(names, arguments, strict=False))

    def widened(k, *narrow):  # the CPU's kernel takes one head size
        return (torch.nn.functional.pad(x, (0, k.shape[3] - x.shape[3])) for x in narrow)

    def forward(*arguments, scale=None):
        causal, (q, k, v) = bound(name, arguments)["is_causal"], arguments[:3]
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, *widened(k, v), is_causal=causal, scale=scale
        )
        _, shaped, *rest = getattr(aten, name)(*(x.to("meta") for x in arguments[:3]), *arguments[3:])
        return out[..., : v.shape[3]], lse.reshape(shaped.shape), *rest

    def backward(*arguments, scale=None):
        given, (grad, q, k, v, out, lse) = bound(f"{name}_backward", arguments), arguments[:6]
        assert (given["max_q"], given["max_k"], given["dropout_p"]) == (q.shape[2], k.shape[2], 0)
        assert lse.is_contiguous() and lse.dim() == (4 if request.param == "cudnn" else 3)
        assert grad.transpose(1, 2).is_contiguous() and out.transpose(1, 2).is_contiguous()
        *grads, grad_v = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *widened(k, grad, q, k, v, out), lse.view(q.shape[:3]), 0.0, given["is_causal"], scale=scale
        )
        return *grads, grad_v[..., : v.shape[3]]

    monkeypatch.setattr(vendor, "choice", lambda *arguments: CHOICES[request.param])
    with torch.library._scoped_library("aten", "IMPL") as library, Kernels().in_use():
        library.impl(name, forward, "CPU")
        library.impl(f"{name}_backward", backward, "CPU")
        yield reached


@pytest.mark.parametrize("size", [(37, 83), ALIGNED])
@pytest.mark.parametrize("name", ["attention_forward", "attention_backward"])
def test_the_start_up_samples_reach_causal_and_unmasked_attention(reached, name, size):
    for call in Samples(CPU, torch.bfloat16, *size).calls(name):
        assert compare(name, getattr(vendor, name), call) is None
    assert len(reached) == 3


@pytest.mark.parametrize("name", ["attention_forward", "attention_backward"])
def test_a_scale_narrow_values_and_sinks_are_served_and_a_soft_cap_and_blocks_declined(reached, name):
    for call in Samples(CPU, torch.bfloat16).calls_with_options(name):
        assert compare(name, getattr(vendor, name), call) is None
    assert len(reached) == 2


@pytest.mark.parametrize("skipped", [0, 1])
def test_a_joined_projection_is_copied_only_if_it_is_not_aligned(reached, skipped):
    joined = Samples(CPU, torch.bfloat16).values(2 * 5 * 8 * 16 + skipped)[skipped:].view(2, 5, 8, 16)
    qkv = joined.split([4, 2, 2], 2)
    out, lse = vendor.attention_forward(*qkv, None, KernelOptions(0))
    vendor.attention_backward(out, *qkv, out, lse, None, KernelOptions(0))
    for given, read in zip(2 * qkv, reached[0][:3] + reached[1][1:4], strict=True):
        assert (given.data_ptr() == read.data_ptr()) == (not skipped)


def test_which_layouts_have_a_head_spacing():
    x = torch.empty(2, 5, 8, 16)
    assert [head_spacing(y) for y in (x, x[:, :, 2:5], x[:1, :3, :1], x[:, :1, :2])] == [8, 8, 8, 40]
    uneven = x[:, :3], x[:, :, ::2], x[..., :8], x[..., ::2], x.transpose(1, 2), x[:1, :1].expand(2, 5, 8, 16)
    assert not any(map(head_spacing, uneven))


def test_a_deterministic_run_declines_the_backward(reached):
    with Kernels(deterministic=True).in_use():
        for call in Samples(CPU, torch.bfloat16).calls("attention_backward"):
            assert vendor.attention_backward(*call) is NotImplemented


def test_only_training_reaches_the_kernels_that_plan_each_shape(reached):
    config = small_config(**{"model.head_dim": 16, "train.precision": "fp32", "data.mask_documents": False})
    offered = {name: [kernel] for name, kernel in vendor.load(CPU).items() if name.startswith("attention")}
    batch, ids = random_batch(config, 1, range(7)), torch.zeros(2, 5, dtype=torch.long)
    with patch("pretrain.kernels.choose", return_value=Kernels(True, CPU, False, offered)):
        engine = Engine(config, World(0, 1, CPU))
        engine.initialize()
        engine.score(batch)
        engine.logits(ids, KeyValueCache())
        LanguageModel(config)(ids)
        assert not reached
        engine.forward_backward(batch)
        assert reached


def test_torch_is_asked_once_for_each_layout():
    q = torch.ones(1, 3, 7, 32)
    with patch("torch._fused_sdp_choice", side_effect=torch._fused_sdp_choice) as spy:
        for x in 2 * [q[..., :16], q[..., :16].contiguous(), q.bfloat16()[..., :16]]:
            vendor.choice(x, x, x, True)
    assert spy.call_count == 3


def test_torch_answers_which_kernel_it_would_choose():
    q, k = torch.ones(1, 4, 8, 16), torch.ones(1, 2, 8, 16)
    with torch.no_grad():
        assert vendor.choice(q, k, k, True) == SDPBackend.FLASH_ATTENTION
        with torch.nn.attention.sdpa_kernel(SDPBackend.MATH):
            assert (
                vendor.attention_forward(*(x.transpose(1, 2) for x in (q, k, k)), None, KernelOptions(0))
                is NotImplemented
            )


def test_bf16_products_are_added_in_fp32():
    reached = []

    def addmm(total, a, b, dtype, *, beta=1, alpha=1, out):
        reached.append(dtype)
        return torch.addmm(total, a.to(dtype), b.to(dtype), beta=beta, alpha=alpha, out=out)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("addmm.dtype_out", addmm, "CPU")
        for call in Samples(CPU, torch.bfloat16).calls("matmul_into_"):
            assert compare("matmul_into_", vendor.matmul_into_, call) is None
    assert reached == [torch.float32]
