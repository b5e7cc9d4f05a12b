"""What the teacher of `train.distill` adds to a rank's memory and traffic. It only runs forward."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pretrain.arch.block import BlockSpec
from pretrain.planner.footprint import BucketSize, UnitKind

if TYPE_CHECKING:
    from pretrain.planner.estimate import Estimate


class TeacherCosts:
    """In bytes. `estimate` is that of the teacher's config, and gives its sizes on the student's layout."""

    def __init__(self, estimate: "Estimate") -> None:
        self.estimate = estimate
        self.mesh = estimate.mesh
        self.stream = estimate.tokens * estimate.streams * estimate.residual * estimate.itemsize

    def weights(self, pp_rank: int) -> float:
        """Held through the whole step. There is no master copy."""
        total = 0
        for bucket, count in self.estimate.ranks[pp_rank].buckets.items():
            held = bucket.whole
            if self._is_transient(bucket):
                held = bucket.shard + (bucket.whole if self.mesh.pp > 1 else 0)
            total += count * held * self._width(bucket)
        return total

    def gathered(self, pp_rank: int, name: str) -> float:
        """The most that `shard=parameters` gathers for the embedding, a block or the head."""
        kinds = [kind for kind in self.estimate.ranks[pp_rank].units if kind.name == name]
        return max((self._gathered(kind.buckets) for kind in kinds), default=0)

    def work_space(self, pp_rank: int) -> float:
        """The most that a block needs: its input, its sum so far, one layer's tensors, and two buckets."""
        estimate = self.estimate
        blocks = [kind.spec for kind in estimate.ranks[pp_rank].units if isinstance(kind.spec, BlockSpec)]
        layers = [layer.saved_per_token(estimate.sizes) for block in blocks for layer in block.layers]
        running = 3 * self.stream + estimate.tokens * max(layers, default=0)
        if estimate.splits_tokens:  # a layer's gathered input, and its output before the ranks sum it
            running += 2 * estimate.tokens * estimate.config.model.dim * estimate.itemsize
        block = self.gathered(pp_rank, "block")
        return block + max(block + running, self.gathered(pp_rank, "embedding") + self.stream)

    def at_head(self, pp_rank: int) -> float:
        """Beside the student's head: the teacher's, and its last hidden state for all tokens."""
        estimate = self.estimate
        return (
            self.gathered(pp_rank, "head") + estimate.tokens * estimate.config.model.dim * estimate.itemsize
        )

    def sent(self, pp_rank: int) -> dict[str, float]:
        """In a step, by axis."""
        estimate = self.estimate
        mesh = self.mesh
        rank = estimate.ranks[pp_rank]
        tokens = max(estimate.rows, estimate.micro_batches) * estimate.positions
        stream = tokens * estimate.config.model.dim * estimate.itemsize
        blocks = {kind.spec: count for kind, count in rank.units.items() if isinstance(kind.spec, BlockSpec)}
        has_head = any(kind.name == "head" for kind in rank.units)
        tp_collectives = sum(count * self._tp_collectives(kind) for kind, count in rank.units.items())
        dispatched = sum(
            count * estimate.all_to_all_bytes(block.feed_forward) for block, count in blocks.items()
        )
        # At the tip of the V, a rank feeds itself.
        kept = has_head + (estimate.schedule == "zbv" and pp_rank == mesh.pp - 1)
        return {
            "dp": sum(count * self._gathers(bucket) for bucket, count in rank.buckets.items()),
            "tp": tp_collectives * stream * (1 - 1 / mesh.tp),
            "cp": tokens * sum(count * self._context_bytes(block) for block, count in blocks.items()),
            "pp": (len(rank.stages) - kept) * self.stream * tokens / estimate.tokens,
            "ep": 2 * dispatched * tokens,
        }

    def _gathers(self, bucket: BucketSize) -> float:
        """A pipeline gathers once for all its micro-batches."""
        count = self.estimate.micro_batches * bucket.uses if self.mesh.pp == 1 else 1
        return count * self.estimate.gather_bytes(bucket)

    def _tp_collectives(self, kind: UnitKind) -> float:
        sizes = self.estimate.sizes
        if not isinstance(kind.spec, BlockSpec):
            return kind.spec.tp_collectives(sizes)[0] / 2
        _, of_mixer = kind.spec.attention.tp_collectives(sizes)  # recomputing repeats all of its forward
        of_feed_forward, _ = kind.spec.feed_forward.tp_collectives(sizes)
        return of_mixer + min(of_feed_forward, 2)

    def _context_bytes(self, block: BlockSpec) -> float:
        """For each token. A forward pass sends what a second one would add."""
        if self.mesh.cp == 1:
            return 0
        sizes = self.estimate.context
        once, twice = (block.attention.context_cost(sizes._replace(forward_passes=count)) for count in (1, 2))
        return twice.ring_sent - once.ring_sent + once.ulysses_traded * (1 - 1 / sizes.ulysses)

    def _gathered(self, buckets: Iterable[BucketSize]) -> float:
        if self.mesh.pp > 1:  # a pipeline holds them all
            return 0
        return sum(bucket.whole * self._width(bucket) for bucket in buckets if self._is_transient(bucket))

    def _is_transient(self, bucket: BucketSize) -> bool:
        return self.estimate.config.parallel.shard == "parameters" and bucket.shards > 1

    def _width(self, bucket: BucketSize) -> int:
        return self.estimate.sum_itemsize if bucket.full_precision else self.estimate.itemsize
