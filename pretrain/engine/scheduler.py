"""When each bucket is gathered and reduced. The order follows from the plan, so all ranks agree on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pretrain.engine.bucket import Bucket


class UnitPass(NamedTuple):
    """A unit's forward or backward pass over one micro-batch, or its deferred weight gradients."""

    unit: int
    makes_gradients: bool


class BucketScheduler:
    """Drives the buckets through one step's passes, which the runner then makes in that order."""

    def __init__(self, buckets: list[Bucket], passes: list[UnitPass], pipelined: bool, overlap: bool) -> None:
        by_unit = {unit: [b for b in buckets if unit in b.units] for unit in {passe.unit for passe in passes}}
        self._buckets = buckets
        self._passes = passes
        self._overlap = overlap
        self._needed = [by_unit[passe.unit] for passe in passes] + [[]]
        self._last_pass = {bucket: index for index, needed in enumerate(self._needed) for bucket in needed}
        # In a pipeline, micro-batches follow each other too closely to gather for each.
        self._short_lived = [bucket for bucket in buckets if bucket.transient and not pipelined]
        self._summing: list[Bucket] = []
        self._reducing: list[Bucket] = []
        self._index = 0
        # Both ends of a pipeline are sure to meet only before it starts and after it has drained.
        for bucket in buckets:
            if bucket.spans_stages:
                bucket.wait_for_weights()
        # Later stages are idle now. Elsewhere these would hold up a block's collectives among the same ranks.
        if overlap and pipelined:
            for bucket in buckets:
                bucket.start_gather()

    @contextmanager
    def next_pass(self) -> Iterator[None]:
        index = self._index
        self._index = self._index + 1
        needed = self._needed[index]
        upcoming = self._needed[index + 1]
        if self._overlap:
            for bucket in needed + upcoming:
                bucket.start_gather()
        for bucket in needed:
            bucket.wait_for_weights(for_backward=self._passes[index].makes_gradients)
            if self._passes[index].makes_gradients and not bucket.frozen and bucket not in self._summing:
                bucket.open_gradients()
                self._summing.append(bucket)

        yield

        for bucket in self._reducing:  # these have had a unit's time; waiting bounds their memory
            bucket.advance_reduce()
        self._reducing = [bucket for bucket in self._reducing if bucket.holds_bf16_buffers]
        for bucket in needed:
            last = index == self._last_pass[bucket]
            if last or (bucket in self._short_lived and bucket not in upcoming):
                bucket.release_weights()
                if bucket in self._summing and not bucket.spans_stages:
                    self._reduce(bucket, last)

    def _reduce(self, bucket: Bucket, last: bool) -> None:
        self._summing.remove(bucket)
        bucket.start_reduce(last)
        if self._overlap:
            self._reducing.append(bucket)
        else:
            bucket.finish_reduce()

    def finish(self) -> None:
        for bucket in self._buckets:  # in the plan's order: stages may have opened them in different ones
            if bucket in self._summing:
                self._reduce(bucket, last=True)
        for bucket in self._buckets:
            bucket.finish_reduce()
