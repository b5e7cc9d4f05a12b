"""Hashes of large token files, by which a resume notices that one has been edited.

Opening such a file reads only three blocks of it. This reads much more, but only once: the cache keeps the
result until the file is written to.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import xxhash

from pretrain.data.cache import Cache, digest, stamp
from pretrain.data.tokens.columns import BLOCK, Column
from pretrain.data.tokens.stream import TokenFile

HASHED_WHOLE = 2**33  # bytes in a source; beyond this, the first start would take minutes
SAMPLES = 256  # blocks of each file, in a larger source
_FILES_AT_ONCE = 8
_BYTES_AT_ONCE = 2**20


def with_full_hashes(files: list[TokenFile], cache: Cache) -> list[TokenFile]:
    """One source's files. Those that were hashed whole as they were opened stay as they are."""
    sampled = [file.tokens for file in files if not file.columns and not file.tokens.is_hashed_whole]
    if not sampled:
        return files
    whole = sum(tokens.size * tokens.dtype.itemsize for tokens in sampled) <= HASHED_WHOLE

    def hash_all() -> list[str]:
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            return list(pool.map(functools.partial(_hash, whole=whole), sampled))

    key = digest([(stamp(tokens.path), tokens.dtype.name) for tokens in sampled], whole)
    hashes = dict(zip(sampled, cache.remember(f"hashes/{key}.json", hash_all), strict=True))
    for file in files:
        if file.tokens in hashes and file.scored is not None:
            hashes[file.tokens] = digest(hashes[file.tokens], file.scored.content_hash)
    return [replace(file, content_hash=hashes.get(file.tokens, file.content_hash)) for file in files]


def _hash(tokens: Column, whole: bool) -> str:
    """A whole file gets the hash that it would have in a small source."""
    length = (_BYTES_AT_ONCE if whole else BLOCK) // tokens.dtype.itemsize
    stride = length if whole else max(length, tokens.size // SAMPLES)
    hasher = xxhash.xxh3_128(f"{tokens.dtype.name} {tokens.size}".encode())
    for position in range(0, tokens.size, stride):
        hasher.update(tokens.read(position, position + length).tobytes())
    return hasher.hexdigest() if whole else digest(hasher.hexdigest(), tokens.content_hash)
