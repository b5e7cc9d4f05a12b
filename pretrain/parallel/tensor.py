"""Tensor and sequence parallelism (arXiv 1909.08053 and 2205.05198).

Between layers an activation is [tokens, dim]. With sequence parallelism a rank holds 1/tp of the tokens:
seen as [chunks, tp, rest], its own are [:, rank]. Gathering a chunk then gives consecutive tokens.

In backward, weight gradients run beside the collectives. A column-parallel linear's runs beside the
reduce-scatter of its own input gradient, as in Megatron-LM. Every other linear has no collective left by
then, so it holds its weight gradient back for the next one. A column-parallel linear's input is gathered
again ahead of time, beside the backward of the row-parallel linear and of whatever lies between the two.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from pretrain import kernels
from pretrain.comm.group import Group, Pending
from pretrain.kernels.ops.linear import DENSE, Linear, Operands, WeightGradient, project


class TensorParallel:
    def __init__(self, group: Group, sequence: bool, chunks: int) -> None:
        self.group = group
        self.splits_tokens = sequence and group.size > 1
        self._route = group.name, chunks
        # In forward, between a column-parallel linear and its layer's sum: that linear, and its input.
        self._column: tuple[_GatherLinear, Tensor] | None = None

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
            self._take_column()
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
            column = _GatherLinear(linear, *self._route)
            if not torch.compiler.is_compiling():
                is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
                self._column = (column, x) if is_trained else None
            return project(column, x, weights, biases)
        return kernels.joined_linear(x, weights, biases, self._held_back(linear))

    def row_linear(self, x: Tensor, weight: Tensor, linear: Linear = DENSE) -> Tensor:
        """A linear layer whose inputs are split over the ranks."""
        if self.splits_tokens:
            return project(_LinearScatter(linear, *self._route, *self._take_column()), x, [weight])
        return self.reduce_scatter_seq(kernels.joined_linear(x, [weight], (), self._held_back(linear)))

    def _held_back(self, linear: Linear) -> Linear:
        return _HeldLinear(linear) if self.group.size > 1 else linear

    def _take_column(self) -> "tuple[_GatherLinear, Tensor] | tuple[None, None]":
        if torch.compiler.is_compiling() or self._column is None:
            return None, None
        column = self._column
        self._column = None
        return column


# Weight gradients that wait for a collective to run beside

# Only the running backward pass owns them, so one that fails leaves nothing for the next step to add.
_held: list[weakref.ref[Pending]] = []


def _hold(add_to_bucket: Callable[[], None]) -> None:
    """It runs beside the next collective that this module waits for, or else when backward ends."""
    work = Pending(torch.no_grad()(add_to_bucket))
    torch.autograd.Variable._execution_engine.queue_callback(work.wait)
    _held.append(weakref.ref(work, _held.remove))


def _run_held() -> None:
    if torch.compiler.is_compiling():  # a compiled block hands its weight gradients to autograd
        return
    for reference in list(_held):
        if work := reference():
            work.wait()


# The collectives as ops, which a compiled block can hold. Each one's backward is its adjoint.


@torch.library.custom_op("pretrain_parallel::all_reduce", mutates_args=())
def _all_reduce(x: Tensor, group_name: str) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    summing = Group.named(group_name).all_reduce(total)
    _run_held()
    summing.wait()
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


def _start_scatter(partials: Iterable[Tensor], group_name: str, chunks: int) -> tuple[Tensor, list[Pending]]:
    """This rank's tokens of the sum over ranks, and each chunk's departure, while the next is computed."""
    if torch.compiler.is_compiling():
        return _scatter(torch.cat(list(partials)), group_name, chunks), []
    group = Group.named(group_name)
    departures = []
    for index, partial in enumerate(partials):
        if index == 0:
            total = partial.new_empty(chunks * len(partial) // group.size, partial.shape[1])
        departures.append(group.reduce_scatter(total.chunk(chunks)[index], partial))
    return total, departures


def _wait(operations: list[Pending]) -> None:
    for pending in operations:
        pending.wait()


@torch.library.custom_op("pretrain_parallel::gather", mutates_args=())
def _gather(x: Tensor, group_name: str, chunks: int) -> Tensor:
    whole, arrivals = _start_gather(x, group_name, chunks)
    _run_held()
    _wait(arrivals)
    return whole


@torch.library.custom_op("pretrain_parallel::scatter", mutates_args=())
def _scatter(partial: Tensor, group_name: str, chunks: int) -> Tensor:
    total, departures = _start_scatter(partial.contiguous().chunk(chunks), group_name, chunks)
    _run_held()
    _wait(departures)
    return total


def _declare(collective: Any, fake: Callable[..., Tensor], adjoint: Any) -> None:
    collective.register_fake(fake)
    collective.register_autograd(
        lambda ctx, grad: (adjoint(grad, *ctx.route), None, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "route", inputs[1:]),
    )


_declare(_gather, _all_tokens, _scatter)
_declare(_scatter, _own_tokens, _gather)


class _HeldLinear(Linear):
    """Another linear, whose weight gradient waits for the next collective."""

    def __init__(self, inner: Linear) -> None:
        self.inner = inner

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        return self.inner.forward(x, weight, bias, out)

    def input_gradient(
        self, grad: Tensor, weight: Tensor, kept: Operands, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        return self.inner.input_gradient(grad, weight, kept, out)

    def weight_gradient_(self, total: Tensor, operands: Operands) -> None:
        self.inner.weight_gradient_(total, operands)

    def schedule(self, add_to_bucket: Callable[[], None]) -> None:
        _hold(add_to_bucket)


class _ByChunks(Linear):
    """Another linear, run a chunk of tokens at a time beside a collective.

    A dense weight gradient is one matmul over all tokens. Any other's operands come chunk by chunk, since
    each chunk has its own casts.
    """

    def __init__(self, inner: Linear, group_name: str, chunks: int) -> None:
        self.inner = inner
        self.route = (group_name, chunks)
        self.chunks = chunks
        self.is_dense = inner is DENSE

    def weight_gradient_(self, total: Tensor, operands: Operands) -> None:
        for part in [operands] if self.is_dense else self._by_chunk(operands):
            self.inner.weight_gradient_(total, part)

    def _by_chunk(self, operands: Operands) -> list[Operands]:
        per_chunk = len(operands) // self.chunks
        return [operands[index * per_chunk : (index + 1) * per_chunk] for index in range(self.chunks)]


class _GatherLinear(_ByChunks):
    """Keeps only this rank's tokens for backward, and gathers them again there: memory falls as 1/tp."""

    prefetched: tuple[Tensor, list[Pending]] | None = None  # that gather, if it has been started already

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        whole, arrivals = _start_gather(x, *self.route)
        out = whole.new_empty(len(whole), len(weight))
        for arrival, rows, out_rows in zip(
            arrivals, whole.chunk(self.chunks), out.chunk(self.chunks), strict=True
        ):
            arrival.wait()
            self.inner.forward(rows, weight, bias, out_rows)
        return out, (x,)

    def backward(
        self, grad: Tensor, weight: Tensor, kept: Operands, weight_gradient: WeightGradient | None
    ) -> Tensor:
        if weight_gradient is not None:
            whole, arrivals = self._gather_again(kept[0])
        of_grad = []

        def partial(rows: Tensor) -> Tensor:
            grad_rows, operands = self.inner.input_gradient(rows, weight, ())
            of_grad.append(operands)
            return grad_rows

        grad_x, departures = _start_scatter((partial(rows) for rows in grad.chunk(self.chunks)), *self.route)
        if weight_gradient is not None:
            _wait(arrivals)
            weight_gradient((grad, whole) if self.is_dense else self._operands(of_grad, whole))
        _wait(departures)
        return grad_x

    def _gather_again(self, x: Tensor) -> tuple[Tensor, list[Pending]]:
        if self.prefetched is None:
            return _start_gather(x, *self.route)
        gather = self.prefetched
        self.prefetched = None
        return gather

    def _operands(self, of_grad: list[Operands], whole: Tensor) -> Operands:
        operands: Operands = ()
        for grad_operands, rows in zip(of_grad, whole.chunk(self.chunks), strict=True):
            operands += grad_operands + self.inner.keep(rows)
        return operands


