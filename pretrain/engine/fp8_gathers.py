"""Gathers sharded matrices in fp8: each rank casts its shard once a step, and half the bytes travel.

The ranks first agree on each matrix's largest value. A cast therefore has the same bits as one that is made
of the whole matrix after a gather in bf16.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pretrain.comm.group import Pending
from pretrain.engine.bucket import Bucket
from pretrain.engine.fp8 import Fp8Linears
from pretrain.kernels.ops.fp8 import MAXIMA, MULTIPLE, WEIGHTS, fp8_dtype, quantize
from pretrain.kernels.ops.transpose import transpose_bytes
from pretrain.model.projection import Projection

CAST_WIDTH = 256  # the cast kernel wants a matrix, so a flat span is seen as rows of up to this


class _Matrix(NamedTuple):
    """The weight of one matmul, which may be several joined tensors, or a stack of experts."""

    key: tuple[str, ...]  # in the bucket's `casts`
    in_bucket: slice
    columns: int
    counts: Tensor  # the values that underflow, and all values


class Fp8Shard:
    """This rank's shard of one bucket, in fp8. It fills the bucket's `casts`, where the linears look."""

    def __init__(self, bucket: Bucket, matrices: list[_Matrix]) -> None:
        self.bucket = bucket
        self.matrices = matrices
        self._bytes = torch.zeros_like(bucket.published, dtype=torch.uint8)
        self._scales = torch.ones(len(matrices), dtype=torch.float32, device=self._bytes.device)
        first = bucket.sharers.rank * len(self._bytes)
        self._in_shard = [
            slice(max(matrix.in_bucket.start - first, 0), max(matrix.in_bucket.stop - first, 0))
            for matrix in matrices
        ]

    def largest(self) -> list[Tensor]:
        """Of this rank's span of each matrix."""
        spans = (self.bucket.published[at] for at in self._in_shard)
        return [
            torch.linalg.vector_norm(span, math.inf) if len(span) else span.new_zeros(()) for span in spans
        ]

    def cast(self, largest: Tensor) -> None:
        """`largest` is that of each whole matrix."""
        maxima = largest[:, None].repeat(1, MAXIMA)
        for index, (matrix, at) in enumerate(zip(self.matrices, self._in_shard, strict=True)):
            span = self.bucket.published[at]
            if len(span):
                rows = span.view(-1, math.gcd(len(span), CAST_WIDTH))
                plain, _, scale = quantize(rows, maxima[index], False, matrix.counts)
                self._bytes[at] = plain[: len(rows), : rows.shape[1]].view(torch.uint8).flatten()
            else:  # none of it lies here, but its scale is needed
                _, _, scale = quantize(
                    span.new_zeros(MULTIPLE, MULTIPLE), maxima[index], False, matrix.counts.clone()
                )
            self._scales[index] = scale

    def start_gather(self) -> Pending:
        whole = self._bytes.new_empty(self.bucket.sharers.size * len(self._bytes))
        arrival = self.bucket.sharers.all_gather(whole, self._bytes)

        def finish() -> None:
            arrival.wait()
            for matrix, scale in zip(self.matrices, self._scales, strict=True):
                plain = whole[matrix.in_bucket].view(-1, matrix.columns).view(fp8_dtype(gradient=False))
                self.bucket.casts[matrix.key] = plain, None, scale

        return Pending(finish)

    def add_transposes(self) -> None:
        """Only backward needs them."""
        for matrix in self.matrices:
            plain, transposed, scale = self.bucket.casts[matrix.key]
            if transposed is None:
                transposed = transpose_bytes(plain.view(torch.uint8)).view(plain.dtype)
                self.bucket.casts[matrix.key] = plain, transposed, scale


class Fp8Gathers:
    def __init__(self, buckets: Sequence[Bucket], units: Iterable[nn.Module], linears: Fp8Linears) -> None:
        projections = {
            module.names: module
            for unit in units
            for module in unit.modules()
            if isinstance(module, Projection) and module.fp8
        }
        self._by_sharers: dict[tuple[int, ...], list[Fp8Shard]] = defaultdict(list)
        for bucket in (bucket for bucket in buckets if bucket.in_fp8):
            own = [projection for names, projection in projections.items() if names[0] in bucket.parameters]
            # Or else something reads a weight in bf16, as a matmul does that must first join its weights.
            is_covered = sorted(name for each in own for name in each.names) == sorted(bucket.parameters)
            if is_covered and all(len(projection.weights) == 1 for projection in own):
                self._by_sharers[bucket.sharers.ranks].append(
                    Fp8Shard(bucket, [_matrix_of(projection, linears) for projection in own])
                )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around a training step's passes. Evaluation multiplies in bf16, and so gathers in bf16."""
        try:
            for shards in self._by_sharers.values():
                _cast_together(shards)
                for shard in shards:
                    shard.bucket.fp8_shard = shard
            yield
        finally:
            for shards in self._by_sharers.values():
                for shard in shards:
                    shard.bucket.fp8_shard = None


def _cast_together(shards: list[Fp8Shard]) -> None:
    """One all-reduce serves all buckets of the same sharers. Its maximum might lose a NaN, but not inf."""
    largest = torch.stack([value for shard in shards for value in shard.largest()]).float()
    largest.nan_to_num_(math.inf, math.inf)
    shards[0].bucket.sharers.all_reduce(largest, "max").wait()
    for shard, own in zip(shards, largest.split([len(shard.matrices) for shard in shards]), strict=True):
        shard.cast(own)


def _matrix_of(projection: Projection, linears: Fp8Linears) -> _Matrix:
    (weight,) = projection.weights
    start = int(weight.storage_offset())
    counts = linears.counts(projection.names)[WEIGHTS]
    return _Matrix(projection.names, slice(start, start + weight.numel()), weight.shape[-1], counts)
