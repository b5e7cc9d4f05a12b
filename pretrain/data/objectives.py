"""What a batch asks the model to predict. A row depends on the seed, the step and its place alone."""

import dataclasses

import numpy as np

from pretrain.config import Config
from pretrain.data.batch import Batch
from pretrain.registry import OBJECTIVES


def with_objective(config: Config, batch: Batch) -> Batch:
    """An objective takes (a row's tokens, its generator, the vocabulary's size), and gives the new row and
    the place of its first target."""
    objective = config.train.objective
    if objective.name == "next_token" or batch.step > (objective.until or batch.step):
        return batch
    rewrite = OBJECTIVES.find("train.objective.name", objective.name)
    tokens = batch.tokens.copy()
    scored = np.zeros_like(batch.tokens[:, 1:], bool)
    starts = None if batch.document_starts is None else batch.document_starts.copy()
    for row in range(len(tokens)):
        generator = np.random.default_rng([config.train.seed, batch.step, batch.first_row + row])
        tokens[row], first_target = rewrite(batch.tokens[row], generator, config.model.vocabulary)
        scored[row, first_target - 1 :] = True
        if starts is not None and not np.array_equal(tokens[row], batch.tokens[row]):
            starts[row] = 0  # the targets must see the whole problem
    return dataclasses.replace(batch, tokens=tokens, scored=scored, document_starts=starts)
