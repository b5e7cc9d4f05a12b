"""A communicator that turns every race into a certain failure, for `pretrain verify` and the tests.

Outputs are NaN until `wait()`, inputs must not change before it, every operation must be waited for,
and the order of all operations must finish in the model of NCCL.
"""

from typing import Any

import torch
from torch import Tensor

from pretrain.comm.group import Group, Operation, Pending
from pretrain.comm.world import World
from pretrain.sharding.ordering import Meeting, find_stall


class CollectiveChecker:
    """Makes the groups that `world` forms from now on strict, and keeps their record."""

    def __init__(self, world: World) -> None:
        self.queue: list[list[Meeting]] = []
        self.unfinished: dict[int, str] = {}
        self.faults: list[str] = []
        self._host = world.host
        world.make_group = lambda *arguments: StrictGroup(self, *arguments)

    def first_fault(self) -> str | None:
        """The first fault of any rank. All ranks call it."""
        rank_faults = self.faults + [f"{label} was never waited for" for label in self.unfinished.values()]
        # Each distinct meeting travels once: written out every time, a large job's would fill the memory.
        numbers: dict[Meeting, int] = {}
        queue = [[numbers.setdefault(meeting, len(numbers)) for meeting in batch] for batch in self.queue]
        records = self._host.gather_json({"faults": rank_faults, "meetings": list(numbers), "queue": queue})
        for rank, record in enumerate(records):
            if record["faults"]:
                return f"on rank {rank}, {record['faults'][0]}"
        queues = []
        for record in records:
            meetings = [Meeting(label, tuple(ranks)) for label, ranks in record["meetings"]]
            queues.append([[meetings[number] for number in batch] for batch in record["queue"]])
        stall = find_stall(queues)
        return f"NCCL would hang: {stall}" if stall else None


class StrictGroup(Group):
    def __init__(self, checker: CollectiveChecker, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._checker = checker

    def launch(self, operation: Operation) -> Pending:
        checker = self._checker
        number = len(self._checker.queue)
        label = f"{operation.kind} of the {self.purpose} group"
        checker.queue.append(self._meetings(label, operation))
        checker.unfinished[number] = label

        copies = {id(tensor): tensor.detach().clone() for tensor in operation.inputs + operation.outputs}
        assert all(tensor.is_contiguous() for tensor in operation.inputs + operation.outputs)
        inputs, outputs = (
            [copies[id(t)] for t in tensors] for tensors in (operation.inputs, operation.outputs)
        )
        pending = super().launch(operation._replace(inputs=inputs, outputs=outputs))
        for output in operation.outputs:
            output.data.fill_(torch.nan if output.is_floating_point() else torch.iinfo(output.dtype).max)
        watched = [(tensor, _bytes(tensor).clone()) for tensor in operation.inputs + operation.outputs]

        def finish() -> None:
            pending.wait()
            del checker.unfinished[number]
            if not all(torch.equal(_bytes(tensor), before) for tensor, before in watched):
                checker.faults.append(f"a buffer of {label} was written before wait()")
            for output, result in zip(operation.outputs, outputs, strict=True):
                output.data.copy_(result)

        return Pending(finish)

    def _meetings(self, label: str, operation: Operation) -> list[Meeting]:
        def described(tensor: Tensor) -> str:
            return f"{label} ({tensor.numel()} × {tensor.dtype})"

        if operation.kind == "all_to_all":  # sizes differ from rank to rank
            return [Meeting(label, self.ranks)]
        if operation.kind != "exchange":
            return [Meeting(described(operation.inputs[0]), self.ranks)]
        mine = self.ranks[self.rank]
        peers = [self.ranks[peer] for peer in operation.peers]
        ends = [
            (mine, peer) if index < len(operation.inputs) else (peer, mine)
            for index, peer in enumerate(peers)
        ]
        return list(map(Meeting, map(described, operation.inputs + operation.outputs), ends))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)
