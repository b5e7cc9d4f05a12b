"""What a batch asks the model to predict. A row depends on the seed, the step and its place alone."""

import dataclasses

import numpy as np

from pretrain.config import Config
from pretrain.config.methods import UL2_SENTINELS
from pretrain.data.batch import Batch

# OpenMoE's mix (arXiv 2402.01739): half the rows are prefixes, and a tenth each has (mean span, ratio).
CORRUPTIONS = ((3, 0.15), (8, 0.15), (3, 0.5), (8, 0.5), (64, 0.5))
EVEN = 3
ODD = 4  # parity's answers; ids 0, 1 and 2 stand for -1, 0 and +1


def with_objective(config: Config, batch: Batch) -> Batch:
    objective = config.train.objective
    if objective.name == "next_token" or batch.step > (objective.until or batch.step):
        return batch
    rewrite = {"ul2": _ul2, "parity": _parity}[objective.name]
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


def _ul2(tokens: np.ndarray, generator: np.random.Generator, vocabulary: int) -> tuple[np.ndarray, int]:
    """The row, and where its targets start. Each span moves to the end, and leaves its sentinel behind."""
    choice = generator.integers(2 * len(CORRUPTIONS))
    length = len(tokens)
    if choice >= len(CORRUPTIONS):
        return tokens, int(generator.integers(1, length))
    mean_span, ratio = CORRUPTIONS[choice]
    spans = max(1, round(length * ratio / (mean_span + 2 * ratio)))
    used = length - 2 * spans  # each span costs two sentinels
    hidden = min(max(round(used * ratio), spans), used - spans)
    sizes = np.stack([_partition(used - hidden, spans, generator), _partition(hidden, spans, generator)], 1)
    runs = np.split(tokens[:used], np.cumsum(sizes)[:-1])  # kept, hidden, kept, hidden…
    sentinels = vocabulary - 1 - np.arange(spans)[:, None] % UL2_SENTINELS
    inputs = [part for pair in zip(runs[::2], sentinels, strict=True) for part in pair]
    targets = [part for pair in zip(sentinels, runs[1::2], strict=True) for part in pair]
    return np.concatenate(inputs + targets), used - hidden + spans + 1  # the first sentinel is the cue


def _partition(total: int, parts: int, generator: np.random.Generator) -> np.ndarray:
    """Positive sizes that add up to `total`, each choice as likely as any other."""
    cuts = np.sort(generator.choice(total - 1, parts - 1, replace=False)) + 1
    return np.diff(cuts, prepend=0, append=total)


def _parity(tokens: np.ndarray, generator: np.random.Generator, vocabulary: int) -> tuple[np.ndarray, int]:
    """Inputs from {-1, 0, +1}, and then whether the count of +1 is odd (arXiv 1603.08983)."""
    inputs = generator.integers(3, size=len(tokens) - 1)
    return np.append(inputs, ODD if (inputs == 2).sum() % 2 else EVEN), len(inputs)
