"""The sizes of expert parallelism's buffers, for the engine and for `plan`.

A size is given in even shares: one share is what a rank sends to each rank if all experts are equally busy.
"""

import math

from pretrain.config import Config

GPU_BUFFER = 1.5  # in even shares
MOST_CHUNKS = 4
LEAST_CHUNK_ELEMENTS = 2**24  # a smaller chunk's matmuls would not fill a GPU


def even_share(config: Config, tokens: int) -> float:
    """In rows, for a micro-batch with this many tokens on a rank."""
    return tokens * config.model.moe.top_k / config.parallel.ep


def worst_load(config: Config) -> float:
    """The most that one rank can send to another, if every token chooses that rank's experts."""
    moe = config.model.moe
    worst = min(config.parallel.ep, moe.experts / moe.top_k)
    if moe.capacity:
        # The capacity is a whole sequence's, and a context rank's part of the sequence may take all of it.
        return min(worst, moe.capacity * config.parallel.cp)
    return worst


def first_buffer(config: Config, device: str) -> float:
    """The size that a run starts with. 0 stands for exact sizes, which cost a CPU nothing to read."""
    size = config.parallel.expert_buffer
    if config.parallel.ep == 1:
        return 0
    if size == "auto":
        size = 0 if device == "cpu" else GPU_BUFFER
    return min(size, worst_load(config))


def padding(config: Config, device: str) -> float:
    """The first buffers' rows, as a multiple of those that an even routing fills."""
    filled = min(config.model.moe.capacity or 1, 1)
    return max(first_buffer(config, device) / filled, 1)


def chunk_count(config: Config, tokens: int) -> int:
    """The pieces of each all-to-all. It decides the order of sums, so it must not depend on the loads."""
    if config.parallel.expert_chunks != "auto":
        return config.parallel.expert_chunks
    elements = tokens * config.model.moe.top_k * config.model.routed_dim
    return min(max(elements // LEAST_CHUNK_ELEMENTS, 1), MOST_CHUNKS)


def chunk_rows(config: Config, tokens: int, size: float) -> int:
    """What each chunk holds for each pair of ranks, in buffers of this size."""
    return math.ceil(size * even_share(config, tokens) / chunk_count(config, tokens))
