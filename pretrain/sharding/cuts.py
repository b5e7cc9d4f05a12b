"""How a bucket's tensors lie in its flat buffer, which is cut into equal shards."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pretrain.arch.specs import TensorSpec
from pretrain.sharding.boxes import Box

ALIGNMENT = 64  # elements; matrix kernels want aligned starts
MOST_PADDING = 0.1
VOCABULARY_MULTIPLE = 128  # rows; with an odd count, cuBLAS falls back to a much slower kernel


@dataclass(frozen=True)
class Cuts:
    boxes: dict[str, Box]  # what the layers compute with
    offsets: dict[str, int]
    shard_length: int

    def span(self, name: str, shard: int) -> range:
        """The tensor's elements, in row-major order, that fall in a shard."""
        start = shard * self.shard_length - self.offsets[name]
        return range(max(start, 0), min(start + self.shard_length, self.boxes[name].size))

    def state_boxes(self, name: str, shard: int) -> list[Box]:
        span = self.span(name, shard)
        return self.boxes[name].flat_slice(span.start, span.stop)

    def shards_of(self, name: str, top: int, bottom: int) -> range:
        """The shards that hold any of the tensor's rows from `top` up to `bottom`."""
        box = self.boxes[name]
        top = max(top, box.start[0])
        bottom = min(bottom, box.stop[0])
        row = math.prod(box.shape[1:])
        first, end = (self.offsets[name] + (edge - box.start[0]) * row for edge in (top, bottom))
        return range(first // self.shard_length, -(-end // self.shard_length)) if first < end else range(0)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def padding_rows(spec: TensorSpec, box: Box) -> int:
    """Rows of zeros that follow a tensor in its bucket. They belong to no shard, and so never change."""
    return -box.shape[0] % VOCABULARY_MULTIPLE if spec.axes[0] == "vocab" else 0


def joined_sets(specs: Sequence[TensorSpec]) -> list[tuple[str, ...]]:
    """The names that lie end to end, in order. A tensor that is joined to none is a set of its own."""
    sets: dict[tuple, list[str]] = {}
    for spec in specs:
        sets.setdefault((spec.joined or spec.name, spec.shape[1:], spec.axes[1:]), []).append(spec.name)
    return list(map(tuple, sets.values()))


def _slabs(specs: Sequence[TensorSpec], boxes: dict[str, Box]) -> list[dict[str, int]]:
    """Each set's tensors, with the elements that they take."""
    padding = {spec.name: padding_rows(spec, boxes[spec.name]) * spec.shape[-1] for spec in specs}
    return [{name: boxes[name].size + padding[name] for name in names} for names in joined_sets(specs)]


def _lay_out(slab: dict[str, int], start: int) -> dict[str, int]:
    return dict(zip(slab, itertools.accumulate(slab.values(), initial=start), strict=False))


def cut_evenly(specs: Sequence[TensorSpec], boxes: dict[str, Box], shards: int) -> Cuts:
    """End to end, and cut wherever the shards' edges fall."""
    offsets: dict[str, int] = {}
    end = 0
    for slab in _slabs(specs, boxes):
        offsets |= _lay_out(slab, end)
        end += _aligned(sum(slab.values()))
    return Cuts(boxes, offsets, _aligned(-(-end // shards)))


def cut_between_tensors(specs: Sequence[TensorSpec], boxes: dict[str, Box], shards: int, turn: int) -> Cuts:
    """Whole slabs to each shard, largest first. `turn` rotates the shards, to even out equal layers."""
    filled = [0] * min(shards, len(specs))
    places = []
    for slab in sorted(_slabs(specs, boxes), key=lambda slab: -sum(slab.values())):
        emptiest = filled.index(min(filled))
        places.append((slab, (emptiest + turn) % shards, filled[emptiest]))
        filled[emptiest] += _aligned(sum(slab.values()))
    offsets: dict[str, int] = {}
    length = max(filled)
    for slab, shard, start in places:
        offsets |= _lay_out(slab, shard * length + start)
    return Cuts(boxes, offsets, length)


def _halved_between_tensors(even: Cuts) -> Cuts:
    """With a gap at one end, two shards' one edge falls between tensors, even between joined ones."""
    middle = even.shard_length
    edge = min((at for at in even.offsets.values() if at % ALIGNMENT == 0), key=lambda at: abs(at - middle))
    length = max(edge, 2 * middle - edge)
    return Cuts(even.boxes, {name: at + length - edge for name, at in even.offsets.items()}, length)


def cut_for_owners(specs: Sequence[TensorSpec], boxes: dict[str, Box], shards: int, turn: int) -> Cuts:
    """Keep matrices whole if the padding costs less than gathering them to owners, about 2 / (3 · shards)."""
    even = cut_evenly(specs, boxes, shards)
    whole = cut_between_tensors(specs, boxes, shards, turn)
    if shards == 2:
        whole = min(whole, _halved_between_tensors(even), key=lambda cuts: cuts.shard_length)
    padding = whole.shard_length / even.shard_length - 1
    return whole if padding <= min(2 / (3 * shards), MOST_PADDING) else even
