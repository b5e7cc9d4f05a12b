"""Checks the width that was assumed for a token file with no header, against ids from all over the file."""

import functools
from pathlib import Path

import numpy as np

from pretrain.data.cache import reading, stamp
from pretrain.data.tokens.formats import evident_width, read_layout

_SAMPLES = 8
_SAMPLE = 4096  # bytes
_FEWEST_PAIRS = 64
_NAMES = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64"}


def other_dtype(path: Path) -> tuple[str, str] | None:
    """The type that would be assumed and the type that the ids seem to have, if they differ."""
    return _other_dtype(stamp(path))


@functools.lru_cache(maxsize=2**16)
def _other_dtype(stamped: tuple[str, int, int, int]) -> tuple[str, str] | None:
    path = Path(stamped[0])
    size = stamped[1]
    layout = read_layout(path, None)
    if not layout.is_width_assumed:
        return None
    stride = max(_SAMPLE, size // _SAMPLES // 8 * 8)
    blocks = []
    with reading(path), path.open("rb", buffering=0) as file:
        for position in [*range(0, size - _SAMPLE, stride), max(0, size - _SAMPLE) // 8 * 8]:
            file.seek(position)
            blocks.append(file.read(_SAMPLE))
    sample = b"".join(blocks)
    assumed = layout.tokens.dtype.itemsize
    width = evident_width(sample) or (1 if _are_bytes(sample) else assumed)
    return None if width == assumed else (_NAMES[assumed], _NAMES[width])


def _are_bytes(sample: bytes) -> bool:
    """In 8-bit ids, even and odd bytes share one uneven distribution.

    In 16-bit ids, either the low byte takes all values about equally, or the high byte is nearly always 0.
    """
    pairs = np.frombuffer(sample, "u1", len(sample) // 2 * 2).reshape(-1, 2)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]  # padding looks alike at any width
    if len(pairs) < _FEWEST_PAIRS:
        return False
    even, odd = (np.bincount(half, minlength=256) / len(pairs) for half in pairs.T)
    cosine = even @ odd / np.linalg.norm(even) / np.linalg.norm(odd)
    return bool(cosine > 0.85 and even @ odd > 1.5 / 256)
