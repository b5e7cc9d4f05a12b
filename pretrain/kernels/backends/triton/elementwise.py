"""One pass over flat memory: the activations, and the optimizer's updates."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import blocks, load_fp32, magnitude, program, span
from pretrain.kernels.ops import fp8
from pretrain.kernels.ops.activations import CLAMPED_GLU_ALPHA, GATED

_BLOCK = tl.constexpr(fp8.BLOCK)
_MAXIMA = tl.constexpr(fp8.MAXIMA)
_ALPHA = tl.constexpr(CLAMPED_GLU_ALPHA)


def _launch(kernel: Any, first: Tensor, *others: object) -> None:
    if size := first.numel():
        kernel[(blocks(size, _BLOCK.value),)](size, first, *others, num_warps=8)


@triton.jit
def _elements(size):
    at = span(program(0), _BLOCK)
    return at, at < size


@triton.jit
def _swiglu(size, Hidden, Joined, GradJoined, Maxima, WIDTH: tl.constexpr):
    """Writes Hidden; or, given GradJoined, reads Hidden's gradient. Maxima spares an fp8 cast a pass."""
    at, inside = _elements(size)
    joined = at // WIDTH * 2 * WIDTH + at % WIDTH  # Joined is [tokens, gate | up]
    gate, up = load_fp32(Joined + joined, inside), load_fp32(Joined + joined + WIDTH, inside)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    if GradJoined is None:
        hidden = silu * up
        tl.store(Hidden + at, hidden, inside)
        largest = magnitude(hidden)
    else:
        grad = load_fp32(Hidden + at, inside)
        grad_gate, grad_up = (sigmoid + silu * (1 - sigmoid)) * grad * up, silu * grad
        tl.store(GradJoined + joined, grad_gate, inside)
        tl.store(GradJoined + joined + WIDTH, grad_up, inside)
        largest = tl.maximum(magnitude(grad_gate), magnitude(grad_up))
    if Maxima is not None:  # of the values as they were stored; a maximum does not depend on the order
        stored = tl.max(largest).to(Joined.dtype.element_ty).to(tl.float32)
        tl.atomic_max(Maxima + tl.program_id(0) % _MAXIMA, stored, sem="relaxed")


