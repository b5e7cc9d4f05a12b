"""The fields that differ from layer to layer: windows, and patterns of every Nth layer."""

from collections.abc import Callable

from pretrain.config import Config
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import Fields
from pretrain.errors import UserError


def layers_of(fields: Fields) -> range:
    """Checked first, since lists of this length follow."""
    return range(Config.from_dict({"model": {"layers": fields["num_hidden_layers"]}}).model.layers)


def period(key: str, marked: list[bool]) -> int:
    """N, if exactly every Nth layer is marked, or 0 if none is."""
    every = marked.index(True) + 1 if any(marked) else 0
    if every and marked != [(layer + 1) % every == 0 for layer in range(len(marked))]:
        raise UserError(f"{key} has no counterpart here. Only a pattern of every Nth layer is supported.")
    return every


def read_windows(fields: Fields, slides: Callable[[int], bool]) -> list[int | None] | None:
    """`slides` says which layers have the window where `layer_types` is left out."""
    size = fields["sliding_window"]
    layers = layers_of(fields)
    if kinds := fields["layer_types"]:
        if other := set(kinds) - {"sliding_attention", "full_attention"}:
            raise UserError(f"layer_types has {min(other)!s:.80}, which has no counterpart here.")
        if len(kinds) < len(layers):
            raise UserError(f"layer_types has {len(kinds)} entries, but num_hidden_layers={len(layers)}.")
        sliding = [kinds[layer] == "sliding_attention" for layer in layers]
    else:
        sliding = [slides(layer) for layer in layers]
    return [size if is_sliding else None for is_sliding in sliding] if size and any(sliding) else None


def first_window(model: ModelConfig) -> int | None:
    return next(filter(None, map(model.window_of, range(model.layers))), None)


def write_windows(model: ModelConfig, unused: int | None = None) -> Fields:
    """`unused` is for the families that build a window's mask even if no layer has one."""
    kinds = ["sliding_attention" if model.window_of(i) else "full_attention" for i in range(model.layers)]
    return {"sliding_window": first_window(model) or unused, "layer_types": kinds}
