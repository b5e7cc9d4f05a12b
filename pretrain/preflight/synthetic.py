"""Batches of random tokens, for proofs and timings that need no corpus."""

import numpy as np

from pretrain.config import Config
from pretrain.config.data import BYTE_VOCABULARY
from pretrain.data.batch import Batch
from pretrain.data.length import global_batch, sequence_length
from pretrain.data.objectives import with_objective
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.errors import UserError
from pretrain.preflight.inherit import inherit_without_run

DOCUMENTS_PER_SEQUENCE = 4


def without_data(config: Config) -> Config:
    """The config with its model's shape resolved, reading no corpus and training no tokenizer."""
    config = inherit_without_run(config).config
    name = config.data.tokenizer
    if config.model.vocab_size:
        return config
    if not name:
        raise UserError(
            "The vocabulary is unknown. Give model.vocab_size, data.tokenizer or +experiment=tiny."
        )
    if name == "bytes":
        size = BYTE_VOCABULARY + len(config.data.own_special_tokens)
    elif name.startswith("bpe:"):
        size = int(name.removeprefix("bpe:"))
    else:
        size = load_tokenizer(name).with_special_tokens(config.data.special_tokens).vocab_size
    return config.derive({"model.vocab_size": size + config.train.objective.extra_ids})


def random_batch(config: Config, step: int, rows: range) -> Batch:
    """Some rows of a global batch that depends on the seed and the step alone."""
    count = global_batch(config, step)
    length = sequence_length(config, step)
    generator = np.random.default_rng([config.train.seed, step])
    tokens = generator.integers(config.model.vocabulary, size=(count, length + 1))
    opens_document = generator.random((count, length)) < DOCUMENTS_PER_SEQUENCE / length
    starts = np.maximum.accumulate(opens_document * np.arange(length, dtype=np.int32), axis=1)
    local = slice(rows.start, rows.stop)
    sources = np.zeros(len(rows), np.int64)
    own_starts = starts[local] if config.data.mask_documents else None
    return with_objective(config, Batch(step, count, rows.start, tokens[local], sources, own_starts))
