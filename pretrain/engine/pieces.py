"""What a rank keeps of each tensor. Above the engine, nothing else of the layout shows."""

from typing import NamedTuple

from torch import Tensor

from pretrain.arch.specs import TensorSpec
from pretrain.sharding.boxes import Box


class Piece(NamedTuple):
    name: str
    box: Box
    data: Tensor  # live and contiguous, in the box's shape
    primary: bool  # of a box's replicas, exactly one is


class Shard(NamedTuple):
    """A run of one weight's elements, as flat views into a bucket."""

    spec: TensorSpec
    boxes: list[Box]
    primary: bool
    master: Tensor  # with `parallel.offload`, in host memory if there is a `bf16_copy`
    gradient: Tensor  # empty if the weight is frozen
    bf16_copy: Tensor | None  # the master in the compute dtype, where that differs

    @property
    def weights(self) -> Tensor:
        """What the layers compute with. It is always on the device."""
        return self.master if self.bf16_copy is None else self.bf16_copy

    def pieces(self, name: str, flat: Tensor) -> list[Piece]:
        """Any tensor that is laid out like this shard, as boxes."""
        parts = flat.split([box.size for box in self.boxes])
        return [
            Piece(name, box, part.view(box.shape), self.primary)
            for box, part in zip(self.boxes, parts, strict=True)
        ]
