"""A sigmoid gate, as on attention's output."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pretrain.kernels.gradients import Function
from pretrain.kernels.precision import new_tensor, upcast
from pretrain.kernels.registry import Call, op, primitive
from pretrain.kernels.samples import Samples, samples

# The reference, differentiated by autograd


def plain_sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return (x * upcast(gate).sigmoid()).to(x.dtype)


# The primitives


@primitive()
def gate_forward(x: Tensor, gate: Tensor) -> Tensor:
    return plain_sigmoid_gate(x, gate).contiguous()


@primitive()
def gate_backward(grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = upcast(gate).sigmoid()
    return new_tensor(grad * sigmoid, x.dtype), new_tensor(grad * sigmoid * (1 - sigmoid) * x, x.dtype)


# The ops


class _Gate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(x, gate)
        return gate_forward(x, gate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return gate_backward(grad, *ctx.saved_tensors)


@op(plain_sigmoid_gate)
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate), both of one shape."""
    if x.shape != gate.shape or x.dtype != gate.dtype:
        raise ValueError(f"A gate of {gate.dtype} {list(gate.shape)} does not fit {x.dtype} {list(x.shape)}.")
    return _Gate.apply(x, gate)


# Sample calls, on which a backend's kernels are checked


@samples("gate_forward", "gate_backward")
def _gate_samples(make: Samples) -> Iterator[Call]:
    x = make.values(make.rows, make.width)
    gate = make.strided(make.rows, make.width).mul_(4)
    yield "gate_forward", x, gate
    yield "gate_backward", make.strided(make.rows, make.width), x, gate
