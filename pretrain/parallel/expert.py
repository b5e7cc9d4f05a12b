"""Expert parallelism: tokens travel to their experts' ranks and back, while the shared expert computes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from pretrain import kernels
from pretrain.comm.group import Group, Pending


class ExpertParallel:
    def __init__(self, group: Group) -> None:
        self.group = group

    def dispatch(
        self,
        x: Tensor,
        counts: Tensor,
        experts: Callable[[Tensor, Tensor], Tensor],
        meanwhile: Callable[[], Tensor | None],
    ) -> tuple[Tensor, Tensor | None]:
        """x's rows are sorted by expert, `counts` to each. `experts(rows, counts)` runs this rank's own.

        Returns each row's result, and that of `meanwhile()`.
        """
        size = self.group.size
        if size == 1:
            return experts(x, counts), meanwhile()
        arriving = torch.empty_like(counts).view(size, -1)  # [source rank, own expert]
        self.group.all_to_all(arriving, counts.view(size, -1), [1] * size, [1] * size).wait()
        rows_to, rows_from = torch.stack([counts.view(size, -1).sum(1), arriving.sum(1)]).tolist()

        exchange = _AllToAll(self.group, rows_from, rows_to)
        travelling = _Start.apply(x, exchange)
        other = meanwhile()
        arrived = _Finish.apply(travelling, exchange)

        # The rows come sorted by source rank. Sort them by expert, and afterwards back.
        rows = len(arrived)
        own_experts = torch.arange(arriving.shape[1], device=x.device).repeat(size)
        order = own_experts.repeat_interleave(arriving.flatten(), output_size=rows).argsort(stable=True)
        results = experts(kernels.permute(arrived, order.argsort().unsqueeze(1), rows), arriving.sum(0))
        results = kernels.permute(results, order.unsqueeze(1), rows)

        exchange = _AllToAll(self.group, rows_to, rows_from)
        return _Finish.apply(_Start.apply(results, exchange), exchange), other


class _AllToAll:
    """An all-to-all in two halves. Backward runs them in the other order, and so overlaps the same work."""

    def __init__(self, group: Group, rows_from: list[int], rows_to: list[int]) -> None:
        self._group = group
        self._rows_from = rows_from
        self._rows_to = rows_to
        self._under_way: list[tuple[Tensor, Pending]] = []

    def start(self, sent: Tensor, backward: bool) -> Tensor:
        rows_from, rows_to = (
            (self._rows_to, self._rows_from) if backward else (self._rows_from, self._rows_to)
        )
        received = sent.new_empty(sum(rows_from), sent.shape[1])
        self._under_way.append(
            (received, self._group.all_to_all(received, sent.contiguous(), rows_from, rows_to))
        )
        return sent.new_empty(0)  # only links the two halves in the graph

    def finish(self) -> Tensor:
        received, pending = self._under_way.pop()
        pending.wait()
        return received


class _Start(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: _AllToAll) -> Tensor:
        ctx.exchange = exchange
        return exchange.start(x, backward=False)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.exchange.finish(), None


class _Finish(Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, exchange: _AllToAll) -> Tensor:
        ctx.exchange = exchange
        return exchange.finish()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.exchange.start(grad, backward=True), None
