"""Which sample of which source comes at any place in a run, in constant time and memory."""

import bisect
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import xxhash

from pretrain.config import Config
from pretrain.data.length import sequences_through

_ROUNDS = 8
_MASK = 2**64 - 1


class Permutation:
    """A keyed shuffle of range(size) that stores nothing.

    A Feistel network on a rectangle that just covers the range (Black and Rogaway, 2002); a result beyond
    the range goes through again. It uses no library's generator, so the order never changes with a release.
    """

    def __init__(self, size: int, key: str) -> None:
        self.size = size
        self._rows = max(4, math.isqrt(size - 1) + 1)
        self._columns = max(4, -(-size // self._rows))
        self._keys = [xxhash.xxh3_64_intdigest(f"{turn}/{key}".encode()) for turn in range(_ROUNDS)]

    def __getitem__(self, index: int) -> int:
        rows = self._rows
        columns = self._columns
        while True:
            left, right = divmod(index, columns)
            for key in self._keys:
                mixed = (right ^ key) * 0xBF58476D1CE4E5B9 & _MASK
                mixed = (mixed ^ mixed >> 31) * 0x94D049BB133111EB & _MASK
                left, right, rows, columns = right, (left + (mixed >> 16)) % rows, columns, rows
            index = left * columns + right
            if index < self.size:
                return index


class _Interleaving:
    """An even interleaving of sources: halve them, and deal samples to the halves as Bresenham draws a line.

    Each halving adds at most half a sample of error. `owed` is what rounding has kept from each source in
    earlier stages; it sets where the line starts, so that errors do not add up over stages.
    """

    def __init__(self, shares: Sequence[Fraction], owed: Sequence[Fraction]) -> None:
        self.middle = middle = len(shares) // 2
        if middle:
            slope = Fraction(sum(shares[:middle])) / (sum(shares) or 1)
            debt = sum(owed[:middle]) - slope * sum(owed)
            self.rise = 2 * slope.numerator
            self.run = 2 * slope.denominator
            self.offset = min(max(math.floor((debt + Fraction(1, 2)) * self.run), 0), self.run - 1)
            self.first = _Interleaving(shares[:middle], owed[:middle])
            self.second = _Interleaving(shares[middle:], owed[middle:])

    def counts(self, samples: int) -> list[int]:
        if not self.middle:
            return [samples]
        first = (samples * self.rise + self.offset) // self.run
        return self.first.counts(first) + self.second.counts(samples - first)

    def at(self, place: int) -> tuple[int, int]:
        """The source at a place, and how many samples it has given before."""
        if not self.middle:
            return 0, place
        first, rest = divmod(place * self.rise + self.offset, self.run)
        if rest + self.rise >= self.run:
            return self.first.at(first)
        source, given = self.second.at(place - first)
        return self.middle + source, given


def stage_weights(config: Config) -> dict[int, list[float]]:
    """First step -> the weight of each source, in order of steps."""
    data = config.data
    weights = {1: [source.weight for source in data.sources.values()]}
    for stage in sorted(data.stages, key=lambda stage: stage.start):
        if stage.weights is not None:
            weights[stage.start] = [stage.weights.get(name, 0.0) for name in data.source_names]
    return weights


def _stages(config: Config) -> Iterator[tuple[int, _Interleaving]]:
    """Each stage's first place and interleaving. No stage depends on a later one."""
    weights = stage_weights(config)
    starts = [sequences_through(config, step - 1) for step in weights]
    owed = [Fraction(0)] * len(config.data.source_names)
    for start, end, raw_weights in zip(starts, [*starts[1:], starts[-1]], weights.values(), strict=True):
        total = sum(map(Fraction, raw_weights))
        shares = [Fraction(weight) / total for weight in raw_weights]
        interleaving = _Interleaving(shares, owed)
        yield start, interleaving
        given = interleaving.counts(end - start)
        owed = [debt + share * (end - start) - n for debt, share, n in zip(owed, shares, given, strict=True)]


@dataclass(frozen=True)
class Origin:
    """Before `step`, each source had given this many samples. A fresh run is Origin(1, {})."""

    step: int
    cursors: dict[str, int]


class Mixer:
    """Places count the samples of all steps, from 0.

    An origin taken from `cursors` gives the same run. One that is ahead, after skipped batches, moves the
    interleaving ahead as well, so that the batches that follow are those that would have followed.
    """

    def __init__(self, config: Config, origin: Origin) -> None:
        self.config = config
        self.origin = origin
        self.names = config.data.source_names
        self._starts, self._interleavings = zip(*_stages(config), strict=True)
        place = sequences_through(config, origin.step - 1)
        self._ahead = sum(origin.cursors.values()) - place
        # A cursor is its stage's base plus the interleaving's count. It runs on from stage to stage.
        bases = [[0] * len(self.names)]
        for stage, start in enumerate(self._starts[1:], start=1):
            before = self._within(stage - 1, start)
            after = self._within(stage, start)
            bases.append([base + old - new for base, old, new in zip(bases[-1], before, after, strict=True)])
        self._bases = bases
        shifts = [
            origin.cursors.get(name, 0) - n for name, n in zip(self.names, self.counts(place), strict=True)
        ]
        self._bases = [list(map(operator.add, base, shifts)) for base in bases]

    def _within(self, stage: int, place: int) -> list[int]:
        return self._interleavings[stage].counts(place - self._starts[stage] + self._ahead)

    def counts(self, place: int) -> list[int]:
        """Samples that each source has given before a place."""
        stage = bisect.bisect_right(self._starts, place) - 1
        return list(map(operator.add, self._bases[stage], self._within(stage, place)))

    def cursors(self, step: int) -> dict[str, int]:
        """The same before a step, by name. A source that has left the mix keeps its cursor."""
        counts = self.counts(sequences_through(self.config, step - 1))
        return self.origin.cursors | dict(zip(self.names, counts, strict=True))

    def at(self, place: int) -> tuple[int, int]:
        """The source at a place, and how many samples it has given before."""
        stage = bisect.bisect_right(self._starts, place) - 1
        source, given = self._interleavings[stage].at(place - self._starts[stage] + self._ahead)
        return source, self._bases[stage][source] + given
