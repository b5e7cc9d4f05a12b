"""Files of tokens, read in place, and joined into one long stream."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from pretrain.data.tokens.columns import WINDOW, Column
from pretrain.data.tokens.packing import Packing, pack_whole
from pretrain.errors import UserError

# (low, high) -> the positions from low to high, both included, at which documents start or end
Bounds = Callable[[int, int], Sequence[int]]


def bounds_at(ends: Column) -> Bounds:
    """From each document's exclusive end."""

    def between(low: int, high: int) -> list[int]:
        first = bisect.bisect_left(ends, low)
        return list(itertools.takewhile(lambda at: at <= high, (ends[at] for at in range(first, ends.size))))

    return between


@dataclass(frozen=True)
class TokenFile:
    name: str
    tokens: Column
    bounds: Bounds | None  # None where neither an index nor a separator is known
    count_documents: Callable[[], int | None]
    content_hash: str
    scored: Column | None = None  # of each token, whether it counts in the loss; None if all do
    # Pairs: a position, and how many more bytes the text before it had than its tokens spell
    surplus: Column | None = None
    former_tokens: Path | None = None  # the first release's, if it may have read the text otherwise
    columns: dict[str, Column] = field(default_factory=dict)  # all of a cached shard's, by suffix
    index: Column | None = None  # of a file that is read in place: what `bounds` reads
    ends_by: Literal["index", "table", "separator"] | None = None  # likewise, how `bounds` knows
    keeps_documents_whole: bool = False  # in one sample if they fit, so that an answer sees its question
    url: str | None = None  # of a token file that was downloaded
    # Of a cached shard: a document's number, from 0 -> the file and the record that it came from
    origin: Callable[[int], tuple[str, int]] | None = None

    def surplus_before(self, position: int) -> float:
        """Exact at the ends of documents, and interpolated within them."""
        table = self.surplus
        assert table is not None
        piece = bisect.bisect_left(range(table.size // 2), position, key=lambda at: table[2 * at])
        start, before, end, after = [0, 0, *table.read(max(0, 2 * piece - 2), 2 * piece + 2).tolist()][-4:]
        return before + (after - before) * (position - start) / max(end - start, 1)

    def check(self, ids: np.ndarray, position: int, vocab_size: int) -> None:
        """`ids` start at `position`."""
        if len(ids) and (ids.max() >= vocab_size or (ids.dtype.kind == "i" and ids.min() < 0)):
            first = int(np.flatnonzero((ids >= vocab_size) | (ids < 0))[0])
            raise UserError(
                f"{self.name}: token {position + first:,} has id {ids[first]}, but the vocabulary has "
                f"{vocab_size} ids. Set data.tokenizer to the one that wrote the file, or model.vocab_size "
                f"to its size. If its tokens are not {self.tokens.dtype.name}, set data.token_dtype. "
                "Where imported weights fix the size, leave out the documents that have this id."
            )


Range = tuple[int, int]  # from low up to high


class Stream:
    """Some files end to end, or only some ranges of that, in ascending order."""

    def __init__(
        self, files: list[TokenFile], vocab_size: int, ranges: Sequence[Range] | None = None
    ) -> None:
        self.files = files
        self.vocab_size = vocab_size
        self.is_masked = any(file.scored is not None for file in files)
        self._offsets = [0, *itertools.accumulate(file.tokens.size for file in files)]
        self.ranges = [(0, self._offsets[-1])] if ranges is None else list(ranges)
        self._range_starts = [0, *itertools.accumulate(high - low for low, high in self.ranges)]
        self.size = self._range_starts[-1]
        self.keeps_documents_whole = any(file.keeps_documents_whole for file in files)
        self._packings: dict[int, Packing] = {}  # by sequence length

    def head(self, size: int) -> "Stream":
        """The first `size` tokens."""
        ranges = [
            (low, min(high, low + size - start))
            for (low, high), start in zip(self.ranges, self._range_starts, strict=False)
            if start < size
        ]
        return Stream(self.files, self.vocab_size, ranges)

    def samples(self, seq_len: int) -> int:
        """Each sample's last token is the next one's first, so that every token is a target once."""
        if self.keeps_documents_whole:
            return len(self.packing(seq_len).starts)
        return max(0, self.size - 1) // seq_len

    def sample(self, index: int, seq_len: int) -> tuple[int, int]:
        """Its position, and how many targets it has. The one after the last whole sample has the rest."""
        if self.keeps_documents_whole:
            packing = self.packing(seq_len)
            return packing.starts[index], packing.targets[index]
        return index * seq_len, min(seq_len, self.size - 1 - index * seq_len)

    def packing(self, seq_len: int) -> Packing:
        if seq_len not in self._packings:
            self._packings[seq_len] = pack_whole(self.document_ends(), seq_len)
        return self._packings[seq_len]

    def document_ends(self) -> Iterator[int]:
        """Of the whole stream, read a window at a time."""
        for low in range(0, self.size, WINDOW):
            yield from self.bounds(low, min(low + WINDOW + 1, self.size))
        yield self.size

    def spans(self, low: int, high: int) -> list[tuple[TokenFile, int, int, int]]:
        """(file, where it starts in the stream, low and high within it)"""
        spans = []
        part = bisect.bisect_right(self._range_starts, low) - 1
        while part < len(self.ranges) and self._range_starts[part] < high:
            # From here on, positions count in all the files.
            shift = self.ranges[part][0] - self._range_starts[part]
            first = max(low + shift, self.ranges[part][0])
            stop = min(high + shift, self.ranges[part][1])
            index = bisect.bisect_right(self._offsets, first) - 1
            while index < len(self.files) and (offset := self._offsets[index]) < stop:
                file = self.files[index]
                spans.append(
                    (file, offset - shift, max(first - offset, 0), min(stop - offset, file.tokens.size))
                )
                index += 1
            part += 1
        return spans

    def read(self, position: int, out: np.ndarray) -> None:
        for file, base, low, high in self.spans(position, position + len(out)):
            ids = file.tokens.read(low, high)
            file.check(ids, low, self.vocab_size)
            out[base + low - position : base + high - position] = ids

    def unscore(self, position: int, scored: np.ndarray) -> None:
        """Clears the flags of the tokens from `position` on that do not count in the loss."""
        for file, base, low, high in self.spans(position, position + len(scored)):
            if file.scored is not None:
                scored[base + low - position : base + high - position] &= file.scored.read(low, high) != 0

    def surplus(self, low: int, high: int) -> tuple[float, bool]:
        """How many more bytes the text had than these tokens spell, and whether that is known of all."""
        spans = [(file, start, stop) for file, _, start, stop in self.spans(low, high) if start < stop]
        known = [
            file.surplus_before(stop) - file.surplus_before(start)
            for file, start, stop in spans
            if file.surplus is not None
        ]
        return sum(known), len(known) == len(spans)

    def bounds(self, low: int, high: int) -> list[int]:
        """Where documents start, after `low` and before `high`."""
        spans = self.spans(low, high)
        offsets = {base + at for file, base, *span in spans if file.bounds for at in file.bounds(*span)}
        joins = self._range_starts  # where text from elsewhere follows
        offsets.update(joins[bisect.bisect_right(joins, low) : bisect.bisect_left(joins, high)])
        return sorted(at for at in offsets if low < at < high)

    def last_documents(self, count: int) -> int | None:
        """Where the last `count` documents start, if there are more than that."""
        for high in range(self.size, 0, -WINDOW):
            boundaries = self.bounds(max(0, high - WINDOW - 1), high)
            if count <= len(boundaries):
                return boundaries[-count]
            count -= len(boundaries)
        return None


def scored_targets(rows: list[tuple[Stream, int, int]], seq_len: int) -> np.ndarray:
    """[rows, seq_len]: the targets that count in the loss, of rows given as (stream, position, targets)."""
    scored = np.arange(seq_len) < np.array([targets for _, _, targets in rows], np.int64)[:, None]
    for flags, (stream, position, targets) in zip(scored, rows, strict=True):
        stream.unscore(position + 1, flags[:targets])
    return scored
