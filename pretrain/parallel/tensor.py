"""Tensor and sequence parallelism (arXiv 1909.08053 and 2205.05198).

Between layers an activation is [tokens, dim]. With sequence parallelism a rank holds 1/tp of the tokens:
seen as [chunks, tp, rest], its own are [:, rank]. Gathering a chunk then gives consecutive tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from pretrain import kernels
from pretrain.comm.group import Group, Pending
from pretrain.kernels.ops.linear import DENSE, Linear, Operands, project


class TensorParallel:
    def __init__(self, group: Group, sequence: bool, chunks: int) -> None:
        self.group = group
        self.splits_tokens = sequence and group.size > 1
        self._route = group.name, chunks

    def own_tokens(self, values: Tensor) -> Tensor:
        """Out of one value for each token, those of this rank's part of the residual stream."""
        if not self.splits_tokens:
            return values
        return values.view(self._route[1], self.group.size, -1)[:, self.group.rank].flatten()

    def all_gather_seq(self, x: Tensor) -> Tensor:
        """The residual stream's tokens -> all tokens."""
        return _gather(x, *self._route) if self.splits_tokens else x

    def reduce_scatter_seq(self, partial: Tensor) -> Tensor:
        """Each rank's term for all tokens -> their sum, for the residual stream's tokens."""
        if self.splits_tokens:
            return _scatter(partial, *self._route)
        return self.all_reduce(partial)

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Each rank's term -> their sum, on every rank."""
        return _Sum.apply(partial, self.group.name) if self.group.size > 1 else partial

    def column_linear(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = (), linear: Linear = DENSE
    ) -> Tensor:
        """Linear layers whose outputs are split over the ranks, as one matmul. They come side by side."""
        if self.splits_tokens:
            return project(_GatherLinear(linear, *self._route), x, weights, biases)
        return kernels.joined_linear(x, weights, biases, linear)

    def row_linear(self, x: Tensor, weight: Tensor, linear: Linear = DENSE) -> Tensor:
        """A linear layer whose inputs are split over the ranks."""
        if self.splits_tokens:
            return project(_LinearScatter(linear, *self._route), x, [weight])
        return self.reduce_scatter_seq(kernels.joined_linear(x, [weight], (), linear))


# The collectives as ops, which a compiled block can hold. Each one's backward is its adjoint.


@torch.library.custom_op("pretrain_parallel::all_reduce", mutates_args=())
def _all_reduce(x: Tensor, group_name: str) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    Group.named(group_name).all_reduce(total).wait()
    return total


_all_reduce.register_fake(lambda x, group_name: x.new_empty(x.shape))