@TRITON.kernel
def swiglu_forward(joined: Tensor, maxima: Tensor | None = None) -> Tensor:
    hidden = joined.new_empty(*joined.shape[:-1], joined.shape[-1] // 2)
    _launch(_swiglu, hidden, joined.contiguous(), None, maxima, hidden.shape[-1])
    return hidden


@TRITON.kernel
def swiglu_backward(grad: Tensor, joined: Tensor, maxima: Tensor | None = None) -> Tensor:
    grad_joined = joined.new_empty(joined.shape)
    _launch(_swiglu, grad.contiguous(), joined.contiguous(), grad_joined, maxima, grad.shape[-1])
    return grad_joined


@TRITON.kernel
def swiglu_forward_with_maxima(joined: Tensor) -> tuple[Tensor, Tensor]:
    maxima = joined.new_zeros(fp8.MAXIMA, dtype=torch.float32)
    return swiglu_forward(joined, maxima), maxima


@TRITON.kernel
def swiglu_backward_with_maxima(grad: Tensor, joined: Tensor) -> tuple[Tensor, Tensor]:
    maxima = joined.new_zeros(fp8.MAXIMA, dtype=torch.float32)
    return swiglu_backward(grad, joined, maxima), maxima


@triton.jit
def _gate_curve(x, limit, KIND: tl.constexpr):
    """The value and the slope."""
    if KIND == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    elif KIND == "clamped_glu":
        clamped = tl.where(x > limit, limit, x)
        sigmoid = tl.sigmoid(clamped * _ALPHA)
        value = clamped * sigmoid
        slope = tl.where(x > limit, 0.0, sigmoid + value * (1 - sigmoid) * _ALPHA)
    elif KIND == "gelu_exact":
        below = 0.5 + 0.5 * tl.erf(x * 0.707106781)
        value, slope = x * below, below + 0.398942280 * x * tl.exp(-0.5 * x * x)
    else:  # (1 + tanh(z)) / 2 = sigmoid(2 z)
        sigmoid = tl.sigmoid(1.595769122 * x * (1 + 0.044715 * x * x))
        value = x * sigmoid
        slope = sigmoid + value * (1 - sigmoid) * 1.595769122 * (1 + 0.134145 * x * x)
    return value, slope


@triton.jit
def _activation(size, Hidden, X, GradX, limit, KIND: tl.constexpr, WIDTH: tl.constexpr):
    """Writes Hidden; or, given GradX, reads Hidden's gradient. With a WIDTH, X is [tokens, gate | up]."""
    at, inside = _elements(size)
    gate_at = at if WIDTH is None else at // WIDTH * 2 * WIDTH + at % WIDTH
    value, slope = _gate_curve(load_fp32(X + gate_at, inside), limit, KIND)
    up, up_slope = 1.0, value
    if WIDTH is not None:
        up = load_fp32(X + gate_at + WIDTH, inside)
    if KIND == "clamped_glu":
        up_slope = tl.where(tl.abs(up) > limit, 0.0, value)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
    if GradX is None:
        tl.store(Hidden + at, value * up, inside)
    else:
        grad = load_fp32(Hidden + at, inside)
        tl.store(GradX + gate_at, grad * slope * up, inside)
        if WIDTH is not None:
            tl.store(GradX + gate_at + WIDTH, grad * up_slope, inside)


@TRITON.kernel
def activation_forward(x: Tensor, kind: str, limit: float) -> Tensor:
    width = x.shape[-1] // 2 if kind in GATED else None
    hidden = x.new_empty(*x.shape[:-1], x.shape[-1] if width is None else width)
    _launch(_activation, hidden, x.contiguous(), None, limit, kind, width)
    return hidden


@TRITON.kernel
def activation_backward(grad: Tensor, x: Tensor, kind: str, limit: float) -> Tensor:
    grad_x = x.new_empty(x.shape)
    width = grad.shape[-1] if kind in GATED else None
    _launch(_activation, grad.contiguous(), x.contiguous(), grad_x, limit, kind, width)
    return grad_x


@triton.jit
def _gate(size, Y, X, Gate, GradX, GradGate):
    """Writes Y; or, given GradX, reads Y's gradient."""
    at, inside = _elements(size)
    x, sigmoid = load_fp32(X + at, inside), tl.sigmoid(load_fp32(Gate + at, inside))
    if GradX is None:
        tl.store(Y + at, x * sigmoid, inside)
    else:
        passed = load_fp32(Y + at, inside) * sigmoid
        tl.store(GradX + at, passed, inside)
        tl.store(GradGate + at, passed * (1 - sigmoid) * x, inside)


@TRITON.kernel
def gate_forward(x: Tensor, gate: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    _launch(_gate, y, x.contiguous(), gate.contiguous(), None, None)
    return y


@TRITON.kernel
def gate_backward(grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    grads = x.new_empty(x.shape), x.new_empty(x.shape)
    _launch(_gate, grad.contiguous(), x.contiguous(), gate.contiguous(), *grads)
    return grads


@triton.jit
def _blend(size, Y, Streams, A, B, Past, GradStreams, Sums, strides, WIDTH: tl.constexpr):
    """Writes Y; or, given GradStreams, reads Y's gradient. `strides` are those of Y's and Past's rows."""
    at, inside = _elements(size)
    rows, columns = at // WIDTH, at % WIDTH
    joined = rows * 2 * WIDTH + columns  # Streams is [tokens, x | x₀]
    x, first = load_fp32(Streams + joined, inside), load_fp32(Streams + joined + WIDTH, inside)
    a, b = tl.load(A).to(tl.float32), tl.load(B).to(tl.float32)
    if GradStreams is None:
        tl.store(Y + at, a * x + b * first, inside)
    else:
        grad = load_fp32(Y + rows * strides[0] + columns, inside)
        past = load_fp32(Past + rows * strides[1] + columns, inside)
        tl.store(GradStreams + joined, a * grad, inside)
        tl.store(GradStreams + joined + WIDTH, b * grad + past, inside)
        tl.store(Sums + 2 * program(0), tl.sum(grad * x))
        tl.store(Sums + 2 * program(0) + 1, tl.sum(grad * first))


@TRITON.kernel
def blend_forward(streams: Tensor, a: Tensor, b: Tensor) -> Tensor:
    y = streams.new_empty(len(streams), streams.shape[1] // 2)
    _launch(_blend, y, streams.contiguous(), a, b, None, None, None, None, y.shape[1])
    return y


@TRITON.kernel
def blend_backward(
    grad: Tensor, grad_first: Tensor, streams: Tensor, a: Tensor, b: Tensor, grad_a: Tensor, grad_b: Tensor
) -> Tensor:
    grad, past = (x if x.stride(1) == 1 else x.contiguous() for x in (grad, grad_first))
    grad_streams = streams.new_empty(streams.shape)
    strides = (grad.stride(0), past.stride(0))
    sums = grad_a.new_empty(blocks(grad.numel(), _BLOCK.value), 2)
    _launch(_blend, grad, streams.contiguous(), a, b, past, grad_streams, sums, strides, grad.shape[1])
    for total, part in zip((grad_a, grad_b), sums.sum(0), strict=True):
        total.add_(part)
    return grad_streams


@triton.jit
def _add(size, Total, X):
    at, inside = _elements(size)
    tl.store(Total + at, load_fp32(Total + at, inside) + load_fp32(X + at, inside), inside)


@TRITON.kernel
def add_into_(total: Tensor, x: Tensor) -> None:
    _launch(_add, total, x.contiguous())


# Rates is [clip, lr, 1 / (1 - beta1 ** count), 1 / (1 - beta2 ** count), count, momentum, 1 - momentum].
# A share, 1 - beta, is taken on the host, in float64: 1 - 0.999 would keep only four digits in fp32.


@triton.jit
def _rate(Rates, INDEX: tl.constexpr):
    return tl.load(Rates + INDEX).to(tl.float32)


@triton.jit
def _momentum(size, Grad, Momentum, Rates, NESTEROV: tl.constexpr):
    at, inside = _elements(size)
    beta = _rate(Rates, 5)
    fresh = _rate(Rates, 6) * _rate(Rates, 0) * load_fp32(Grad + at, inside)
    momentum = beta * load_fp32(Momentum + at, inside) + fresh
    tl.store(Momentum + at, momentum, inside)
    tl.store(Grad + at, beta * momentum + fresh if NESTEROV else momentum, inside)


@TRITON.kernel
def muon_momentum_(grad: Tensor, momentum: Tensor, rates: Tensor, nesterov: bool) -> None:
    _launch(_momentum, grad, momentum, rates, nesterov)


@triton.jit
def _descend(Master, Copy, at, inside, lr, scale, decay, update):
    master = (1 - lr * decay) * load_fp32(Master + at, inside) - lr * scale * update
    tl.store(Master + at, master, inside)
    if Copy is not None:
        tl.store(Copy + at, master, inside)


@triton.jit
def _update(size, Master, Copy, Update, Rates, lr_scale, scale, decay):
    at, inside = _elements(size)
    _descend(
        Master, Copy, at, inside, lr_scale * _rate(Rates, 1), scale, decay, load_fp32(Update + at, inside)
    )


@TRITON.kernel
def apply_update_(
    master: Tensor,
    update: Tensor,
    rates: Tensor,
    lr_scale: float,
    scale: float,
    decay: float,
    copy: Tensor | None,
) -> None:
    _launch(_update, master, copy, update, rates, lr_scale, scale, decay)


@triton.jit
def _adamw(size, Master, Copy, Grad, Mean, Variance, Rates, lr_scale, betas, shares, eps, decay):
    at, inside = _elements(size)
    grad = _rate(Rates, 0) * load_fp32(Grad + at, inside)
    mean = betas[0] * load_fp32(Mean + at, inside) + shares[0] * grad
    variance = betas[1] * load_fp32(Variance + at, inside) + shares[1] * grad * grad
    tl.store(Mean + at, mean, inside)
    tl.store(Variance + at, variance, inside)
    update = mean / (tl.sqrt(variance * _rate(Rates, 3)) + eps)
    _descend(Master, Copy, at, inside, lr_scale * _rate(Rates, 1), _rate(Rates, 2), decay, update)


@TRITON.kernel
def adamw_(
    master: Tensor,
    grad: Tensor,
    mean: Tensor,
    variance: Tensor,
    rates: Tensor,
    lr_scale: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    copy: Tensor | None,
) -> None:
    averages = (beta1, beta2), (1 - beta1, 1 - beta2)
    _launch(_adamw, master, copy, grad, mean, variance, rates, lr_scale, *averages, eps, decay)


@triton.jit
def _squares(size, Flat, Sums):
    at, inside = _elements(size)
    x = load_fp32(Flat + at, inside).to(tl.float64)
    tl.store(Sums + program(0), tl.sum(x * x))


@TRITON.kernel
def sum_of_squares(flat: Tensor) -> Tensor:
    sums = flat.new_empty(blocks(len(flat), _BLOCK.value), dtype=torch.float64)
    _launch(_squares, flat, sums)
    return sums.sum()
