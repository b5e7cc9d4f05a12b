"""The feed-forward layers' activations other than SwiGLU."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.gradients import Function
from pretrain.kernels.precision import upcast
from pretrain.kernels.registry import Call, op, primitive
from pretrain.kernels.samples import Samples, samples

ACTIVATIONS = "geglu", "clamped_glu", "relu2", "gelu", "gelu_exact"  # the C++ numbers them in this order
GATED = ACTIVATIONS[:2]
CLAMPED_GLU_ALPHA = 1.702


# The reference, differentiated by autograd


def plain_activate(x: Tensor, kind: str, limit: float) -> Tensor:
    """One of ACTIVATIONS. The gated ones take [..., gate | up], and only the clamped GLU has a `limit`."""
    gate, *up = upcast(x).tensor_split(1 + (kind in GATED), -1)
    if kind == "clamped_glu":
        gate = torch.where(gate > limit, limit, gate)
        up = [torch.where(up[0].abs() > limit, limit * up[0].detach().sign(), up[0]) + 1]
        y = gate * (CLAMPED_GLU_ALPHA * gate).sigmoid()
    elif kind == "relu2":
        y = gate.relu().square()
    else:
        y = F.gelu(gate, approximate="none" if kind == "gelu_exact" else "tanh")
    return (y * up[0] if up else y).to(x.dtype)


# The primitives


@primitive()
def activation_forward(x: Tensor, kind: str, limit: float) -> Tensor:
    return plain_activate(x, kind, limit).contiguous()


@primitive()
def activation_backward(grad: Tensor, x: Tensor, kind: str, limit: float) -> Tensor:
    grad = upcast(grad)
    (gate, *up) = upcast(x).tensor_split(1 + (kind in GATED), -1)
    if kind == "clamped_glu":
        clamped = gate.clamp_max(limit)
        steep = CLAMPED_GLU_ALPHA * clamped
        slope = torch.ops.aten.silu_backward(grad, steep) * (gate <= limit)
        grads = [
            slope * (up[0].clamp(-limit, limit) + 1),
            grad * clamped * steep.sigmoid() * (up[0].abs() <= limit),
        ]
    elif kind == "relu2":
        grads = [2 * grad * gate.relu()]
    else:
        form = "none" if kind == "gelu_exact" else "tanh"
        slope = torch.ops.aten.gelu_backward(grad, gate, approximate=form)
        grads = [slope * up[0], grad * F.gelu(gate, approximate=form)] if up else [slope]
    return torch.cat(grads, -1).to(x.dtype).contiguous()


# The ops


class _Activation(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, limit: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kind = kind
        ctx.limit = limit
        return activation_forward(x, kind, limit)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return activation_backward(grad, x, ctx.kind, ctx.limit), None, None


@op(plain_activate)
def _activate(x: Tensor, kind: str, limit: float) -> Tensor:
    return _Activation.apply(x, kind, limit)


def joined_geglu(joined: Tensor) -> Tensor:
    """[..., gate | up] -> gelu(gate) * up"""
    return _activate(joined, "geglu", 0.0)


def joined_clamped_glu(joined: Tensor, limit: float = 7.0) -> Tensor:
    """gpt-oss's: [..., gate | up] -> g * sigmoid(1.702 g) * (clamp(up, ±limit) + 1), g = min(gate, limit)"""
    return _activate(joined, "clamped_glu", float(limit))


def relu2(x: Tensor) -> Tensor:
    return _activate(x, "relu2", 0.0)


def gelu(x: Tensor) -> Tensor:
    """The tanh form."""
    return _activate(x, "gelu", 0.0)


def gelu_exact(x: Tensor) -> Tensor:
    return _activate(x, "gelu_exact", 0.0)


# Sample calls, on which a backend's kernels are checked


@samples("activation_forward", "activation_backward")
def _activations_samples(make: Samples) -> Iterator[Call]:
    for kind in ACTIVATIONS:
        x = 4 * make.values(make.rows, (1 + (kind in GATED)) * make.width)
        yield "activation_forward", x, kind, 3.0
        yield "activation_backward", make.strided(make.rows, make.width), x, kind, 3.0
