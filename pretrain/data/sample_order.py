"""Which sample of a source is read when: one shuffle for each epoch, which survives a new sequence length.

A source is cut into blocks that hold a whole number of samples at every length of the run, and an epoch
shuffles the blocks. What has been read is therefore a set of whole blocks, and a stage with another length
goes on with the others. With one length, a block is a sample.

The samples of a block are neighbours in the text. To spread them over batches, they are shuffled within a
window of blocks. A new length starts at the next window, which passes over at most 1/256 of an epoch.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING

from pretrain.config import Config
from pretrain.data.length import length_stage, sequences_through
from pretrain.data.order import Mixer, Origin, Permutation

if TYPE_CHECKING:  # `status` reads positions, and needs no reader of data
    from pretrain.data.tokens.stream import Stream

WINDOWS = 256  # in an epoch, at least

CountSamples = Callable[[int], int]  # sequence length -> samples in an epoch

_permutation = functools.lru_cache(maxsize=1024)(Permutation)


@dataclass(frozen=True)
class Position:
    """How far one source has been read."""

    index: int  # of the next sample, counted over all epochs at this length
    seq_len: int
    block: int  # tokens

    def epochs(self, count: CountSamples) -> float:
        return self.index / max(count(self.seq_len), 1)

    def advanced(self, samples: int) -> "Position":
        return replace(self, index=self.index + samples)

    def sample(self, count: CountSamples, key: str) -> int:
        """The next sample's number in the source."""
        samples = count(self.seq_len)
        per_block = self.block // self.seq_len
        blocks = samples // per_block
        epoch, place = divmod(self.index, samples)
        if place >= blocks * per_block:  # the source's end, which fills no block, comes last
            return place
        if per_block > 1 and (window := _window(blocks)) > 1:
            first = place - place % (window * per_block)
            size = min(window * per_block, blocks * per_block - first)
            place = first + _permutation(size, f"{key}/{epoch}/{first}")[place - first]
        block, within = divmod(place, per_block)
        return _permutation(blocks, f"{key}/{epoch}")[block] * per_block + within

    def loses_place(self, seq_len: int, count: CountSamples) -> bool:
        """Whether the length was not foreseen, so that the blocks of this epoch do not fit it."""
        return bool(self.block % seq_len and self.index % max(count(self.seq_len), 1))

    def at_length(self, seq_len: int, count: CountSamples, planned_block: int) -> "Position":
        """The first position at another length that has not been read."""
        epoch, place = divmod(self.index, max(count(self.seq_len), 1))
        if place == 0:
            return Position(epoch * count(seq_len), seq_len, planned_block)
        if seq_len == self.seq_len:
            return self
        if self.loses_place(seq_len, count):
            return Position((epoch + 1) * count(seq_len), seq_len, planned_block)
        tokens = place * self.seq_len
        blocks = count(self.seq_len) * self.seq_len // self.block
        if tokens < blocks * self.block and (window := _window(blocks)) > 1:
            tokens = min(math.ceil(tokens / (window * self.block)) * window, blocks) * self.block
        place = min(math.ceil(tokens / seq_len), count(seq_len))
        return Position(epoch * count(seq_len) + place, seq_len, self.block)


def _window(blocks: int) -> int:
    return max(1, blocks // WINDOWS)


def position_keys(name: str) -> dict[str, str]:
    """Where cursors keep a source's position, if its count of samples alone does not tell it."""
    return {field.name: f"{name} ({field.name})" for field in fields(Position)}


def stored_position(cursors: Mapping[str, int], name: str, first_length: int) -> Position:
    keys = position_keys(name)
    if keys["index"] in cursors:
        return Position(**{field: cursors[key] for field, key in keys.items()})
    return Position(cursors.get(name, 0), first_length, first_length)


class SampleOrder:
    """The source and the sample at any place of a run, from its origin on."""

    def __init__(self, config: Config, origin: Origin, streams: Mapping[str, "Stream"]) -> None:
        self.config = config
        self.origin = origin
        self._counts = {name: streams[name].samples for name in config.data.source_names}
        extra_keys = {key for name in origin.cursors for key in position_keys(name).values()}
        given = {name: count for name, count in origin.cursors.items() if name not in extra_keys}
        self.mixer = Mixer(config, Origin(origin.step, given))
        # (step, source) for each source that a length sends into a new epoch before its time
        self.restarts: list[tuple[int, str]] = []
        # A stage's first step -> each source's count of samples given and its position, before that step
        self._stages: dict[int, dict[str, tuple[int, Position]]] = {}

        lengths = config.data.length_stages
        planned_block = math.lcm(*lengths.values())
        latest = {
            name: (given.get(name, 0), stored_position(origin.cursors, name, lengths[1]))
            for name in self._counts
        }
        for step in [origin.step, *(start for start in lengths if start > origin.step)]:
            seq_len = length_stage(config, step)[1]
            cursors = self.mixer.cursors(step)
            for name, count in self._counts.items():
                given_before, position = latest[name]
                position = position.advanced(cursors[name] - given_before)
                if position.loses_place(seq_len, count):
                    self.restarts.append((step, name))
                latest[name] = cursors[name], position.at_length(seq_len, count, planned_block)
            self._stages[step] = dict(latest)

    def at(self, step: int, row: int) -> tuple[int, int]:
        """The source of one row of a step's batch, and the sample's number in it."""
        source, given = self.mixer.at(sequences_through(self.config, step - 1) + row)
        name = self.mixer.names[source]
        key = f"{self.config.train.seed}/{name}"
        count = self._counts[name]
        since, seq_len = length_stage(self.config, step)
        if self.config.data.has_old_rules:
            return source, self._sample_by_old_rules(key, given, since, seq_len, count(seq_len))
        return source, self._position(name, step, given).sample(count, key)

    def given_before(self, step: int, row: int) -> int:
        """How many samples the source of this row has given before it, over all epochs."""
        return self.mixer.at(sequences_through(self.config, step - 1) + row)[1]

    def cursors(self, step: int) -> dict[str, int]:
        """All that an origin at this step needs."""
        cursors = self.origin.cursors | self.mixer.cursors(step)
        if self.config.data.has_old_rules:
            return cursors
        first_length = self.config.data.length_stages[1]
        for name in self._counts:
            position = self._position(name, step, cursors[name])
            if position != stored_position(cursors, name, first_length):
                values = asdict(position)
                cursors |= {key: values[field] for field, key in position_keys(name).items()}
        return cursors

    def epochs(self, step: int) -> dict[str, float]:
        """How often each source has been read once this step is over."""
        step = max(step, self.origin.step - 1)
        cursors = self.mixer.cursors(step + 1)
        return {
            name: self._position(name, step, cursors[name]).epochs(count)
            for name, count in self._counts.items()
        }

    def _position(self, name: str, step: int, given: int) -> Position:
        start = max((start for start in self._stages if start <= step), default=self.origin.step)
        given_before, position = self._stages[start][name]
        return position.advanced(given - given_before)

    def _sample_by_old_rules(self, key: str, given: int, since: int, seq_len: int, samples: int) -> int:
        """A stage with a new length shuffled the whole source anew, once for all its epochs."""
        epoch, place = divmod(given, samples)
        shuffle = f"{self.config.data.length_stages[1]} to {seq_len}" if since > 1 else epoch
        return _permutation(samples, f"{key}/{shuffle}")[place]
