"""The Mamba-2 layer, as Nemotron-H and Granite store it."""

import math
from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import Fields

_PROJECTED = ("gate", "value", "key", "query", "decay")  # their z, x, B, C and dt
_CONVOLVED = ("value", "key", "query")
MAMBA2_NAMES = {
    **dict.fromkeys(_PROJECTED, "in_proj.weight"),
    **{f"{part}_bias": "in_proj.bias" for part in _PROJECTED},
    **{f"{part}_conv": "conv1d.weight" for part in _CONVOLVED},
    **{f"{part}_conv_bias": "conv1d.bias" for part in _CONVOLVED},
    "a_log": "A_log",
    "dt_bias": "dt_bias",
    "skip": "D",
    "output_norm": "norm.weight",
    "output": "out_proj.weight",
    "output_bias": "out_proj.bias",
}


def read_step_limits(limits: list[Any] | None) -> dict[str, Any]:
    """JSON has no infinity, so transformers 5 writes {"__float__": "Infinity"}."""
    least, most = (float(x["__float__"] if isinstance(x, dict) else x) for x in limits or (0, math.inf))
    return {"min_step": least, "max_step": None if most == math.inf else most}


def write_step_limits(model: ModelConfig) -> Fields:
    least = model.mamba2.min_step
    most = model.mamba2.max_step
    if not least and most is None:
        return {}
    return {"time_step_limit": [least, math.inf if most is None else most]}
