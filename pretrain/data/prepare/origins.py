"""Which file and record each document of a cached shard came from."""

import bisect
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from pretrain.data.prepare.pieces import IdPiece, TextPiece
from pretrain.data.readers import Documents
from pretrain.files import sync


class OriginRecorder:
    """Most documents are the record after the one before, so only the others get a row."""

    def __init__(self, readers: Sequence[Documents]) -> None:
        self._readers = readers
        self._rows = array("q")  # [rows, 3]: document, file, record

    def watch(self, pieces: Iterable[TextPiece | IdPiece]) -> Iterator[TextPiece | IdPiece]:
        """Passes the pieces on. As each arrives, its reader still stands at its record."""
        readers = self._readers
        document = 0
        file = 0
        expected = None
        for piece in pieces:
            if isinstance(piece, IdPiece) or piece.opens:
                while file + 1 < len(readers) and readers[file + 1].record is not None:
                    file += 1
                record = readers[file].record or 0
                if (file, record) != expected:
                    self._rows.extend((document, file, record))
                expected = (file, record + 1)
                document += 1
            yield piece

    def save(self, path: Path) -> None:
        np.asarray(self._rows, "<i8").tofile(path)
        sync(path)


def origin_in(path: Path, document: int) -> tuple[int, int]:
    """The place of its file in the shard, and its record."""
    rows = np.memmap(path, "<i8", "r").reshape(-1, 3)
    first, file, record = rows[bisect.bisect_right(rows[:, 0], document) - 1].tolist()
    return file, record + document - first
