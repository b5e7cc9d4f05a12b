"""The one linear layer behind every projection: its three matmuls, and the autograd function over them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.gradients import Function, bucket_of, compiles_forward_only, gradient_sum
from pretrain.kernels.precision import accumulation_dtype
from pretrain.kernels.registry import Call, no_result, op, primitive
from pretrain.kernels.samples import Samples, samples

Operands = tuple[Tensor, ...]
WeightGradient = Callable[[Operands], None]  # takes the operands, and sees to the weight's gradient


Deferred = list[Callable[[], None]]  # each holds a matmul's operands, and adds its weight gradient


_deferred: ContextVar[Deferred | None] = ContextVar("deferred", default=None)


# The primitives


@primitive()
def matmul(a: Tensor, b: Tensor, add: Tensor | None, alpha: float, beta: float) -> Tensor:
    """alpha * a @ b + beta * add, where `add` is one row or a whole matrix."""
    if add is None:
        return a @ b if alpha == 1 else (a @ b).mul_(alpha)
    return torch.addmm(add, a, b, alpha=alpha, beta=beta).contiguous()


@primitive("out", fake=no_result)
def matmul_into_(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """out = a @ b, or out += a @ b. `out` has contiguous rows, and may be fp32 where a and b are bf16."""
    if out.dtype == a.dtype:
        out.addmm_(a, b, beta=int(accumulate))
    elif accumulate:
        out.add_(a @ b)
    else:
        out.copy_(a @ b)


# The ops


class Linear:
    """x [tokens, in] and weight [out, in] -> [tokens, out], as three calls.

    A subclass changes how they multiply, or adds collectives. Each call hands the next its operands, in
    whatever form that one wants them. A linear that can run inside another writes to `out`, if that is given.
    """

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        """The output, and what to keep for backward."""
        return _multiply(x, weight.T, bias, out), (x,)

    def keep(self, x: Tensor) -> Operands:
        """What `forward` would keep of x."""
        return (x,)

    def input_gradient(
        self, grad: Tensor, weight: Tensor, kept: Operands, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        """x's gradient, and the operands of the weight's: those made of `grad`, and then the `kept` ones.

        For a frozen weight, `kept` is empty.
        """
        return _multiply(grad, weight, None, out), (grad, *kept)

    def weight_gradient_(self, total: Tensor, operands: Operands) -> None:
        """Adds to an fp32 sum. Nothing else in backward waits for it."""
        grad, x = operands
        matmul_into_(total, grad.T, x, True)

    def backward(
        self, grad: Tensor, weight: Tensor, kept: Operands, weight_gradient: WeightGradient | None
    ) -> Tensor:
        """x's gradient. A subclass may call `weight_gradient` while a collective runs.

        A frozen weight has none.
        """
        grad_x, operands = self.input_gradient(grad, weight, kept)
        if weight_gradient is not None:
            weight_gradient(operands)
        return grad_x

    def schedule(self, add_to_bucket: Callable[[], None]) -> None:
        """Runs a weight gradient that autograd does not wait for. A subclass may run it later in backward."""
        add_to_bucket()


DENSE = Linear()


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is None:
        return matmul(a, b, bias, 1.0, 1.0)
    matmul_into_(out, a, b, False)
    return out if bias is None else out.add_(bias)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


@contextmanager
def deferring(queue: Deferred | None) -> Iterator[None]:
    """Around forward and backward: linears leave their weight gradients in `queue`, for the caller to run."""
    before = _deferred.set(queue)
    try:
        yield
    finally:
        _deferred.reset(before)


def deferred_queue() -> Deferred | None:
    return None if torch.compiler.is_compiling() else _deferred.get()


def _add_weight_gradient(
    linear: Linear, sums: Sequence[Tensor | None], rows: list[int], operands: Operands
) -> None:
    """`sums` has one for each of the joined weights, or None where that is frozen."""
    first = next(running for running in sums if running is not None)
    if len(sums) == 1:
        return linear.weight_gradient_(first, operands)
    total = first.new_zeros(sum(rows), *first.shape[1:])
    linear.weight_gradient_(total, operands)
    for running, part in zip(sums, total.split(rows), strict=True):
        if running is not None:
            running += part


class _Project(Function):
    @staticmethod
    def forward(ctx: Any, linear: Linear, count: int, x: Tensor, *parameters: Tensor) -> Tensor:
        weights = parameters[:count]
        biases = parameters[count:]
        out, kept = linear.forward(x, _joined(weights), _joined(biases) if biases else None)
        ctx.trained = [parameter.requires_grad for parameter in parameters]
        ctx.save_for_backward(*weights, *(kept if any(ctx.trained[:count]) else ()))
        ctx.call = linear, count, [bucket_of(weight) for weight in weights], deferred_queue()
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        linear, count, buckets, queue = ctx.call
        weight = _joined(saved[:count])
        kept = saved[count:]
        rows = [tensor.shape[0] for tensor in saved[:count]]
        trained_buckets = [buckets[index] for index in range(count) if ctx.trained[index]]

        def into_buckets(operands: Operands) -> None:
            schedule = linear.schedule if queue is None else queue.append
            schedule(functools.partial(_add_weight_gradient, linear, buckets, rows, operands))

        grads: list[Tensor | None] = [None] * len(ctx.trained)  # the weights', then the biases'
        if not trained_buckets:
            grad_x = linear.backward(grad, weight, kept, None)
        elif all(bucket is not None for bucket in trained_buckets):
            grad_x = linear.backward(grad, weight, kept, into_buckets)
        else:
            fresh, _ = gradient_sum(None, weight)
            grad_x = linear.backward(grad, weight, kept, functools.partial(linear.weight_gradient_, fresh))
            grads[:count] = fresh.split(rows)
        if any(ctx.trained[count:]):
            grads[count:] = grad.sum(0, dtype=accumulation_dtype(weight.dtype)).split(rows)
        return None, None, grad_x, *grads


def project(linear: Linear, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> Tensor:
    """One matmul for all the weights, whose outputs come side by side. Several are first copied together."""
    if compiles_forward_only(x, *weights, *biases):
        return linear.forward(x, _joined(weights), _joined(biases) if biases else None)[0]
    return _Project.apply(linear, len(weights), x, *weights, *biases)


def _on_rows(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], linear: Linear) -> Tensor:
    if x.dim() == 2:
        return project(linear, x, weights, biases)
    return project(linear, x.flatten(0, -2), weights, biases).unflatten(0, x.shape[:-1])


def _plain(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = (), linear: Linear = DENSE
) -> Tensor:
    if linear is not DENSE or deferred_queue() is not None:  # autograd knows neither fp8 nor deferring
        return _on_rows(x, weights, biases, linear)
    outputs = [F.linear(x, weight, biases[i] if biases else None) for i, weight in enumerate(weights)]
    return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]


@op(_plain)
def joined_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = (), linear: Linear = DENSE
) -> Tensor:
    """x [..., in] and weights, each [out, in] -> [..., all the outputs]"""
    return _on_rows(x, weights, biases, linear)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., in] and weight [out, in] -> [..., out]"""
    return joined_linear(x, [weight], () if bias is None else [bias])


# Sample calls, on which a backend's kernels are checked


@samples("matmul", "matmul_into_")
def _products_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    width = make.width
    outputs = make.width // 2 + (16 if make.aligned else 4)
    x = make.strided(rows, width)
    weight = make.values(outputs, width)
    grad = make.values(rows, outputs)
    yield "matmul", x, weight.T, make.values(outputs), 1.0, 1.0
    yield "matmul", grad, weight, None, 1.0, 0.0
    yield "matmul", grad, weight, x, 0.5, -2.0
    yield "matmul_into_", make.sums(outputs, width), grad.T, x, True
    yield "matmul_into_", make.strided(rows, outputs), x, weight.T, False
