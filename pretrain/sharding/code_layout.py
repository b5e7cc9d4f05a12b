"""The sizes of comm/coding.py's code, which the planner and the kernels need too."""

from typing import NamedTuple

ESCAPE = 7  # the digit of an exponent that lies outside its block's window of seven
CODE_BLOCK = 512  # weights that share a window
CODE_SEGMENT = 4096  # weights that can be decoded without reading any others
WEIGHTS_PER_ESCAPE = 18
CODE_ALIGNMENT = 16  # bytes; NCCL and the decoder move unaligned shards in smaller words


class CodeSizes(NamedTuple):
    """The bytes of each part of a shard's code, in their order."""

    rests: int  # each weight's sign and mantissa
    digits: int  # three bits for each weight
    escape_starts: int  # an int32 for each segment: how many escapes come before it
    lowest: int  # each block's window, by its lowest exponent
    escapes: int  # their exponents. The padding adds to their room


def code_sizes(shard_length: int) -> CodeSizes:
    """A shard's length is a multiple of 64."""
    segments = -(-shard_length // CODE_SEGMENT)
    blocks = -(-shard_length // CODE_BLOCK)
    sizes = CodeSizes(
        shard_length, shard_length * 3 // 8, 4 * segments, blocks, shard_length // WEIGHTS_PER_ESCAPE
    )
    return sizes._replace(escapes=sizes.escapes + -sum(sizes) % CODE_ALIGNMENT)
