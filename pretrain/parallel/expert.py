"""Expert parallelism: tokens travel to their experts' ranks and back, in chunks that overlap the matmuls.

    all-to-alls   out 0 | out 1 | out 2 | back 0 | back 1 |       | back 2
    compute       shared| experts 0 | experts 1 | experts 2       |

Backward mirrors this, and hides its last all-to-all behind a chunk's weight gradients.
kernels/ops/dispatch.py has the buffers' layout, and engine/expert_buffers.py chooses their size.
"""

import itertools
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain import kernels
from pretrain.comm.group import Group, Pending
from pretrain.kernels.gradients import Function
from pretrain.kernels.ops.dispatch import count_choices, parts_of, place_choices, sort_arrivals
from pretrain.kernels.ops.linear import Deferred, deferred_queue, deferring
from pretrain.kernels.ops.routing import combine_forward
from pretrain.kernels.registry import current


class Buffers(NamedTuple):
    """The same on all ranks. By default the sizes are exact: the host reads them, and nothing overflows."""

    chunks: int = 1
    capacity: int = 0  # rows in each chunk, for each pair of ranks
    zeroed: bool = False  # whether padding must travel as zeros, and not as whatever the memory held

    def overflow(self, most_sent: int) -> bool:
        return 0 < self.chunks * self.capacity < most_sent


class Dispatched(NamedTuple):
    results: Tensor  # [rows, features]
    slots: Tensor  # [tokens, top_k]: each choice's row among the results, or -1
    other: Tensor | None  # what `meanwhile` returned
    most_sent: Tensor | None  # [1]: the most rows that were meant for one rank


class ExpertParallel:
    def __init__(self, group: Group) -> None:
        self.group = group

    def dispatch(
        self,
        x: Tensor,
        choices: Tensor,
        expert_count: int,
        most_rows: int,
        buffers: Buffers,
        experts: Callable[[Tensor, Tensor], Tensor],
        meanwhile: Callable[[], Tensor | None],
    ) -> Dispatched:
        """Token t meets the experts choices[t]. All but `most_rows` of the choices are -1, for none.

        `experts(rows, counts)` runs this rank's own experts on rows that are sorted by expert.
        """
        with torch.no_grad():  # which spares the primitives torch's dispatcher
            counts = count_choices(choices, expert_count).view(self.group.size, -1)
            slots, exchange = self._lay_out(choices, counts, buffers)
        if exchange is None:
            results = experts(kernels.permute(x, slots, most_rows), counts[0])
            return Dispatched(results, slots, meanwhile(), None)

        sent = _SendAll.apply(kernels.permute(x, slots, exchange.rows), exchange)
        other = meanwhile()
        # Backward reaches chunk 0 last. A zero-bubble schedule defers all weight gradients anyway.
        defers = current().tuned and sent.requires_grad and deferred_queue() is None
        returning = []
        for chunk, chunk_counts in enumerate(exchange.chunk_counts):
            rows = _Receive.apply(sent, exchange, chunk)
            with deferring(exchange.weight_gradients) if defers and chunk == 0 else nullcontext():
                results = experts(rows, chunk_counts)
            returning.append(_SendBack.apply(results, exchange, chunk))
        return Dispatched(_CollectAll.apply(exchange, *returning), slots, other, counts.sum(1).amax(0, True))

    def _lay_out(
        self, choices: Tensor, counts: Tensor, buffers: Buffers
    ) -> tuple[Tensor, "_Exchange | None"]:
        """Each choice's row, and what moves the rows between the ranks."""
        if self.group.size == 1:
            return place_choices(choices, counts, 1, 0), None
        arriving = torch.empty_like(counts)
        one_each = [1] * self.group.size
        counting = self.group.all_to_all(arriving, counts, one_each, one_each)
        slots = place_choices(choices, counts, buffers.chunks, buffers.capacity)
        counting.wait()
        return slots, _Exchange(self.group, counts, arriving, buffers)


