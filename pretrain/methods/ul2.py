"""The UL2 objective, in OpenMoE's mix (arXiv 2402.01739): prefixes and corrupted spans."""

import numpy as np

from pretrain.config.methods import UL2_SENTINELS
from pretrain.registry import OBJECTIVES

# Half the rows are prefixes, and a tenth each has one of these (mean span, ratio).
CORRUPTIONS = ((3, 0.15), (8, 0.15), (3, 0.5), (8, 0.5), (64, 0.5))


@OBJECTIVES.register("ul2")
def ul2(tokens: np.ndarray, generator: np.random.Generator, vocabulary: int) -> tuple[np.ndarray, int]:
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
