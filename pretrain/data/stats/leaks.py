"""Validation documents that are also in the training data.

One has leaked if at least half of its windows of 13 tokens occur there. A document that is too short
for a window must be an exact copy.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pretrain.data.cache import Cache, digest
from pretrain.data.stats.tables import DocumentTable, hash_of, identity
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.data.tokens.stream import Range, Stream
from pretrain.files import sync

NGRAM = 13
LEAKED_SHARE = 0.5
WINDOWS_AT_ONCE = 2**22  # of the validation data; more take another pass over the training data
_CHUNK = 2**16  # training tokens, so that the arithmetic stays in the processor's cache
_BASE = 0x9E3779B97F4A7C15


class HeldOut(NamedTuple):
    """A validation document."""

    set_name: str
    start: int  # in its set's stream
    hashes: np.ndarray  # of its windows, or one of the whole if it has none
    is_short: bool


class TrainingFile(NamedTuple):
    table: DocumentTable
    ranges: list[Range]  # what is trained on


def window_hashes(ids: np.ndarray) -> np.ndarray:
    """[n] ids -> [n - 12] polynomial hashes, by doubling the width: 2, 4, 8, then 8 + 4 + 1."""

    def joined(left: np.ndarray, left_width: int, right: np.ndarray, right_width: int) -> np.ndarray:
        right = right[left_width:]
        return left[: len(right)] * np.uint64(pow(_BASE, right_width, 2**64)) + right

    one = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(_BASE)
    two = joined(one, 1, one, 1)
    four = joined(two, 2, two, 2)
    eight = joined(four, 4, four, 4)
    return joined(joined(eight, 8, four, 4), 12, one, 1)


def _documents(name: str, stream: Stream, tokenizer: Tokenizer) -> Iterator[HeldOut]:
    edges = itertools.chain([0], stream.document_ends())
    marks = (tokenizer.bos_id, tokenizer.eos_id)
    for start, end in itertools.pairwise(edges):
        ids = np.empty(end - start, np.int64)
        stream.read(start, ids)
        text = slice(int(ids[0] in marks), len(ids) - int(ids[-1] in marks))
        hashes = window_hashes(ids[text])
        if stream.is_masked and len(hashes):  # a chat template's own words are in every conversation
            scored = np.ones(len(ids), bool)
            stream.unscore(start, scored)
            hashes = hashes[np.lib.stride_tricks.sliding_window_view(scored[text], NGRAM).all(1)]
        if len(hashes):
            yield HeldOut(name, start, hashes, False)
        else:
            yield HeldOut(name, start, np.array([hash_of(ids)], np.uint64), True)


def validation_parts(sets: Mapping[str, Stream], tokenizer: Tokenizer) -> Iterator[list[HeldOut]]:
    part: list[HeldOut] = []
    windows = 0
    for name, stream in sets.items():
        for document in _documents(name, stream, tokenizer):
            part.append(document)
            windows += len(document.hashes) + 16  # a document costs some memory itself
            if windows >= WINDOWS_AT_ONCE:
                yield part
                part = []
                windows = 0
    if part:
        yield part


class Search:
    """Looks for some validation documents' hashes in one training file after another."""

    def __init__(self, documents: Sequence[HeldOut], tokenizer: Tokenizer, cache: Cache) -> None:
        self._documents = documents
        self._tokenizer = tokenizer
        self._cache = cache
        self._hashes = np.unique(np.concatenate([document.hashes for document in documents]))
        self._key = hash_of(self._hashes.view("<u4"))
        # A table by the hashes' top bits turns most training windows away without a binary search.
        bits = max(16, (16 * len(self._hashes)).bit_length())
        self._shift = np.uint64(64 - bits)
        self._may_hold = np.zeros(2**bits, bool)
        self._may_hold[self._hashes >> self._shift] = True
        self._files: list[TrainingFile] = []
        self._first_seen = np.full((len(self._hashes), 2), -1)  # for each hash: file, position

    def add(self, training: TrainingFile) -> None:
        key = digest(identity(training.table.file, self._tokenizer), training.ranges, self._key)
        entry = self._cache.once(f"stats/{key}", lambda path: self._write_hits(training, path))
        indices, positions = np.fromfile(entry, "<i8").reshape(2, -1)
        is_new = self._first_seen[indices, 0] < 0
        self._first_seen[indices[is_new], 0] = len(self._files)
        self._first_seen[indices[is_new], 1] = positions[is_new]
        self._files.append(training)

    def leaked(self) -> Iterator[tuple[HeldOut, float, TrainingFile, int]]:
        """Each with the share of it that was found, and a place where a middle one of those windows lies."""
        for document in self._documents:
            places = self._first_seen[np.searchsorted(self._hashes, document.hashes)]
            seen = places[places[:, 0] >= 0]
            if len(seen) >= LEAKED_SHARE * len(places):
                file, position = seen[len(seen) // 2].tolist()
                yield document, len(seen) / len(places), self._files[file], position

    def _write_hits(self, training: TrainingFile, path: Path) -> None:
        positions = np.full(len(self._hashes), -1)

        def look_up(hashes: np.ndarray, places: np.ndarray) -> None:
            indices = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
            is_hit = (self._hashes[indices] == hashes) & (positions[indices] < 0)
            positions[indices[is_hit]] = places[is_hit]

        tokens = training.table.file.tokens
        for low, high in training.ranges:
            for start in range(low, high - NGRAM + 1, _CHUNK):
                hashes = window_hashes(tokens.read(start, min(start + _CHUNK + NGRAM - 1, high)))
                candidates = np.flatnonzero(self._may_hold.take((hashes >> self._shift).view(np.int64)))
                look_up(hashes[candidates], start + candidates)

        if any(document.is_short for document in self._documents):
            edges = np.array(training.ranges).reshape(-1)
            for rows in training.table.rows():
                is_trained_on = np.searchsorted(edges, rows["start"], "right") % 2 == 1
                look_up(rows["hash"][is_trained_on], rows["start"][is_trained_on])

        indices = np.flatnonzero(positions >= 0)
        np.stack([indices, positions[indices]]).astype("<i8").tofile(path)
        sync(path)
