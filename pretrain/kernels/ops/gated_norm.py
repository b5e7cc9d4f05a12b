"""RMSNorm by groups of features, with a gate: the last step of a recurrent layer."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.gradients import Function
from pretrain.kernels.ops.norms import inverse_rms
from pretrain.kernels.precision import new_tensor, upcast
from pretrain.kernels.registry import Call, op, primitive
from pretrain.kernels.samples import Samples, samples

# norm(x) * silu(gate), norm(x) * sigmoid(gate), and norm(x * silu(gate))
GATINGS = ("silu", "sigmoid", "silu_first")

# The reference, differentiated by autograd


def plain_gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, gating: str) -> Tensor:
    gated = x * (upcast(gate).sigmoid() if gating == "sigmoid" else F.silu(upcast(gate)))
    return (gated * inverse_rms(gated if gating == "silu_first" else x, eps) * weight).to(x.dtype)


# The primitives


@primitive()
def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, gating: str) -> Tensor:
    return plain_gated_norm(x, gate, weight, eps, gating).contiguous()


@primitive()
def gated_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gating: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the gate and the weight. The last is in fp32."""
    sigmoid = upcast(gate).sigmoid()
    if gating == "sigmoid":
        factor = sigmoid
        slope = sigmoid * (1 - sigmoid)
    else:
        factor = gate * sigmoid
        slope = sigmoid + factor * (1 - sigmoid)
    gated = x * factor
    scale = inverse_rms(gated if gating == "silu_first" else x, eps)
    scaled = grad * scale
    grad_weight = (scaled * gated).sum_to_size(weight.shape)
    grad_gated = scaled * weight
    along = (grad_gated * gated).mean(-1, keepdim=True) * scale.square()  # through the scale
    if gating == "silu_first":
        grad_gated = grad_gated - gated * along
        grad_x = grad_gated * factor
    else:
        grad_x = grad_gated * factor - x * along
    return new_tensor(grad_x, x.dtype), new_tensor(grad_gated * x * slope, x.dtype), grad_weight.contiguous()


# The ops


class _GatedNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gating: str) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.options = eps, gating
        return gated_norm_forward(x, gate, weight, eps, gating)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *gated_norm_backward(grad, *ctx.saved_tensors, *ctx.options), None, None


@op(plain_gated_norm)
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, gating: str) -> Tensor:
    """x and the gate are [tokens, groups, size]. The weight is [groups, size], or [size] for all alike."""
    return _GatedNorm.apply(x, gate, weight, eps, gating)


# Sample calls, on which a backend's kernels are checked


@samples("gated_norm_forward", "gated_norm_backward")
def _gated_norm_samples(make: Samples) -> Iterator[Call]:
    shape = make.rows, 3, make.width
    x = make.values(*shape)
    gate = make.strided(make.rows, 3 * make.width).mul_(3).unflatten(1, (3, make.width))
    for gating in GATINGS:
        weight = make.values(*shape[1:]) if gating == "silu_first" else make.values(make.width)
        yield "gated_norm_forward", x, gate, weight, 0.1, gating
        yield "gated_norm_backward", make.values(*shape), x, gate, weight, 0.1, gating