class _Sum(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group_name: str) -> Tensor:
        ctx.group_name = group_name
        return _all_reduce(x, group_name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _all_reduce(grad, ctx.group_name), None


def _all_tokens(x: Tensor, group_name: str, chunks: int) -> Tensor:
    return x.new_empty(x.shape[0] * Group.named(group_name).size, x.shape[1])


def _own_tokens(x: Tensor, group_name: str, chunks: int) -> Tensor:
    return x.new_empty(x.shape[0] // Group.named(group_name).size, x.shape[1])


def _start_gather(x: Tensor, group_name: str, chunks: int) -> tuple[Tensor, list[Pending]]:
    """All ranks' tokens, and each chunk's arrival."""
    if torch.compiler.is_compiling():  # a collective in flight cannot cross a compiled graph's ops
        return _gather(x, group_name, chunks), [Pending()] * chunks
    whole = _all_tokens(x, group_name, chunks)
    group = Group.named(group_name)
    return whole, list(map(group.all_gather, whole.chunk(chunks), x.contiguous().chunk(chunks)))


def _scatter_each(partials: Iterable[Tensor], group_name: str, chunks: int) -> Tensor:
    """This rank's tokens of the sum over ranks. A chunk leaves while the next is computed."""
    if torch.compiler.is_compiling():
        return _scatter(torch.cat(list(partials)), group_name, chunks)
    group = Group.named(group_name)
    departures = []
    for index, partial in enumerate(partials):
        if index == 0:
            total = partial.new_empty(chunks * len(partial) // group.size, partial.shape[1])
        departures.append(group.reduce_scatter(total.chunk(chunks)[index], partial))
    _wait(departures)
    return total


def _wait(operations: list[Pending]) -> None:
    for pending in operations:
        pending.wait()


@torch.library.custom_op("pretrain_parallel::gather", mutates_args=())
def _gather(x: Tensor, group_name: str, chunks: int) -> Tensor:
    whole, arrivals = _start_gather(x, group_name, chunks)
    _wait(arrivals)
    return whole


@torch.library.custom_op("pretrain_parallel::scatter", mutates_args=())
def _scatter(partial: Tensor, group_name: str, chunks: int) -> Tensor:
    return _scatter_each(partial.contiguous().chunk(chunks), group_name, chunks)


def _declare(collective: Any, fake: Callable[..., Tensor], adjoint: Any) -> None:
    collective.register_fake(fake)
    collective.register_autograd(
        lambda ctx, grad: (adjoint(grad, *ctx.route), None, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "route", inputs[1:]),
    )


_declare(_gather, _all_tokens, _scatter)
_declare(_scatter, _own_tokens, _gather)


class _ByChunks(Linear):
    """Another linear, run a chunk of tokens at a time beside a collective. Operands come chunk by chunk."""

    def __init__(self, inner: Linear, group_name: str, chunks: int) -> None:
        self.inner = inner
        self.route = (group_name, chunks)
        self.chunks = chunks

    def weight_gradient_(self, total: Tensor, operands: Operands) -> None:
        for chunk_operands in self._by_chunk(operands):
            self.inner.weight_gradient_(total, chunk_operands)

    def _by_chunk(self, operands: Operands) -> list[Operands]:
        per_chunk = len(operands) // self.chunks
        return [operands[index * per_chunk : (index + 1) * per_chunk] for index in range(self.chunks)]


class _GatherLinear(_ByChunks):
    """Keeps only this rank's tokens for backward, and gathers them again there: memory falls as 1/tp."""

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        whole, arrivals = _start_gather(x, *self.route)
        out = whole.new_empty(len(whole), len(weight))
        for arrival, rows, operand in zip(
            arrivals, whole.chunk(self.chunks), out.chunk(self.chunks), strict=True
        ):
            arrival.wait()
            self.inner.forward(rows, weight, bias, operand)
        return out, (x,)

    def input_gradient(
        self, grad: Tensor, weight: Tensor, kept: Operands, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        if not kept:  # a frozen weight: nothing needs x
            partials = (self.inner.input_gradient(rows, weight, ())[0] for rows in grad.chunk(self.chunks))
            return _scatter_each(partials, *self.route), ()
        (whole, arrivals) = _start_gather(kept[0], *self.route)
        of_grad = []

        def partial(rows: Tensor) -> Tensor:
            grad_rows, operands = self.inner.input_gradient(rows, weight, ())
            of_grad.append(operands)
            return grad_rows

        grad_x = _scatter_each((partial(rows) for rows in grad.chunk(self.chunks)), *self.route)
        _wait(arrivals)
        operands: Operands = ()
        for grad_chunk, rows in zip(of_grad, whole.chunk(self.chunks), strict=True):
            operands += grad_chunk + self.inner.keep(rows)
        return grad_x, operands


class _LinearScatter(_ByChunks):
    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        kept: list[Tensor] = []

        def partial(rows: Tensor) -> Tensor:
            product, local_out = self.inner.forward(rows, weight, None)
            kept.extend(local_out)
            return product

        return _scatter_each((partial(rows) for rows in x.chunk(self.chunks)), *self.route), tuple(kept)

    def input_gradient(
        self, grad: Tensor, weight: Tensor, kept: Operands, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        whole, arrivals = _start_gather(grad, *self.route)
        grad_x = whole.new_empty(len(whole), weight.shape[1])
        operands: Operands = ()
        chunks = arrivals, whole.chunk(self.chunks), self._by_chunk(kept), grad_x.chunk(self.chunks)
        for arrival, rows, own_kept, group_of_chunks in zip(*chunks, strict=True):
            arrival.wait()
            operands += self.inner.input_gradient(rows, weight, own_kept, group_of_chunks)[1]
        return grad_x, operands
