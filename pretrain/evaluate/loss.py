"""Loss and bits per byte on the validation data, overall and by source."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pretrain.config import Config
from pretrain.data.batch import Batch
from pretrain.data.corpus import Corpus
from pretrain.data.tokenizer.loading import Tokenizer
from pretrain.engine.engine import Engine
from pretrain.errors import Failure

_PROBE = "Déjà vu:\n\n\tif (A) {  東京 𝔘 }"  # what tokenizers are apt to drop, fold or not know


class NonFiniteLoss(Failure):
    pass


def own_rows(engine: Engine, whole: Batch) -> Batch:
    rows = engine.rows(whole.global_rows)
    arrays: dict[str, Any] = {
        name: array[rows.start : rows.stop]
        for name, array in vars(whole).items()
        if isinstance(array, np.ndarray)
    }
    return dataclasses.replace(whole, first_row=rows.start, **arrays)


def evaluate(
    engine: Engine,
    corpus: Corpus,
    tokenizer: Tokenizer,
    config: Config,
    advance: Callable[[float], None] = lambda tokens: None,
    from_start: bool = False,
    on_batch: Callable[[Batch, np.ndarray], None] = lambda batch, losses: None,
) -> dict[str, Any]:
    """The same on every rank, and empty without validation data.

    Where `eval.tokens` leaves rows out, the overall figures weight each source by its whole size.
    """
    if not corpus.validation:
        return {}
    lengths = tokenizer.token_bytes()
    lengths = np.pad(lengths, (0, max(0, config.model.vocabulary - len(lengths))))
    sums = np.zeros((len(corpus.validation), 3))  # nats, tokens and bytes of each source
    for batch in corpus.validation_batches(config.eval.tokens, config.train.global_batch, range, from_start):
        losses = engine.score(own_rows(engine, batch)).losses
        targets = np.stack([losses, np.ones_like(losses), lengths[batch.tokens[:, 1:]]], axis=-1)
        if batch.scored is not None:
            targets[~batch.scored] = 0
        advance(losses.size)
        on_batch(batch, losses)
        np.add.at(sums, batch.sources, targets.sum(axis=1))

    chosen = corpus.validation_rows(config.eval.tokens, from_start)
    lossless = tokenizer.has_text and tokenizer.decode(tokenizer.encode(_PROBE)).strip() == _PROBE
    sources = {}
    for (name, stream), part, totals in zip(corpus.validation.items(), chosen, sums, strict=True):
        if not math.isfinite(totals[0]):
            raise NonFiniteLoss(f"The loss on {name} is {totals[0]}. The weights are damaged, or overflow.")
        for position, count in part.rows:
            # Where the text was never seen, the tokens tell its size only if they spell all of it.
            surplus, known = stream.surplus(position + 1, position + 1 + count)
            totals[2] += surplus if known or lossless else math.nan
        if totals[1]:
            sources[name] = _figures(*totals.tolist())
    if not sources:
        return {}
    overall = np.array([part.weight for part in chosen]) @ sums
    return _figures(*overall.tolist()) | {"tokens": int(sums[:, 1].sum()), "sources": sources}


def _figures(nats: float, tokens: float, size: float) -> dict[str, Any]:
    """Separators cost bits and have no bytes, so bits per byte is the true length of the code."""
    bits_per_byte = nats / math.log(2) / size if size > 0 else None
    return {"loss": nats / tokens, "bits_per_byte": bits_per_byte, "tokens": int(tokens)}
