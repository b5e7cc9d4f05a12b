"""comm/coding.py's decoder in one pass: it reads a code once, and writes each weight once."""

import itertools

import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import GRID_HEIGHT, blocks, program, span
from pretrain.sharding.code_layout import CODE_BLOCK, CODE_SEGMENT, ESCAPE, code_sizes

_ESCAPE = tl.constexpr(ESCAPE)


@triton.jit(do_not_specialize=["digits_at", "starts_at", "lowest_at", "escapes_at"])
def _decode(
    Bits, Codes, length, code_length, digits_at, starts_at, lowest_at, escapes_at,
    SEGMENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program decodes one segment of one shard, as [groups, 8]: a group's digits fill three bytes."""
    segment = program(0)
    Code = Codes + program(1) * code_length
    group = span(segment, SEGMENT // 8)
    member = tl.arange(0, 8)[None, :]
    weight = group[:, None] * 8 + member
    has_group = group * 8 < length

    word = tl.zeros((SEGMENT // 8,), tl.int32)
    for byte in tl.static_range(3):
        word |= tl.load(Code + digits_at + group * 3 + byte, has_group, other=0).to(tl.int32) << (8 * byte)
    digit = (word[:, None] >> (3 * member)) & 7

    # An escape's place in its area is the number of escapes before it.
    escaped = (digit == _ESCAPE).to(tl.int32)
    in_group = tl.sum(escaped, 1)
    before_segment = tl.load((Code + starts_at).to(tl.pointer_type(tl.int32)) + segment)
    before_group = before_segment + tl.cumsum(in_group, 0) - in_group
    place = before_group[:, None] + tl.cumsum(escaped, 1) - 1
    place = tl.minimum(place, code_length - escapes_at - 1)  # even a code that overflowed stays in bounds
    rare = tl.load(Code + escapes_at + place, digit == _ESCAPE, other=0).to(tl.int32)

    lowest = tl.load(Code + lowest_at + group // (BLOCK // 8), has_group, other=0).to(tl.int32)
    exponent = tl.where(digit == _ESCAPE, rare, lowest[:, None] + digit)
    rest = tl.load(Code + weight, has_group[:, None], other=0).to(tl.int32)
    bits = (rest & 0x80) << 8 | exponent << 7 | rest & 0x7F
    tl.store(Bits + program(1) * length + weight, bits.to(tl.int16), has_group[:, None])


@TRITON.kernel
def decode_weights_(bits: Tensor, codes: Tensor) -> None:
    shards, length = bits.shape
    if shards > GRID_HEIGHT:
        return NotImplemented
    *part_starts, code_length = itertools.accumulate(code_sizes(length))
    _decode[blocks(length, CODE_SEGMENT), shards](
        bits, codes, length, code_length, *part_starts, SEGMENT=CODE_SEGMENT, BLOCK=CODE_BLOCK
    )
