"""The parity task, which replaces each sample with a synthetic problem."""

import numpy as np

from pretrain.registry import OBJECTIVES

EVEN = 3
ODD = 4  # the answers; ids 0, 1 and 2 stand for -1, 0 and +1


@OBJECTIVES.register("parity")
def parity(tokens: np.ndarray, generator: np.random.Generator, vocabulary: int) -> tuple[np.ndarray, int]:
    """Inputs from {-1, 0, +1}, and then whether the count of +1 is odd (arXiv 1603.08983)."""
    inputs = generator.integers(3, size=len(tokens) - 1)
    return np.append(inputs, ODD if (inputs == 2).sum() % 2 else EVEN), len(inputs)