class _Exchange:
    """One layer's all-to-alls. Forward and backward each go out and back, by the same four steps."""

    def __init__(self, group: Group, counts: Tensor, arriving: Tensor, buffers: Buffers) -> None:
        self._group = group
        self._counts = counts
        self._buffers = buffers
        chunks = buffers.chunks
        if buffers.capacity:
            self._rows_to = self._rows_from = [[buffers.capacity] * group.size] * chunks
        else:
            lengths = parts_of(torch.cat([counts, arriving]), chunks, 0).lengths.tolist()
            self._rows_to = [chunk[: group.size] for chunk in lengths]
            self._rows_from = [chunk[group.size :] for chunk in lengths]
        self._edges = [0, *itertools.accumulate(map(sum, self._rows_to))]
        self.rows = self._edges[-1]

        arrivals = list(map(sum, self._rows_from))
        sources, places, self.chunk_counts = sort_arrivals(arriving, chunks, buffers.capacity, sum(arrivals))
        self._sources = sources.unsqueeze(1).split(arrivals)
        self._places = places.unsqueeze(1).split(arrivals)

        self.weight_gradients: Deferred = []
        self._arriving: dict[int, tuple[Tensor, Pending]] = {}
        self._returning: list[Pending] = []
        self._returned: Tensor | None = None

    def send_all(self, buffer: Tensor, chunks: Iterable[int]) -> None:
        """They travel in this order, which is that of their use."""
        buffer = self._zero_padding(buffer.contiguous())
        for chunk in chunks:
            rows_from = self._rows_from[chunk]
            arrived = buffer.new_empty(sum(rows_from), buffer.shape[1])
            pending = self._group.all_to_all(
                arrived, self._part(buffer, chunk), rows_from, self._rows_to[chunk]
            )
            self._arriving[chunk] = arrived, pending

    def receive(self, chunk: int) -> Tensor:
        """Its rows, sorted by expert, and then zeros."""
        arrived, pending = self._arriving.pop(chunk)
        pending.wait()
        return combine_forward(arrived, self._sources[chunk], None)

    def send_back(self, rows: Tensor, chunk: int) -> None:
        if self._returned is None:
            self._returned = rows.new_empty(self.rows, rows.shape[1])
        by_rank = combine_forward(rows, self._places[chunk], None)
        target = self._part(self._returned, chunk)
        self._returning.append(
            self._group.all_to_all(target, by_rank, self._rows_to[chunk], self._rows_from[chunk])
        )

    def collect_all(self) -> Tensor:
        while self._returning:
            self._returning.pop(0).wait()
        returned = self._returned
        self._returned = None
        assert returned is not None
        return returned

    def _part(self, buffer: Tensor, chunk: int) -> Tensor:
        return buffer[self._edges[chunk] : self._edges[chunk + 1]]

    def _zero_padding(self, buffer: Tensor) -> Tensor:
        chunks, capacity, zeroed = self._buffers
        if not (zeroed and capacity):
            return buffer
        lengths = parts_of(self._counts, chunks, capacity).lengths
        is_padding = torch.arange(capacity, device=buffer.device) >= lengths.view(-1, 1)
        return buffer.masked_fill(is_padding.view(-1, 1), 0)


# Each step's backward is its mirror image. Empty tensors link the steps, so that autograd keeps their order.


class _SendAll(Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        exchange.send_all(buffer, range(len(exchange.chunk_counts)))
        return buffer.new_empty(0)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        while ctx.exchange.weight_gradients:
            ctx.exchange.weight_gradients.pop(0)()
        return ctx.exchange.collect_all(), None


class _Receive(Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, exchange: _Exchange, chunk: int) -> Tensor:
        ctx.exchange = exchange
        ctx.chunk = chunk
        return exchange.receive(chunk)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.exchange.send_back(grad, ctx.chunk)
        return grad.new_empty(0), None, None


class _SendBack(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: _Exchange, chunk: int) -> Tensor:
        ctx.exchange = exchange
        ctx.chunk = chunk
        exchange.send_back(rows, chunk)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.exchange.receive(ctx.chunk), None, None


class _CollectAll(Function):
    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, *links: Tensor) -> Tensor:
        ctx.exchange = exchange
        return exchange.collect_all()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        chunks = range(len(ctx.exchange.chunk_counts))
        ctx.exchange.send_all(grad, reversed(chunks))
        return None, *(grad.new_empty(0) for _ in chunks)
