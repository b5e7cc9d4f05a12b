"""`data.holdout`: which parts of a source are set aside for validation.

The parts are spread evenly over the source, so that they stand for all of it. They depend only on its tokens:
not on the seed, nor on the sequence length. Runs that are compared therefore share them.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import xxhash

from pretrain.console import log
from pretrain.data.tokens.stream import WINDOW, Range, Stream, TokenFile
from pretrain.errors import UserError

MOST_PARTS = 128  # each costs a search for a document's start
_SHORTEST_PART = 16  # tokens
_LONGEST_WHOLE_DOCUMENT = 2**16  # tokens; a longer one is cut
_LONG_CONTEXT = 8192  # tokens


def held_out_ranges(stream: Stream, holdout: int | float, key: str, has_old_rules: bool) -> list[Range]:
    """An integer counts documents, and a float is a fraction of the tokens. `key` is for messages."""
    if isinstance(holdout, int):
        last_start = _start_of_last_documents(stream, holdout, key)
        return [(last_start, stream.size)] if has_old_rules else _spread_documents(stream, holdout)
    tokens = round(holdout * stream.size)
    if tokens < 2:
        log.info("%s is too short to hold any of it out", key)
        return []
    return _last_tokens(stream, tokens) if has_old_rules else _spread_tokens(stream, tokens)


def without_held_out(stream: Stream, held_out: Iterable[Stream]) -> Stream:
    """Sources may share a file, and what one holds out no other may train on."""
    by_file: dict[tuple[str, int], list[Range]] = defaultdict(list)
    for other in held_out:
        for file, _, low, high in other.spans(0, other.size):
            by_file[_identity(file)].append((low, high))

    removed = []
    offset = 0
    for file in stream.files:
        removed += [(offset + low, offset + high) for low, high in by_file.get(_identity(file), [])]
        offset += file.tokens.size

    edges = [0, *itertools.chain.from_iterable(_merged(removed)), stream.size]
    kept = [(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high]
    return Stream(stream.files, stream.vocab_size, kept)


def _identity(file: TokenFile) -> tuple[str, int]:
    return file.content_hash, file.tokens.size


def _merged(ranges: Iterable[Range]) -> list[Range]:
    merged: list[Range] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return merged


def _anchor(stream: Stream, part: int, parts: int, length: int = 0) -> int:
    """A place for `length` tokens in the part's share of the stream. It varies, as data may be periodic."""
    low = stream.size * part // parts
    high = stream.size * (part + 1) // parts
    room = high - low - length
    if room <= 0:
        return max(0, high - length)
    return low + xxhash.xxh3_64_intdigest(f"holdout/{part}".encode()) % room


def _spread_documents(stream: Stream, count: int) -> list[Range]:
    parts = min(count, MOST_PARTS)
    held: set[Range] = set()
    for part in range(parts):
        wanted = count * (part + 1) // parts - len(held)
        following = _documents_from(stream, _anchor(stream, part, parts))
        wrapping = itertools.chain(following, _documents_from(stream, 0))
        for document in itertools.islice(itertools.filterfalse(held.__contains__, wrapping), wanted):
            held.add(document)
    return _merged(held)


def _documents_from(stream: Stream, position: int) -> Iterator[Range]:
    """The documents that start at `position` or later."""

    def starts() -> Iterator[int]:
        if position == 0:
            yield 0
        low = position
        width = 2**10
        while low < stream.size:
            high = min(low + width, stream.size)
            yield from stream.bounds(max(low - 1, 0), high)
            low = high
            width = min(2 * width, WINDOW)
        yield stream.size

    return itertools.pairwise(starts())


def _spread_tokens(stream: Stream, tokens: int) -> list[Range]:
    """Whole documents where they are short enough. What a part takes too much, the next ones take less."""
    parts = max(1, min(tokens // _SHORTEST_PART, MOST_PARTS))
    reach = min((stream.size - tokens) // 2, _LONGEST_WHOLE_DOCUMENT)
    if not stream.keeps_documents_whole:  # a piece of a conversation may lack its question, or its answer
        reach = min(reach, tokens // 2)
    # A piece that is cut from a document loses its context, so such pieces are fewer and longer.
    shortest_cut = min(max(tokens // 16, 4 * _SHORTEST_PART), _LONG_CONTEXT)

    held: list[Range] = []
    taken = 0
    for part in range(parts):
        wanted = tokens * (part + 1) // parts - taken
        if wanted <= 0:
            continue
        anchor = max(_anchor(stream, part, parts, wanted), held[-1][1] if held else 0)
        span = _whole_documents(stream, anchor, wanted, reach)
        if not span and (wanted >= shortest_cut or (not held and part == parts - 1)):
            span = (anchor, min(anchor + wanted, stream.size))
        if span and span[0] < span[1]:
            held.append(span)
            taken += span[1] - span[0]
    return _merged(held) if taken >= 2 else []


def _whole_documents(stream: Stream, anchor: int, wanted: int, reach: int) -> Range | None:
    """About `wanted` tokens, from the next start of a document to an end. None if either is out of reach."""
    starts = stream.bounds(max(anchor - 1, 0), min(anchor + reach + 1, stream.size))
    if not starts:
        return None
    start = starts[0]
    target = start + wanted
    ends = stream.bounds(
        max(start, min(target, stream.size) - reach - 1), min(target + reach + 1, stream.size)
    )
    if stream.size <= target + reach:
        ends.append(stream.size)
    if not ends:
        return None
    after = bisect.bisect_left(ends, target)
    return start, min(ends[max(after - 1, 0) : after + 1], key=lambda end: abs(end - target))


def _start_of_last_documents(stream: Stream, count: int, key: str) -> int:
    """Refuses a source that has no more than `count` documents."""
    has_bounds = all(file.bounds for file in stream.files)
    if has_bounds and (start := stream.last_documents(count)) is not None:
        return start
    cause = f"has no more than {count} documents" if has_bounds else "does not say where its documents end"
    raise UserError(
        f"data.holdout={count} counts documents, and {key} {cause}. "
        "Give a fraction, such as data.holdout=0.02."
    )


def _last_tokens(stream: Stream, tokens: int) -> list[Range]:
    """Runs of earlier releases hold out the source's end, from the nearest end of a document."""
    target = stream.size - tokens
    reach = min(tokens // 2, target // 2, WINDOW)
    nearby = stream.bounds(target - reach, target + reach)
    cut = min(nearby, key=lambda bound: abs(bound - target), default=target)
    return [(cut, stream.size)]
