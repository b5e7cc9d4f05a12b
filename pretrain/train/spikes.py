"""Traces a loss spike to the rows and documents that caused it. An ordinary step pays nothing for this."""

from typing import Any

import numpy as np

from pretrain.console import only_errors_logged
from pretrain.data.corpus import open_corpus
from pretrain.data.loader import Loader
from pretrain.data.provenance import described, losses_by_document
from pretrain.errors import Failure
from pretrain.train.state import Run

WORST_ROWS = 4
WORST_DOCUMENTS = 3  # of a row


def worst_rows(run: Run, step: int, usual_loss: float) -> list[dict[str, Any]]:
    """All ranks score the step's batch once more, before its update. Only the leader gets the rows."""
    with run.watchdog.patient():
        losses = run.engine.score(run.read_batch(step)).losses  # [global rows, seq_len]
        if not run.is_leader:
            return []
        is_scored = losses != 0
        excess = losses.sum(1) - usual_loss * is_scored.sum(1)
        worst = [row for row in np.argsort(-excess)[:WORST_ROWS].tolist() if is_scored[row].any()]
        rows = [{"row": row, "loss": float(losses[row][is_scored[row]].mean())} for row in worst]
        try:
            loader = _loader_that_knows_files(run, step)
            for entry in rows:
                entry["documents"] = _documents(loader, step, entry["row"], losses[entry["row"]], usual_loss)
        except (Failure, OSError):  # the text may be gone by now, and a run must not end for that
            pass
        return rows


def _loader_that_knows_files(run: Run, step: int) -> Loader:
    """Ranks are handed the cached tokens alone, without the files that they came from."""
    with only_errors_logged():
        corpus = open_corpus(run.config, run.tokenizer, checked=True)
    if corpus.fingerprint != run.corpus.fingerprint:
        raise Failure("The data has changed.")
    return Loader(run.config, corpus, run.origin_at(step))


def _documents(loader: Loader, step: int, row: int, losses: np.ndarray, usual: float) -> list[dict[str, Any]]:
    source, stream, position, targets = loader.place(step, row)
    parts = list(losses_by_document(stream, position, targets, losses, losses != 0))
    data = loader.config.data
    if len(parts) > 1 and data.transforms_of(data.source_names[source]):
        return []  # a transform may have moved tokens, so the losses no longer line up with the documents
    parts.sort(key=lambda part: usual * part[2] - part[1])
    return [
        document.as_json() | {"loss": nats / tokens, "tokens": tokens}
        for document, nats, tokens in parts[:WORST_DOCUMENTS]
    ]


def culprit(rows: list[dict[str, Any]]) -> str:
    """A sentence to follow the spike's, or nothing."""
    if not rows or not rows[0].get("documents"):
        return ""
    document = rows[0]["documents"][0]
    return f" Its worst text is in {described(document)}, with a loss of {document['loss']:.4g}."
