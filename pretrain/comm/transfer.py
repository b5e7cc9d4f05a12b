"""Moves boxes of tensors between ranks, with one message for each pair that has any."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from pretrain.comm.group import Group, Pending
from pretrain.sharding.boxes import Box, Move


class Holdings:
    """Boxes of named tensors that lie on this rank."""

    def __init__(self) -> None:
        self._boxes: dict[str, list[tuple[Box, Tensor]]] = {}

    def add(self, name: str, box: Box, data: Tensor) -> None:
        self._boxes.setdefault(name, []).append((box, data))

    def view(self, name: str, box: Box) -> Tensor:
        """`box` lies within one of the boxes held."""
        return next(data[box.within(held)] for held, data in self._boxes[name] if held.intersect(box) == box)


class Transfer:
    """A rank needs only the moves that start or end at it, in any order."""

    def __init__(self, moves: Iterable[Move], group: Group) -> None:
        self._group = group
        this_rank = group.ranks[group.rank]
        self._kept: list[Move] = []
        self._sends: dict[int, list[Move]] = defaultdict(list)  # by the peer's rank in the group
        self._receives: dict[int, list[Move]] = defaultdict(list)
        index = {rank: at for at, rank in enumerate(group.ranks)}
        for move in sorted(moves):
            if move.source == move.target == this_rank:
                self._kept.append(move)
            elif move.source == this_rank:
                self._sends[index[move.target]].append(move)
            elif move.target == this_rank:
                self._receives[index[move.source]].append(move)

    def start(self, source: Holdings, target: Holdings, dtype: torch.dtype, device: torch.device) -> Pending:
        """The sources are read now. The targets are written by the end of `wait()`."""
        sent, received = (_messages(moves, dtype, device) for moves in (self._sends, self._receives))
        for move, packed in _unpacked(sent, self._sends):
            packed.copy_(source.view(move.name, move.box))
        pending = self._group.exchange(sent, received) if sent or received else Pending()
        for name, box, _, _ in self._kept:
            target.view(name, box).copy_(source.view(name, box))

        def unpack() -> None:
            pending.wait()
            for move, packed in _unpacked(received, self._receives):
                target.view(move.name, move.box).copy_(packed)

        return Pending(unpack)


def _messages(
    moves: dict[int, list[Move]], dtype: torch.dtype, device: torch.device
) -> list[tuple[int, Tensor]]:
    sizes = [sum(move.box.size for move in rank_moves) for rank_moves in moves.values()]
    return list(
        zip(moves, torch.empty(sum(sizes), dtype=dtype, device=device).split_with_sizes(sizes), strict=True)
    )


def _unpacked(
    messages: list[tuple[int, Tensor]], moves: dict[int, list[Move]]
) -> Iterator[tuple[Move, Tensor]]:
    for peer, flat in messages:
        for move, part in zip(moves[peer], flat.split([move.box.size for move in moves[peer]]), strict=True):
            yield move, part.view(move.box.shape)
