"""The validation loss by document, and by position in the sequence."""

from collections import defaultdict
from typing import Any

import numpy as np

from pretrain.data.batch import Batch
from pretrain.data.corpus import Corpus
from pretrain.data.provenance import losses_by_document


class Breakdown:
    """`add` takes the validation batches in their order, each with all its rows."""

    def __init__(self, corpus: Corpus, by_document: bool, by_position: bool) -> None:
        self._by_document = by_document
        self._by_position = by_position
        chosen = corpus.validation_rows(corpus.config.eval.tokens)
        self._rows = (
            (name, stream, *row)
            for (name, stream), part in zip(corpus.validation.items(), chosen, strict=True)
            for row in part.rows
        )
        self._places: dict[tuple, dict[str, Any]] = {}
        self._documents: dict[tuple, np.ndarray] = defaultdict(lambda: np.zeros(2))  # nats and tokens
        self._positions = np.zeros((2, corpus.config.data.seq_len))

    def add(self, batch: Batch, losses: np.ndarray) -> None:
        assert batch.scored is not None
        self._positions += [losses.sum(0), batch.scored.sum(0)]
        if not self._by_document:
            return
        for row_losses, scored in zip(losses, batch.scored, strict=True):
            name, stream, position, targets = next(self._rows)
            for document, nats, tokens in losses_by_document(stream, position, targets, row_losses, scored):
                place = {"source": name} | document.as_json()
                key = tuple(place.values())
                self._places[key] = place
                self._documents[key] += (nats, tokens)

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {}
        if self._by_document:
            report["documents"] = [
                self._places[key] | {"loss": float(nats / tokens), "tokens": int(tokens)}
                for key, (nats, tokens) in self._documents.items()
            ]
        if self._by_position:
            report["positions"] = [
                {"position": position, "loss": nats / tokens, "tokens": int(tokens)}
                for position, (nats, tokens) in enumerate(self._positions.T.tolist())
                if tokens
            ]
        return report
