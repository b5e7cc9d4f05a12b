"""The fields that differ from layer to layer: kinds, windows, and patterns of every Nth layer."""

from collections.abc import Callable
from typing import TypeVar

from pretrain.config import Config
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import Fields
from pretrain.errors import UserError

T = TypeVar("T")

LEGACY_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


def layers_of(fields: Fields) -> range:
    """Checked first, since lists of this length follow."""
    return range(Config.from_dict({"model": {"layers": fields["num_hidden_layers"]}}).model.layers)


def period(key: str, marked: list[bool]) -> int:
    """N, if exactly every Nth layer is marked, or 0 if none is."""
    every = marked.index(True) + 1 if any(marked) else 0
    if every and marked != [(layer + 1) % every == 0 for layer in range(len(marked))]:
        raise UserError(f"{key} has no counterpart here. Only a pattern of every Nth layer is supported.")
    return every


def read_by_layer(fields: Fields, key: str, kinds: list[str], meanings: dict[str, T]) -> list[T]:
    """What each layer's entry in a list such as `layer_types` means."""
    meanings = {LEGACY_LAYER_TYPES.get(kind, kind): meaning for kind, meaning in meanings.items()}
    kinds = [LEGACY_LAYER_TYPES.get(kind, kind) for kind in kinds]
    layers = layers_of(fields)
    if other := set(kinds) - meanings.keys():
        raise UserError(f"{key} has {min(other)!s:.80}, which has no counterpart here.")
    if len(kinds) < len(layers):
        raise UserError(f"{key} has {len(kinds)} entries, but num_hidden_layers={len(layers)}.")
    return [meanings[kinds[layer]] for layer in layers]


def read_sparse_step(fields: Fields) -> dict[str, int] | None:
    """Qwen's choice of sparse layers as our `moe` keys, or None if all are dense."""
    step = fields["decoder_sparse_step"]
    dense = fields["mlp_only_layers"] or []
    sparse = [(layer + 1) % step == 0 and layer not in dense for layer in layers_of(fields)]
    first = len(dense) if any(sparse) and sorted(dense) == list(range(len(dense))) else 0
    every = step if first else period("mlp_only_layers", sparse)
    return {"every": every, "dense_layers": first} if every else None


def read_dense_layers(fields: Fields, default: int) -> int:
    """How many first layers are dense, by `mlp_layer_types` if that is given."""
    if not (kinds := fields["mlp_layer_types"]):
        return default
    sparse = read_by_layer(fields, "mlp_layer_types", kinds, {"dense": False, "sparse": True})
    if sparse != sorted(sparse):
        raise UserError("mlp_layer_types has no counterpart here. The dense layers must come first.")
    return sparse.count(False)


def write_mlp_layer_types(model: ModelConfig) -> Fields:
    dense = model.moe.dense_layers if model.moe.experts else model.layers
    return {"mlp_layer_types": ["dense" if layer < dense else "sparse" for layer in range(model.layers)]}


def read_windows(fields: Fields, slides: Callable[[int], bool]) -> list[int | None] | None:
    """`slides` says which layers have the window where `layer_types` is left out."""
    size = fields["sliding_window"]
    if kinds := fields["layer_types"]:
        meanings = {"sliding_attention": True, "full_attention": False}
        sliding = read_by_layer(fields, "layer_types", kinds, meanings)
    else:
        sliding = [slides(layer) for layer in layers_of(fields)]
    return [size if is_sliding else None for is_sliding in sliding] if size and any(sliding) else None


def first_window(model: ModelConfig) -> int | None:
    return next(filter(None, map(model.window_of, range(model.layers))), None)


def write_windows(model: ModelConfig, unused: int | None = None) -> Fields:
    """`unused` is for the families that build a window's mask even if no layer has one."""
    kinds = ["sliding_attention" if model.window_of(i) else "full_attention" for i in range(model.layers)]
    return {"sliding_window": first_window(model) or unused, "layer_types": kinds}
