"""The fields of rotary positions, which all families spell alike."""

import math
from typing import Any

from pretrain.config.model import ModelConfig, RopeScaling
from pretrain.convert.hf.families.base import Fields
from pretrain.errors import UserError

ORIGINAL = "original_max_position_embeddings"
PARTIAL = "partial_rotary_factor"
ROPE_DEFAULTS: Fields = {"rope_theta": 1e4, "rope_scaling": None, "rope_parameters": None, ORIGINAL: None}
ROPE_ONLY: Fields = {PARTIAL: 1, "rope_interleaved": False}
NO_ROPE: dict[str, Any] = {"nope_every": 1, "rope_scaling": None}  # our keys
# What each `rope_type` reads, besides `factor`.
_KEYS = {
    "linear": (),
    "llama3": (ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": (ORIGINAL, "beta_slow", "beta_fast", "attention_factor", "mscale", "mscale_all_dim", "truncate"),
    "longrope": (ORIGINAL, "short_factor", "long_factor", "attention_factor"),
}


def rope_fields(fields: Fields) -> Fields:
    return fields["rope_scaling"] or fields["rope_parameters"] or {}


def rotates(model: ModelConfig) -> bool:
    return any(model.has_rope(layer) and model.attends(layer) for layer in range(model.layers))


def without_rope(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if key not in ROPE_DEFAULTS}


def read_rope(fields: Fields, partial_of: int | None = None) -> dict[str, Any]:
    """`partial_of` is the head's size, in a family that can turn a part of each head."""
    rope = rope_fields(fields)
    keys = {
        "rope_theta": rope.get("rope_theta", fields["rope_theta"]),
        "rope_scaling": _scaling(rope, fields),
    }
    if partial_of:
        turned = int(partial_of * (fields | rope)[PARTIAL])
        keys["rope_dim"] = None if turned == partial_of else turned
        rope = rope | {PARTIAL: None}
    for key, only in ROPE_ONLY.items():
        if rope.get(key) not in (None, only):
            raise UserError(f"{key}={rope[key]!s:.80} has no counterpart here. Only {only} is supported.")
    return keys


def _scaling(rope: Fields, fields: Fields) -> dict[str, Any] | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if any(isinstance(value, dict) for value in rope.values()):
        raise UserError("rope_parameters differ by layer, which has no counterpart here.")
    if kind == "default":
        return None
    if kind not in _KEYS:
        raise UserError(
            f"rope_scaling={rope!s:.200} has no counterpart here. Only {', '.join(_KEYS)} are supported."
        )
    longest = fields["max_position_embeddings"]
    original = fields[ORIGINAL] or rope.get(ORIGINAL, longest)
    given = {key: value for key, value in rope.items() if value or value is False} | {ORIGINAL: original}
    scaling = {"rope_type": kind, "factor": given.get("factor", max(longest / original, 1))}
    return scaling | {key: given[key] for key in _KEYS[kind] if key in given}


def write_rope(model: ModelConfig, partial: bool = False) -> Fields:
    fields = _written(model.rope_theta, model.rope_scaling)
    if partial:
        share = model.rope_size / model.head_size
        share = math.nextafter(share, 1) if int(model.head_size * share) < model.rope_size else share
        fields[PARTIAL] = fields["rope_parameters"][PARTIAL] = share
    return fields


def _written(theta: float, scaling: RopeScaling | None) -> Fields:
    local_scaling = None
    if scaling:
        local_scaling = scaling.model_dump(
            include={"rope_type", "factor", *_KEYS[scaling.rope_type]}, exclude_none=True
        )
        local_scaling = {
            key: value for key, value in local_scaling.items() if (key, value) != ("truncate", True)
        }
    return {  # transformers 4 reads the first two, and 5 the last
        "rope_theta": theta,
        "rope_scaling": local_scaling,
        "rope_parameters": (local_scaling or {"rope_type": "default"}) | {"rope_theta": theta},
    }


def read_two_ropes(fields: Fields, local_theta: float) -> dict[str, Any]:
    """One for the layers with a window, and one for the others, which alone takes `rope_scaling`."""
    by_kind = fields["rope_parameters"] or {}
    if other := by_kind.keys() - {"full_attention", "sliding_attention"}:
        raise UserError(f"rope_parameters has {min(other):.80}, which is not a kind of layer.")

    def read(kind: str, theta: float, scaling: Fields | None) -> dict[str, Any]:
        rope = (by_kind.get(kind) or {"rope_type": "default"}) | (scaling or {})
        rope.pop("truncate", None)  # transformers does not look for it here
        return read_rope(fields | {"rope_scaling": rope, "rope_theta": theta, ORIGINAL: None})

    local = {f"local_{key}": value for key, value in read("sliding_attention", local_theta, None).items()}
    return read("full_attention", fields["rope_theta"], fields["rope_scaling"]) | local


def write_two_ropes(model: ModelConfig) -> Fields:
    full = write_rope(model)
    local = _written(model.local_rope_theta, model.local_rope_scaling) if model.local_rope_theta else full
    by_kind = {"full_attention": full["rope_parameters"], "sliding_attention": local["rope_parameters"]}
    return full | {"rope_parameters": by_kind}
