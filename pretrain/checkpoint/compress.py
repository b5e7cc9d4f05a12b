"""Lossless compression of floats by byte planes, after ZipNN and ZipServ (arXiv 2603.17435).

Trained values have few distinct exponents, and mantissas that are noise. Rotating the sign bit to the
bottom puts an fp32 exponent in one byte, and each byte's plane gets its own Huffman table from zstd.
"""

import numpy as np

from pretrain.zstd import zstd

# Matches in such data are accidents that cost more than they save, so zstd hardly looks for them.
_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.strategy: zstd.Strategy.fast,
    zstd.CompressionParameter.hash_log: 6,
    zstd.CompressionParameter.min_match: 7,
}


def compress(values: np.ndarray) -> bytes:
    width = values.itemsize
    words = values.view(f"<u{width}")
    rotated = (words << 1) | (words >> (8 * width - 1))
    stream = zstd.ZstdCompressor(options=_OPTIONS)
    stream.set_pledged_input_size(values.nbytes)
    blocks = []
    for plane in rotated.view(np.uint8).reshape(-1, width).T:
        blocks.append(stream.compress(plane.copy().data, stream.FLUSH_BLOCK))
    return b"".join([*blocks, stream.flush()])


def decompress(frame: memoryview, dtype: np.dtype, count: int) -> np.ndarray:
    """Raises ValueError unless the frame holds exactly `count` values."""
    width = dtype.itemsize
    try:
        if zstd.get_frame_info(frame).decompressed_size != count * width:
            raise ValueError("a compressed chunk has the wrong size")
        planes = np.frombuffer(zstd.decompress(frame), np.uint8)
    except zstd.ZstdError as error:
        raise ValueError(error) from None
    rotated = np.stack(list(planes.reshape(width, count)), axis=1).reshape(-1).view(f"<u{width}")
    return ((rotated >> 1) | (rotated << (8 * width - 1))).view(dtype)
