"""From a place in a stream of tokens back to its documents' files and records."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pretrain.data.tokens.columns import WINDOW, Column
from pretrain.data.tokens.stream import Stream, TokenFile

MOST_COUNTED = 2**28  # tokens; a larger token file would take too long to count its documents
_counted: WeakKeyDictionary[Column, np.ndarray] = WeakKeyDictionary()


class Document(NamedTuple):
    """The part of a document that lies from `low` up to `high` in a stream."""

    file: str
    record: int | None  # from 1
    token: int  # where this part starts in its file
    low: int
    high: int

    def as_json(self) -> dict[str, Any]:
        place = {"file": self.file, "record": self.record}
        return place if self.record else place | {"token": self.token}


def described(place: dict[str, Any]) -> str:
    within = f"record {place['record']}" if place["record"] else f"token {place['token']:,}"
    return f"{place['file']}, {within}"


def document_ends(file: TokenFile) -> Iterator[np.ndarray]:
    """Each document's exclusive end, some at a time."""
    if ".ends" in file.columns:
        yield from (ends for _, ends in file.columns[".ends"].scan(whole=True))
        return
    size = file.tokens.size
    for low in range(0, size, WINDOW):
        high = min(low + WINDOW, size)
        ends = np.unique(np.array(file.bounds(low, min(high + 1, size)) if file.bounds else [], np.int64))
        yield ends[(ends > low) & (ends <= high) & (ends < size)]
    yield np.array([size] if size else [], np.int64)


def _all_ends(file: TokenFile) -> np.ndarray:
    if file.tokens not in _counted:
        _counted[file.tokens] = np.concatenate(list(document_ends(file)))
    return _counted[file.tokens]


def document_at(file: TokenFile, position: int) -> Document:
    """Of one token, counted in the file."""
    name = file.url or file.name
    record = None
    if file.origin:
        name, record = file.origin(bisect.bisect_right(file.columns[".ends"], position))
    elif file.bounds and file.tokens.size <= MOST_COUNTED:
        record = int(np.searchsorted(_all_ends(file), position, "right")) + 1
    return Document(name, record, position, position, position + 1)


def documents_in(stream: Stream, low: int, high: int) -> list[Document]:
    documents = []
    for file, base, start, stop in stream.spans(low, high):
        inner = [at for at in file.bounds(start, stop) if start < at < stop] if file.bounds else []
        for first, end in itertools.pairwise(sorted({start, *inner, stop})):
            documents.append(document_at(file, first)._replace(low=base + first, high=base + end))
    return documents


def losses_by_document(
    stream: Stream, position: int, targets: int, losses: np.ndarray, scored: np.ndarray | None
) -> Iterator[tuple[Document, float, int]]:
    """Each document's summed loss and scored tokens in a row. `losses[i]` is of token position + 1 + i."""
    for document in documents_in(stream, position + 1, position + 1 + targets):
        part = slice(document.low - position - 1, document.high - position - 1)
        if tokens := int(len(losses[part]) if scored is None else scored[part].sum()):
            yield document, float(losses[part].sum()), tokens
