"""Minute, awkward configs, and batches that need no corpus."""

import pytest

from pretrain.config import Config
from pretrain.config.origins import Level, Origins
from pretrain.preflight.synthetic import random_batch

__all__ = ["as_preset", "random_batch", "slow_but", "small_config"]

SMALL = {
    "model": {
        "dim": 24,
        "layers": 3,
        "heads": 6,
        "kv_heads": 2,
        "head_dim": 4,
        "ffn_dim": 37,
        "vocab_size": 301,
    },
    "data": {"seq_len": 13, "tokenizer": "bytes"},
    "train": {"steps": 5, "global_batch": 7, "micro_batch": 2, "precision": "fp64"},
    "optim": {"lr": 0.02},
}


def small_config(**changes):
    return Config.from_dict(SMALL).replace(changes)


def as_preset(**changes):
    """`small_config`, as if one of our presets had set every key."""
    config = small_config(**changes)
    return config.with_origins(Origins(dict.fromkeys(config.origins.levels, Level.PRESET)))


def slow_but(names, *quick):
    """A test's cases, of which `make test` runs only a few."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in names]