class _LinearScatter(_ByChunks):
    """`column` is the column-parallel linear before it, whose input it gathers in backward."""

    def __init__(
        self,
        inner: Linear,
        group_name: str,
        chunks: int,
        column: _GatherLinear | None,
        column_input: Tensor | None,
    ) -> None:
        super().__init__(inner, group_name, chunks)
        self.column = column
        self.column_input = column_input

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        of_chunks: list[Tensor] = []

        def partial(rows: Tensor) -> Tensor:
            product, operands = self.inner.forward(rows, weight, None)
            of_chunks.extend(operands)
            return product

        total, departures = _start_scatter((partial(rows) for rows in x.chunk(self.chunks)), *self.route)
        _wait(departures)
        kept = (x,) if self.is_dense else tuple(of_chunks)
        if self.column_input is not None:
            # Autograd keeps it from here on, so that activation checkpointing can drop it.
            kept += (self.column_input,)
            self.column_input = None
        return total, kept

    def input_gradient(
        self, grad: Tensor, weight: Tensor, kept: Operands, out: Tensor | None = None
    ) -> tuple[Tensor, Operands]:
        whole, arrivals = _start_gather(grad, *self.route)
        if self.column is not None and kept:  # a frozen weight keeps nothing
            self.column.prefetched = _start_gather(kept[-1], *self.route)
            kept = kept[:-1]
        _run_held()

        grad_x = whole.new_empty(len(whole), weight.shape[1])
        operands: Operands = ()
        of_chunks = self._by_chunk(() if self.is_dense else kept)
        chunks = arrivals, whole.chunk(self.chunks), of_chunks, grad_x.chunk(self.chunks)
        for arrival, rows, own_kept, grad_rows in zip(*chunks, strict=True):
            arrival.wait()
            operands += self.inner.input_gradient(rows, weight, own_kept, grad_rows)[1]
        return grad_x, (whole, *kept) if self.is_dense else operands

    def schedule(self, add_to_bucket: Callable[[], None]) -> None:
        _hold(add_to_bucket)
