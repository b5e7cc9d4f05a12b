"""Token noise: a few of a sample's tokens are replaced with others from the same sample.

pretrain train +experiment=tiny plugins=examples/token_noise.py 'data.transforms=[token_noise]'
"""

import numpy as np

import pretrain

RATE = 0.02


@pretrain.register_transform("token_noise")
class TokenNoise:
    def __init__(self, config: pretrain.Config, tokenizer: pretrain.Tokenizer) -> None:
        self.separator = tokenizer.eos_id

    def __call__(self, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """All its randomness comes from `rng`, so every layout and every resume sees the same noise."""
        text = np.flatnonzero(ids != self.separator)  # documents keep their ends
        replaced = text[rng.random(len(text)) < RATE]
        ids[replaced] = ids[rng.choice(text, len(replaced))]
        return ids
