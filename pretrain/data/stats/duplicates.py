"""A source's document lengths and exact duplicates, from its files' tables."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pretrain.data.stats.tables import DocumentTable

HASHES_AT_ONCE = 2**23
MOST_REPEATED = 10


class Repeated(NamedTuple):
    copies: int
    table: DocumentTable  # of the first copy
    start: int
    length: int


def length_summary(tables: Sequence[DocumentTable]) -> dict[str, float]:
    counts: Counter[int] = Counter()
    for table in tables:
        for rows in table.rows():
            lengths, documents = np.unique(rows["length"], return_counts=True)
            counts.update(dict(zip(lengths.tolist(), documents.tolist(), strict=True)))
    ordered = sorted(counts)
    through = np.cumsum([counts[length] for length in ordered])

    def quantile(share: float) -> float:
        """Interpolated, as numpy's is."""
        rank = share * (through[-1] - 1)
        below, above = (ordered[np.searchsorted(through, at, "right")] for at in (int(rank), math.ceil(rank)))
        return round(float(below + (above - below) * (rank % 1)), 2)

    return {"min": ordered[0], "median": quantile(0.5), "p99": quantile(0.99), "max": ordered[-1]}


def duplicates_in(tables: Sequence[DocumentTable]) -> tuple[int, list[Repeated]]:
    """How many documents repeat an earlier one, and the most repeated. A pass takes a share of hashes."""
    passes = math.ceil(sum(table.documents for table in tables) / HASHES_AT_ONCE)
    duplicates = 0
    most: Counter[int] = Counter()  # copies, by hash
    for share in range(passes):
        copies = _count_hashes(tables, share, passes)
        duplicates += int(copies[1].sum()) - len(copies[0])
        for index in np.argsort(-copies[1], kind="stable")[:MOST_REPEATED]:
            most[int(copies[0][index])] = int(copies[1][index])
    wanted = {hash: copies for hash, copies in most.most_common(MOST_REPEATED) if copies > 1}
    return duplicates, _first_copies(tables, wanted)


def _count_hashes(tables: Sequence[DocumentTable], share: int, passes: int) -> tuple[np.ndarray, np.ndarray]:
    """Distinct hashes, and their counts. Piece by piece, since one text may make up most of a source."""
    pieces = [
        np.unique(rows["hash"][rows["hash"] % passes == share], return_counts=True)
        for table in tables
        for rows in table.rows()
    ]
    hashes, place = np.unique(np.concatenate([hashes for hashes, _ in pieces]), return_inverse=True)
    return hashes, np.bincount(place, np.concatenate([counts for _, counts in pieces])).astype(np.int64)


def _first_copies(tables: Sequence[DocumentTable], copies: dict[int, int]) -> list[Repeated]:
    firsts: dict[int, Repeated] = {}
    for table in tables:
        if len(firsts) == len(copies):
            break
        for rows in table.rows():
            wanted = np.array([hash for hash in copies if hash not in firsts], np.uint64)
            matches = rows[np.isin(rows["hash"], wanted)]
            for start, length, hash in matches[np.unique(matches["hash"], return_index=True)[1]].tolist():
                firsts[hash] = Repeated(copies[hash], table, start, length)
    return [firsts[hash] for hash in copies]
