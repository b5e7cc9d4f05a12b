"""The tokens that pruning is calibrated and scored on."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from pretrain import kernels
from pretrain.config import Config
from pretrain.data.corpus import Corpus, open_corpus
from pretrain.data.loader import Loader, Origin
from pretrain.data.tokenizer.loading import Tokenizer
from pretrain.engine.engine import Engine
from pretrain.errors import UserError
from pretrain.model.inputs import Inputs
from pretrain.model.whole import plain_inputs


def open_samples(config: Config, tokenizer: Tokenizer, calibrates: bool) -> Corpus:
    """With no validation data, the end of each training source is held out."""
    data = config.data
    has_training = data.train or data.mix
    if calibrates and not has_training:
        raise UserError("There is no text to calibrate on. Give data.train=FILE, or use --method magnitude.")
    if not has_training and not data.validation:
        return Corpus(config, {}, {}, {})
    changes: dict[str, object] = {"train.global_batch": 1, "data.stages": []}  # a step is one row
    changes |= {} if data.validation or data.holdout else {"data.holdout": 0.05}
    return open_corpus(config.replace(changes), tokenizer, training=calibrates)


def calibration_batches(engine: Engine, corpus: Corpus, tokens: int) -> Iterator[Inputs]:
    """The rows that a run would train on first, and no more than one epoch holds."""
    config = engine.config
    device = engine.world.device
    seq_len = config.data.seq_len
    size = config.train.micro_batch_size
    count = min(-(-tokens // seq_len), sum(stream.samples(seq_len) for stream in corpus.training.values()))
    with closing(Loader(corpus.config, corpus, Origin(1, {}))) as loader:
        steps = [loader.read(step) for step in range(1, count + 1)]
    for first in range(0, count, size):
        batch_steps = steps[first : first + size]
        ids = kernels.to_device(np.stack([step.tokens[0, :-1] for step in batch_steps]), device)
        starts = [step.document_starts[0] for step in batch_steps if step.document_starts is not None]
        mask = kernels.document_mask(np.stack(starts), device) if starts else None
        yield plain_inputs(config.model, ids, engine.dtype)._replace(document_starts=mask)
