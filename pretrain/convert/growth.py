"""A stored model with more ids than it was saved with.

Each new row of a table is the mean of the old ones, so a new id's logit is the mean logit, and n more ids
on top of V raise the loss by at most ln(1 + n / V) (Hewitt 2021, "Initializing New Word Embeddings").
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from pretrain.arch.model import model_specs
from pretrain.arch.specs import state_name
from pretrain.checkpoint.reader import Reader, StoredBlock, Target
from pretrain.sharding.boxes import Box

_ROWS_AT_ONCE = 1024


class _MeanRows(NamedTuple):
    """Stands in for a StoredBlock. Every rank sums in the same order, so all layouts get the same row."""

    path: Path
    box: Box
    stored: Reader
    name: str

    def copy_to(self, targets: Sequence[Target]) -> None:
        table = Box.whole(self.stored.shapes[self.name])
        rows = table.shape[0]
        total = np.zeros(table.shape[1:])
        for first in range(0, rows, _ROWS_AT_ONCE):
            part = table.narrow(0, range(first, min(first + _ROWS_AT_ONCE, rows)))
            self.stored.fill(self.name, [(part, values := np.empty(part.shape))])
            total += values.sum(0)
        for box, out in targets:
            if overlap := box.intersect(self.box):
                out[overlap.within(box)] = (total / rows)[overlap.within(table)[1:]]


class Grown(Reader):
    """`boxes` are the ones that will be asked for, by tensor."""

    def __init__(self, stored: Reader, boxes: Sequence[tuple[str, Box]]) -> None:
        self.stored = stored
        self.path = stored.path
        self.config = stored.config
        self.shapes = dict(stored.shapes)
        specs = model_specs(stored.config.model).values()
        tables = {state_name(spec.name) for spec in specs if spec.axes[0] in ("vocab", "token")}
        for name, box in boxes:
            if name in tables:
                rows, *others = self.shapes[name]
                self.shapes[name] = (max(rows, box.stop[0]), *others)

    def blocks(self, name: str, box: Box) -> Sequence[StoredBlock]:
        old = self.stored.shapes[name]
        shape = self.shapes[name]
        if old == shape:
            return self.stored.blocks(name, box)
        kept = box.intersect(Box.whole(old))
        added = Box((old[0], *[0] * len(old[1:])), shape)
        means = [cast(StoredBlock, _MeanRows(self.path, added, self.stored, name))]
        return [*(self.stored.blocks(name, kept) if kept else []), *(means if box.intersect(added) else [])]
