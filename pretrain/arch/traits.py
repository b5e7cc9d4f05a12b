"""Which of the model's keys decide its logits. A key does, unless its field has `Role.NO_LOGIT`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from pretrain.arch.method import methods_of
from pretrain.config.changes import covers
from pretrain.config.model import ModelConfig, shortest_pattern
from pretrain.config.origins import flatten
from pretrain.config.recurrent import RECURRENT_KINDS
from pretrain.config.roles import Role, keys_with
from pretrain.registry import METHODS

MULTIPLIERS = keys_with(Role.MULTIPLIER, ModelConfig)
_ALWAYS = (
    "dim",
    "layers",
    "heads",
    "kv_heads",
    "head_dim",
    "ffn_dim",
    "vocab_size",
    "tie_embeddings",
    "norm_eps",
)
_ALWAYS_TOO = ("qk_norm", "qkv_bias", "rope_theta", "rope_scaling", "window", "nope_every", "moe.experts")
_WITH_EQUIVALENT_VALUES = (
    "attention",
    "feed_forward",
    "norm_placement",
    "rope_dim",
    "local_rope_theta",
    "local_rope_scaling",
    "attention_scale",
    "mla.value_dim",
    "moe.latent_dim",
    "moe.bias_rate",
    "moe.frozen_bias",
    "moe.groups",
    "moe.top_groups",
    "moe.shared_ffn_dim",
    "moe.shared_gate",
    *MULTIPLIERS,
)


def traits(model: ModelConfig) -> dict[str, Any]:
    """What decides the logits, by key. Two spellings of one model have the same traits.

    The sizes are always there, as are all keys of the experts or of a method that is on. Any other key is
    there if it is not at its default, so a new key can never be lost in silence.
    """
    layers = range(model.layers)
    moe = model.moe
    methods = [METHODS[name] for name in METHODS]
    on = [method.name for method in methods_of(model)] + (["moe"] if moe.experts else [])
    always = [*_ALWAYS, *_ALWAYS_TOO, *(method.switch for method in methods if method.switch)]
    idle = keys_with(Role.NO_LOGIT, ModelConfig)
    off = [name for name in ("moe", *METHODS) if name not in on] + (
        [] if moe.experts else ["sparse_feed_forward"]
    )
    if model.attention_kinds <= {"gqa", *RECURRENT_KINDS}:
        off += ["mla"]
    off += RECURRENT_KINDS  # added below, with their defaults filled in
    values: dict[str, Any] = {key: functools.reduce(getattr, key.split("."), model) for key in always}
    defaults = dict(flatten(type(model).model_construct().model_dump()))
    for key, value in flatten(model.model_dump(exclude={"options"})):
        if not covers([*always, *idle, *off], key) and (covers(on, key) or value != defaults.get(key)):
            values[key] = value
    for kind in RECURRENT_KINDS:
        if kind in model.attention_kinds:
            values |= dict(flatten({kind: model.mixer_keys(kind).model_dump()}))
    if model.options:
        values |= {"options": model.options}
    values = {key: value for key, value in values.items() if not covers(_WITH_EQUIVALENT_VALUES, key)}
    values |= {key: value for key, value in _canonical_values(model).items() if value}
    rotates = [model.has_rope(layer) and model.attends(layer) for layer in layers]
    if not any(rotates) and not model.rope_scaling:  # a scaling may also change latent attention's scale
        values["rope_theta"] = None
    return values | {
        "kv_heads": model.key_heads,
        "head_dim": model.head_size,
        "ffn_dim": model.ffn_dim if any(map(model.is_dense, layers)) else None,
        "window": [model.window_of(layer) if model.attends(layer) else None for layer in layers],
        "nope_every": rotates,
        **(_expert_widths(model) if moe.experts else {}),
    }


def _expert_widths(model: ModelConfig) -> dict[str, int | None]:
    """Shared experts act as one, so only their total width counts."""
    count, left_over = divmod(model.shared_width, model.expert_width)
    return {
        "moe.ffn_dim": model.expert_width,
        "moe.shared_experts": 1 if left_over else count,
        "moe.shared_ffn_dim": model.shared_width if left_over else None,
    }


def _canonical_values(model: ModelConfig) -> dict[str, Any]:
    """Each is false where it changes nothing."""
    moe = model.moe
    plain_size = model.head_size - model.rope_size
    local = any(
        model.rope_of(layer) != (model.rope_theta, model.rope_scaling) for layer in range(model.layers)
    )
    scale, usual = (f"{scale:.12g}" for scale in (model.attention_scale or 0, model.head_size**-0.5))
    has_shared = moe.experts and moe.shared_experts
    limited = moe.experts and moe.top_groups < moe.groups

    def pattern(kind_of: Callable[[int], str], default: str) -> list[str] | str | None:
        kinds = shortest_pattern([kind_of(layer) for layer in range(model.layers + model.mtp)])
        return None if kinds == default else kinds

    return {
        "attention": pattern(model.attention_of, "gqa"),
        "feed_forward": pattern(model.feed_forward_of, "mlp"),
        "norm_placement": pattern(model.norm_placement_of, "pre"),
        "rope_dim": plain_size and model.rope_dim,
        "local_rope_theta": local and model.local_rope_theta,
        "local_rope_scaling": local and model.local_rope_scaling,
        "attention_scale": (scale != usual or "mla" in model.attention_kinds) and float(scale),
        "mla.value_dim": model.attention != "gqa"
        and model.mla.value_dim != plain_size
        and model.mla.value_dim,
        "moe.bias_rate": moe.has_routing_bias,  # only whether there is a bias
        "moe.latent_dim": moe.experts and moe.latent_dim,
        "moe.groups": limited and moe.groups,
        "moe.top_groups": limited and moe.top_groups,
        "moe.shared_gate": has_shared and moe.shared_gate,
        "base_dim": model.transfer_logit_scale != 1 and model.base_dim,
        "base_layers": model.transfer_branch_scale != 1 and model.base_layers,
        "depth_exponent": model.transfer_branch_scale != 1 and model.depth_exponent,
    }


def differing_traits(one: ModelConfig, other: ModelConfig) -> list[str]:
    """The keys by which two models compute different logits from the same weights."""
    first = traits(one)
    second = traits(other)
    absent = object()
    return [key for key in first | second if first.get(key, absent) != second.get(key, absent)]


def value_of(model: ModelConfig, key: str) -> Any:
    """The value of a key such as `moe.top_k`, as a config file would hold it."""
    return functools.reduce(operator.getitem, key.split("."), model.model_dump())
