"""SwiGLU, on the joined output of the gate and up projections."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.gradients import Function
from pretrain.kernels.precision import new_tensor, upcast
from pretrain.kernels.registry import Call, op, primitive
from pretrain.kernels.samples import Samples, samples

# The reference, differentiated by autograd


def plain_joined_swiglu(joined: Tensor) -> Tensor:
    gate, up = joined.tensor_split(2, -1)
    return (F.silu(upcast(gate)) * up).to(gate.dtype)


# The primitives


@primitive()
def swiglu_forward(joined: Tensor) -> Tensor:
    """[tokens, gate | up] -> [tokens, width]"""
    return plain_joined_swiglu(joined).contiguous()


@primitive()
def swiglu_backward(grad: Tensor, joined: Tensor) -> Tensor:
    gate, up = joined.tensor_split(2, -1)
    sigmoid = upcast(gate).sigmoid()
    silu = gate * sigmoid
    return new_tensor(
        torch.cat([(sigmoid + silu * (1 - sigmoid)) * grad * up, silu * grad], -1), joined.dtype
    )


# The ops


class _SwiGlu(Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor) -> Tensor:
        ctx.save_for_backward(joined)
        return swiglu_forward(joined)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return swiglu_backward(grad, *ctx.saved_tensors)


@op(plain_joined_swiglu)
def joined_swiglu(joined: Tensor) -> Tensor:
    """[..., gate | up] -> silu(gate) * up"""
    return _SwiGlu.apply(joined)


# Sample calls, on which a backend's kernels are checked


@samples("swiglu_forward", "swiglu_backward")
def _swiglu_samples(make: Samples) -> Iterator[Call]:
    joined = 4 * make.values(make.rows, 2 * make.width)
    yield "swiglu_forward", joined
    yield "swiglu_backward", make.strided(make.rows, make.width), joined
