"""Which rows and positions of a batch a rank computes."""

import math
from typing import NamedTuple

from pretrain.config import Config
from pretrain.sharding.boxes import share
from pretrain.sharding.mesh import Mesh


def micro_batch_rows(global_rows: int, micro_batch: int, dp: int, dp_rank: int) -> list[range]:
    """A data rank's rows, in as many micro-batches as the busiest rank needs. Some may be empty."""
    count = max(1, -(-len(share(global_rows, dp, 0)) // micro_batch))
    local_rows = len(share(global_rows, dp, dp_rank))
    return [share(local_rows, count, index) for index in range(count)]


def padded_length(seq_len: int, config: Config, mesh: Mesh) -> int:
    """Padding at a sequence's end makes every split equal. Attention is causal, so no real token sees it."""
    parallel = config.parallel
    slices = mesh.tp * parallel.sequence_chunks if mesh.tp > 1 and parallel.sequence else 1
    multiple = slices * (2 * mesh.cp if mesh.cp > 1 else 1)
    return -(-seq_len // multiple) * multiple


def zigzag(length: int, cp: int, cp_rank: int) -> list[range]:
    """A context rank's positions: an early chunk and a late one, so that causal work is equal."""
    if cp == 1:
        return [range(length)]
    return [share(length, 2 * cp, chunk) for chunk in (cp_rank, 2 * cp - 1 - cp_rank)]


def ulysses_size(config: Config) -> int:
    """The neighbouring context ranks that trade heads. The ring joins `cp` / this many such groups."""
    parallel = config.parallel
    if parallel.cp_method == "ring" or parallel.cp == 1:
        return 1
    return parallel.ulysses_size or math.gcd(parallel.cp, config.model.heads // parallel.tp)


class HaloPart(NamedTuple):
    """Keys that lie in one chunk, and within the window of another."""

    source: int
    local: range  # among the source's own positions
    target: int
    chunk: int  # which of the target's two chunks


def halo_parts(length: int, cp: int, window: int) -> list[HaloPart]:
    """For each chunk, the `window` - 1 positions before it, in order."""
    size = length // (2 * cp)
    parts = []
    for target in range(cp):
        for chunk, positions in enumerate(zigzag(length, cp, target)):
            first = max(0, positions.start - window + 1)
            for earlier in range(first // size, positions.start // size):
                source, half = (earlier, 0) if earlier < cp else (2 * cp - 1 - earlier, 1)
                local = range(half * size + max(0, first - earlier * size), (half + 1) * size)
                parts.append(HaloPart(source, local, target, chunk))
    return parts
