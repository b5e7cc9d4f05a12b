"""A group of ranks, and the few collectives that behave alike on NCCL and gloo.

Each starts at once and returns a handle. Until `wait()`, leave its inputs alone and do not read its outputs.
"""

import itertools
import json
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.comm import launches
from pretrain.comm.timer import PhaseTimer
from pretrain.errors import Failure, classified, retried

Result = TypeVar("Result")
Finish = Callable[[], object]

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Pending:
    """Waiting twice is harmless here; on a gloo send it would hang."""

    def __init__(self, finish: Finish | None = None) -> None:
        self._finish = finish

    @property
    def in_flight(self) -> bool:
        return self._finish is not None

    def wait(self) -> None:
        finish = self._finish
        self._finish = None
        if finish:
            finish()


class Operation(NamedTuple):
    """A collective, described so that a subclass of Group can check, count or delay it."""

    kind: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    start: Callable[[list[Tensor], list[Tensor]], Finish]
    peers: Sequence[int] = ()  # of an exchange: one for each input, then one for each output
    kept_rows: int = 0  # of an all-to-all: the input's rows that stay on this rank


def _waiter(work: Any) -> Finish:
    """torch gives no handle only to a rank outside the group."""
    assert work is not None
    return work.wait


class Group:
    _named: "weakref.WeakValueDictionary[str, Group]" = weakref.WeakValueDictionary()
    _serial = itertools.count()
    # Sees each operation before it starts, and may return what to call once it has ended.
    observer: "Callable[[Group, Operation], Finish | None] | None" = None

    def __init__(
        self,
        ranks: Sequence[int] = (0,),
        rank: int = 0,
        handle: Any = None,
        purpose: str = "alone",
        timer: PhaseTimer | None = None,
        tag: int = 0,
    ) -> None:
        """With different tags, two threads may send JSON over one gloo `handle`."""
        self.ranks = tuple(ranks)
        self.rank = rank
        self.size = len(ranks)  # `ranks` are the world's numbers
        self.purpose = purpose
        self.name = f"{purpose}-{next(Group._serial)}"
        self._handle = handle
        self._tag = tag
        self._timer = timer or PhaseTimer(torch.device("cpu"))
        self._launches = launches.Launches(purpose, self.ranks, rank)
        Group._named[self.name] = self

    @staticmethod
    def named(name: str) -> "Group":
        """A torch.library op takes no objects, so it takes a group's name."""
        return Group._named[name]

    def launch(self, operation: Operation) -> Pending:
        # gloo would silently send the wrong elements of a strided view.
        assert all(tensor.is_contiguous() for tensor in operation.inputs + operation.outputs)
        arrived = Group.observer and Group.observer(self, operation)
        self._launches.count(operation.peers)
        finish = operation.start(operation.inputs, operation.outputs)

        def timed_finish(_held: Operation = operation) -> None:
            with self._timer.phase("communication"):
                finish()
            if arrived:
                arrived()

        return Pending(timed_finish)

    def _collective(self, operation: Operation) -> Pending:
        if self.size > 1:
            return self.launch(operation)
        (source,) = operation.inputs
        (target,) = operation.outputs
        if target is not source:
            target.copy_(source.view(target.shape))  # does nothing where they are the same memory
        return Pending()

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Pending:
        def start(inputs: list[Tensor], outputs: list[Tensor]) -> Finish:
            reduction = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX
            return _waiter(dist.all_reduce(outputs[0], reduction, self._handle, async_op=True))

        return self._collective(Operation("all_reduce", [tensor], [tensor], start))

    def broadcast(self, tensor: Tensor, source: int) -> Pending:
        """`source` is a rank in this group."""

        def start(inputs: list[Tensor], outputs: list[Tensor]) -> Finish:
            return _waiter(dist.broadcast(outputs[0], self.ranks[source], self._handle, async_op=True))

        return self._collective(Operation("broadcast", [tensor], [tensor], start))

    def all_gather(self, whole: Tensor, part: Tensor) -> Pending:
        """`part` may be this rank's own slice of `whole`."""

        def start(inputs: list[Tensor], outputs: list[Tensor]) -> Finish:
            if not self._is_gloo:
                return _waiter(
                    _all_gather(outputs[0].view(-1), inputs[0].view(-1), self._handle, async_op=True)
                )
            # gloo's own all-gather goes through a second copy of the whole.
            parts = outputs[0].view(self.size, -1)
            local = inputs[0].view(-1)
            parts[self.rank].copy_(local)
            return self._send_and_receive(
                [(peer, local) for peer in self._others], [(p, parts[p]) for p in self._others]
            )

        return self._collective(Operation("all_gather", [part], [whole], start))

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> Pending:
        """`part` may be this rank's own slice of `whole`."""

        def start(inputs: list[Tensor], outputs: list[Tensor]) -> Finish:
            if not self._is_gloo:
                local = outputs[0].view(-1)
                parts = inputs[0].view(-1)
                return _waiter(_reduce_scatter(local, parts, group=self._handle, async_op=True))
            # gloo's own reduce-scatter is a whole all-reduce: twice the bytes.
            parts = inputs[0].view(self.size, -1)
            local = outputs[0].view(-1)
            arrivals = [(peer, torch.empty_like(local)) for peer in self._others]
            arrived = self._send_and_receive([(peer, parts[peer]) for peer in self._others], arrivals)

            def add_up() -> None:
                arrived()
                local.copy_(parts[self.rank])
                for _, arrival in arrivals:
                    local.add_(arrival)

            return add_up

        return self._collective(Operation("reduce_scatter", [whole], [part], start))

    def all_to_all(self, received: Tensor, sent: Tensor, rows_from: list[int], rows_to: list[int]) -> Pending:
        def start(inputs: list[Tensor], outputs: list[Tensor]) -> Finish:
            return _waiter(
                dist.all_to_all_single(outputs[0], inputs[0], rows_from, rows_to, self._handle, async_op=True)
            )

        return self._collective(
            Operation("all_to_all", [sent], [received], start, kept_rows=rows_to[self.rank])
        )

    def exchange(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> Pending:
        """One batch of sends and receives, each a (peer's rank in this group, tensor)."""
        peers = [peer for peer, _ in (*sends, *receives)]

        def start(inputs: list[Tensor], outputs: list[Tensor]) -> Finish:
            paired = list(zip(peers, inputs + outputs, strict=True))
            return self._send_and_receive(paired[: len(sends)], paired[len(sends) :])

        return self.launch(
            Operation("exchange", [t for _, t in sends], [t for _, t in receives], start, peers)
        )

    def _send_and_receive(
        self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]
    ) -> Finish:
        operations = [
            dist.P2POp(dist.irecv, tensor, self.ranks[peer], self._handle) for peer, tensor in receives
        ]
        operations += [
            dist.P2POp(dist.isend, tensor, self.ranks[peer], self._handle) for peer, tensor in sends
        ]
        works = dist.batch_isend_irecv(operations)
        return lambda: [work.wait() for work in works]

    @property
    def _is_gloo(self) -> bool:
        return dist.get_backend(self._handle) == "gloo"

    @property
    def _others(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]

    def reduce_json(self, value: Any, merge: Callable[[Any, Any], Any], to_all: bool = True) -> Any:
        """All ranks' values, merged in their order. For host groups; it blocks.

        They go up a binomial tree and the result comes down it, so a rank talks to at most log2(size) others.
        Without `to_all`, only rank 0 has the whole result.
        """
        span = self.rank & -self.rank or self.size  # this rank's subtree
        children = [self.rank + 2**bit for bit in range((min(span, self.size - self.rank) - 1).bit_length())]
        result = json.loads(json.dumps(value))

        def travel() -> None:
            nonlocal result
            for child in children:
                result = merge(result, self._receive_json(child))
            if self.rank:
                self._send_json(result, self.rank - span)
            if self.rank and to_all:
                result = self._receive_json(self.rank - span)
            if to_all:
                for child in reversed(children):
                    self._send_json(result, child)

        if self.size > 1:
            self.launch(Operation("reduce_json", [], [], lambda inputs, outputs: travel)).wait()
        return result

    def _send_json(self, value: Any, peer: int) -> None:
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        for message in torch.tensor([len(text)], device="cpu"), text:
            dist.send(message, self.ranks[peer], self._handle, self._tag)

    def _receive_json(self, peer: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        dist.recv(length, self.ranks[peer], self._handle, self._tag)
        text = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        dist.recv(text, self.ranks[peer], self._handle, self._tag)
        return json.loads(text.numpy().tobytes())

    def gather_json(self, value: Any, to_all: bool = True) -> list[Any]:
        """Every rank's value."""
        return self.reduce_json([value], operator.add, to_all)

    def broadcast_json(self, value: Any) -> Any:
        """Rank 0's value, once every rank has come."""
        return self.reduce_json(None if self.rank else value, lambda first, _: first)

    def agree(self, function: Callable[[], Result]) -> Result:
        """Run `function`, retrying transient faults. If any rank fails, all raise the first failure."""
        results = []
        report = None
        try:
            results.append(retried(function)())
        except Failure as failure:
            report = [type(classified(failure)).__name__, str(failure)]
        if report := self.reduce_json(report, lambda first, later: first or later):
            kind, message = report
            raise _failure_kinds(Failure).get(kind, Failure)(message)
        return results[0]


def _failure_kinds(base: type[Failure]) -> dict[str, type[Failure]]:
    kinds = {base.__name__: base}
    for subclass in base.__subclasses__():
        kinds |= _failure_kinds(subclass)
    return kinds
