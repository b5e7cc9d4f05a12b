"""Rotary angles. The scalings: linear (arXiv 2306.15595), Llama 3's (2407.21783), YaRN (2309.00071) and
LongRoPE (2402.13753)."""

import math

import numpy as np

from pretrain.config.model import ModelConfig, RopeScaling
from pretrain.errors import UserError


def rotation(model: ModelConfig, positions: np.ndarray, length: int | None = None) -> dict[str, np.ndarray]:
    """Cosines and sines, each [positions, rotary features / 2], in float64, within a sequence of `length`.

    They have their names in `Inputs`: `cos` and `sin`, and `local_…` if the layers with a window differ.
    """
    length = length or len(positions)
    if 0 < model.learned_positions < length:
        raise UserError(
            f"A sequence of {length} tokens is longer than model.learned_positions="
            f"{model.learned_positions}. Use a shorter one."
        )
    kinds = {"": (model.rope_theta, model.rope_scaling)}
    if model.local_rope_theta:
        kinds["local_"] = (model.local_rope_theta, model.local_rope_scaling)
    tables = {}
    for prefix, (theta, scaling) in kinds.items():
        frequencies = theta ** (-2.0 * np.arange(model.rope_size // 2) / model.rope_size)
        slowing, magnitude = _scaled(frequencies, theta, scaling, length) if scaling else (1.0, 1.0)
        angles = np.outer(positions, frequencies * slowing)
        tables[f"{prefix}cos"] = magnitude * np.cos(angles)
        tables[f"{prefix}sin"] = magnitude * np.sin(angles)
    return tables


def changes_with_length(model: ModelConfig, before: int, after: int) -> bool:
    """Whether earlier positions' angles change as a sequence grows, so that cached keys no longer hold."""
    return any(
        scaling and scaling.rope_type == "longrope" and _is_long(scaling, before) != _is_long(scaling, after)
        for scaling in (model.rope_scaling, model.local_rope_scaling)
    )


def _is_long(scaling: RopeScaling, length: int) -> bool:
    return length > (scaling.original_max_position_embeddings or 0)


def _scaled(
    frequencies: np.ndarray, theta: float, scaling: RopeScaling, length: int
) -> tuple[np.ndarray | float, float]:
    """What multiplies the frequencies, and what multiplies the cosines and sines."""
    if scaling.rope_type == "linear":
        return 1 / scaling.factor, 1.0
    context = scaling.original_max_position_embeddings
    pairs = len(frequencies)
    assert context
    if scaling.rope_type == "longrope":
        factors = scaling.long_factor if _is_long(scaling, length) else scaling.short_factor
        return 1 / np.array(factors), scaling.attention_factor or math.sqrt(
            1 + math.log(scaling.factor, context)
        )
    if scaling.rope_type == "llama3":
        turns = frequencies * context / (2 * math.pi)
        magnitude = 1.0
        stretched = (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)
    else:
        low, high = (
            pairs * math.log(context / (2 * math.pi * turns), theta)  # the pair that turns so often
            for turns in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, 2 * pairs - 1)
        stretched = (np.arange(pairs) - low) / max(high - low, 1e-3)
        magnitude = scaling.magnitude()
        if scaling.mscale and scaling.mscale_all_dim:
            magnitude = scaling.magnitude(scaling.mscale) / scaling.magnitude(scaling.mscale_all_dim)
        magnitude = scaling.attention_factor or magnitude
    return 1 - np.clip(stretched, 0, 1) * (1 - 1 / scaling.factor), magnitude
