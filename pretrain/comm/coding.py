"""A lossless code of fixed length for bf16 weights, after ZipServ's.

Most weights of a block have one of seven neighbouring exponents. Three bits say which, or that the exponent
is the next in an escape area. Sign and mantissa keep their byte. sharding/code_layout.py lists the parts.
A GPU decodes in one pass, with the Triton version of `kernels.decode_weights_`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.sharding.code_layout import CODE_BLOCK, CODE_SEGMENT, ESCAPE, code_sizes

ELEMENTS_AT_ONCE = 2**24  # bounds the temporaries


def _spans(length: int, shards: int) -> list[tuple[slice, slice, slice]]:
    """Runs of whole segments: their places among the weights, the three-bit digits and the blocks."""
    step = max(1, ELEMENTS_AT_ONCE // (shards * CODE_SEGMENT)) * CODE_SEGMENT
    return [
        (
            slice(at, at + step),
            slice(at * 3 // 8, (at + step) * 3 // 8),
            slice(at // CODE_BLOCK, (at + step) // CODE_BLOCK),
        )
        for at in range(0, length, step)
    ]


def _best_windows(exponents: Tensor) -> Tensor:
    """For each block, the lowest of the seven neighbouring exponents that cover most of it."""
    blocks = F.pad(exponents.long(), (0, -len(exponents) % CODE_BLOCK), value=256).view(-1, CODE_BLOCK)
    counts = blocks.new_zeros(len(blocks), 257, dtype=torch.int32)
    counts.scatter_add_(1, blocks, counts.new_ones(1).expand_as(blocks))
    below = F.pad(counts[:, :256].cumsum(1, dtype=torch.int32), (1, 0))
    return (below[:, ESCAPE:] - below[:, :-ESCAPE]).argmax(1).to(torch.uint8)


def _for_each_weight(lowest: Tensor, length: int) -> Tensor:
    return lowest.unsqueeze(-1).expand(*lowest.shape, CODE_BLOCK).flatten(-2)[..., :length]


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 24, bits, dtype=torch.int32, device=device)


def _repacked(digits: Tensor, bits: int, new_bits: int) -> Tensor:
    """The same runs of 24 bits, in digits of another width."""
    words = digits.unflatten(-1, (-1, 24 // bits)).int() << _shifts(bits, digits.device)
    words = words.sum(-1, keepdim=True, dtype=torch.int32)
    return (words >> _shifts(new_bits, digits.device) & 2**new_bits - 1).to(torch.uint8).flatten(-2)


def encode_(code: Tensor, shard: Tensor) -> Tensor:
    """Fills `code`, and returns whether the escapes overflowed their area, which makes it useless."""
    rests, packed, escape_starts, lowest, escapes = code.split(code_sizes(len(shard)))
    pairs = shard.view(torch.uint8).view(-1, 2)
    room = len(escapes)
    rare = escapes.new_zeros(room + 1)
    seen = shard.new_zeros((), dtype=torch.int64)
    for weights, triples, blocks in _spans(len(shard), 1):
        low, high = pairs[weights].unbind(-1)
        rests[weights] = high & 0x80 | low & 0x7F
        exponents = high << 1 | low >> 7
        lowest[blocks] = _best_windows(exponents)
        # An exponent below the window wraps round to above it.
        digits = (exponents - _for_each_weight(lowest[blocks], len(low))).clamp_(max=ESCAPE)
        packed[triples] = _repacked(digits, 3, 8)
        escaped = digits == ESCAPE
        counts = escaped.cumsum(0) + seen
        starts = counts[::CODE_SEGMENT] - escaped[::CODE_SEGMENT].long()
        escape_starts.view(torch.int32).narrow(0, weights.start // CODE_SEGMENT, len(starts)).copy_(starts)
        rare.scatter_(0, (counts - 1).where(escaped, room).clamp_(max=room), exponents)
        seen = counts[-1]
    escapes.copy_(rare[:room])
    return seen > room


def decode_(shards: Tensor, codes: Tensor) -> None:
    """codes [shards, bytes] -> shards [shards, weights]. It counts the escapes itself, in order."""
    rests, packed, _, lowest, escapes = codes.split(code_sizes(shards.shape[1]), 1)
    pairs = shards.view(torch.uint8).unflatten(1, (-1, 2))
    seen = codes.new_zeros(1, dtype=torch.int64)
    for weights, triples, blocks in _spans(shards.shape[1], len(shards)):
        digits = _repacked(packed[:, triples], 8, 3)
        rest = rests[:, weights]
        escaped = digits == ESCAPE
        # One flat scan: along an axis, CUDA gives each long row a single block of threads.
        counts = escaped.flatten().cumsum(0).view_as(escaped)
        counts += seen - F.pad(counts[:-1, -1:], (0, 0, 1, 0))
        rare = escapes.gather(1, (counts - 1).clamp_(0, escapes.shape[1] - 1))
        seen = counts[:, -1:]
        exponents = rare.where(escaped, digits + _for_each_weight(lowest[:, blocks], rest.shape[1]))
        pairs[:, weights, 0] = exponents << 7 | rest & 0x7F
        pairs[:, weights, 1] = rest & 0x80 | exponents >> 1
