"""A stored model with other layers: some of its own, in any order, and new ones that add nothing yet.

Each layer of the new model has an origin among the source's layers. The first layer with an origin is that
layer itself. Any later one is a copy whose branches are silent, as in LLaMA Pro (arXiv 2401.02415): what
writes to the residual stream starts at 0. It gets a gradient at once, and the rest of the layer a step later.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

from pretrain.arch.block import BlockSpec
from pretrain.arch.method import block_count, methods_in, methods_of
from pretrain.arch.model import model_specs, unit_specs, unit_tensors
from pretrain.arch.specs import Shape, TensorSpec, state_name
from pretrain.checkpoint.reader import Reader, StoredBlock, Target
from pretrain.config import Config
from pretrain.config.model import ModelConfig
from pretrain.errors import UserError
from pretrain.registry import CHOICES
from pretrain.sharding.boxes import Box

Changes = dict[str, Any]  # by key of `model`
Tensors = dict[str, TensorSpec]  # a block's, by their names within it


def layer_origins(source: ModelConfig, model: ModelConfig) -> list[int]:
    """By default the source's layers come first, and its last ones are repeated on top of them."""
    if model.init_layers:
        return model.init_layers
    added = model.layers - source.layers
    return [
        layer if layer < source.layers else (layer - added) % source.layers for layer in range(model.layers)
    ]


def _kept(origins: list[int]) -> dict[int, int]:
    """The layers that are the source's own, each with its origin."""
    return {origins.index(origin): origin for origin in origins}


# The shape


def has_other_layers(source: ModelConfig, model: ModelConfig) -> bool:
    return model.layers != source.layers or bool(model.init_layers)


def with_layers(source: ModelConfig, asked: ModelConfig) -> ModelConfig:
    """The source's config with the layers that `asked` wants. Each kept layer stays of its kind, if it can.

    New layers go on with the source's patterns, or under `init_layers` are of their origins' kinds.
    """
    if not has_other_layers(source, asked):
        return source
    origins = layer_origins(source, asked)
    model = _changed(source, {"layers": len(origins)})
    if source.base_layers:  # the branches keep their multiplier
        model = _changed(model, {"base_layers": source.base_layers * len(origins) / source.layers})
    goals = [dict(enumerate(origins)), _kept(origins)] if asked.init_layers else [_kept(origins)]
    for kind_of, spellings in _patterns(source, origins).values():
        candidates = (
            candidate
            for layers in goals
            for changes in [{}, *spellings]
            if _keeps_kinds(kind_of, candidate := _changed(model, changes), source, layers)
        )
        model = next(candidates, model)
    model = _with_extra_blocks_kept(source, model)
    if model.moe.experts and not model.sparse_layers:
        model = _changed(model, {"moe": ModelConfig().moe})
    return model


KindOf = Callable[[ModelConfig, int], object]
_LISTED: dict[str, KindOf] = {  # the keys that take a list, with an entry for each layer
    "attention": ModelConfig.attention_of,
    "feed_forward": ModelConfig.feed_forward_of,
    "norm_placement": ModelConfig.norm_placement_of,
    "window": ModelConfig.window_of,
}


def _with_extra_blocks_kept(source: ModelConfig, model: ModelConfig) -> ModelConfig:
    """A method's blocks follow the last layer, where a repeating list might give them another kind."""
    extras = range(source.layers, block_count(source))
    for key, kind_of in _LISTED.items():
        kinds = [kind_of(model, layer) for layer in range(model.layers)]
        kinds += [kind_of(source, extra) for extra in extras]
        if kinds != [kind_of(model, block) for block in range(len(kinds))]:
            model = _changed(model, {key: kinds})
    return model


def _patterns(source: ModelConfig, origins: list[int]) -> dict[str, tuple[KindOf, list[Changes]]]:
    """The keys that differ by layer. Each has what it makes of a layer, and other values to try."""
    counts = range(len(origins) + 1)

    def listed(key: str, kind_of: KindOf) -> tuple[KindOf, list[Changes]]:
        kinds = [kind_of(source, origin) for origin in origins]
        return kind_of, [{key: kinds if len(set(kinds)) > 1 else kinds[0]}]

    def periodic(key: str, kind_of: KindOf) -> tuple[KindOf, list[Changes]]:
        return kind_of, [{key: every} for every in counts]

    sparse: list[Changes] = [
        {"moe": source.moe.model_copy(update={"every": every, "dense_layers": dense})}
        for every in (counts[1:] if source.moe.experts else [])
        for dense in counts
    ]
    return {
        **{key: listed(key, kind_of) for key, kind_of in _LISTED.items()},
        "nope_every": periodic(
            "nope_every", lambda model, layer: model.attends(layer) and model.has_rope(layer)
        ),
        "value_embeddings_every": periodic("value_embeddings_every", ModelConfig.has_value_embedding),
        "moe.every": (ModelConfig.is_sparse, sparse),
    }


def _keeps_kinds(kind_of: KindOf, model: ModelConfig, source: ModelConfig, layers: dict[int, int]) -> bool:
    return all(kind_of(model, layer) == kind_of(source, origin) for layer, origin in layers.items())


def _changed(model: ModelConfig, changes: Changes) -> ModelConfig:
    return model.model_copy(update=changes)


# What is refused


def check_layers(source: ModelConfig, model: ModelConfig) -> None:
    """Whether the source can give the layers that `model` asks for."""
    origins = layer_origins(source, model)
    asked = _as_typed(model)
    if max(origins) >= source.layers:
        raise UserError(
            f"{asked} names a layer that {model.init_from} lacks. Its layers are 0 to {source.layers - 1}."
        )
    if model.layers != len(origins):
        raise UserError(
            f"model.layers={model.layers} contradicts {asked}. "
            f"Leave it out, or use model.layers={len(origins)}."
        )
    deep = with_layers(source, model)
    for key, (kind_of, _) in _patterns(source, origins).items():
        if not _keeps_kinds(kind_of, deep, source, _kept(origins)):
            stacked = [layer % source.layers for layer in range(model.layers)]
            raise UserError(
                f"{asked} breaks the pattern that model.{key} has in {model.init_from}. Take or repeat whole "
                f"periods of it, as {_listed_key(stacked)} does."
            )
    if missing := _unfilled(source, model):
        raise UserError(
            f"{asked} needs {missing[0]}, and {model.init_from} has no such weights. {_nearby(source, model)}"
        )


def _unfilled(source: ModelConfig, model: ModelConfig) -> list[str]:
    names = _source_names(source, with_layers(source, model), layer_origins(source, model))
    return [name for name, theirs in names.items() if theirs is None]


def _nearby(source: ModelConfig, model: ModelConfig) -> str:
    """Advice: the next depth that works. Patterns repeat, so one is usually near."""
    deeper = range(0) if model.init_layers else range(model.layers + 1, model.layers + source.layers + 1)
    for layers in deeper:
        if not _unfilled(source, _changed(model, {"layers": layers})):
            return f"Use model.layers={layers}."
    return _keep_depth(source, model)


def check_new_layers(source: ModelConfig, config: Config) -> None:
    """They must add exactly nothing at first, and then be able to learn."""
    model = config.model
    origins = layer_origins(source, model)
    if len(_kept(origins)) == len(origins):
        return
    refusal = f"{_as_typed(model)} adds layers to {model.init_from}, which must start silent"
    for layer in sorted(set(range(model.layers)) - set(_kept(origins))):
        for key, name in _choices_in(model, layer).items():
            if CHOICES[key].plugin_of(name):
                raise UserError(
                    f"{refusal}, and no weight is known to silence {key}={name}. {_keep_depth(source, model)}"
                )
    specs = model_specs(model)
    silent = [specs[name] for name in _silent_values(model, origins)]
    if any(len(spec.units) > 1 for spec in silent):
        raise UserError(
            f"{refusal}, and under model.share_layers they have no weights of their own. "
            f"{_keep_depth(source, model)}"
        )
    holder = next(filter(None, (method.holds_zero_matrices() for method in methods_in(config))), None)
    if holder and any(spec.kind == "matrix" for spec in silent):
        raise UserError(f"{refusal}, and {holder} would keep them so. Use {holder}=false.")


def _choices_in(model: ModelConfig, layer: int) -> dict[str, str]:
    choices = {"model.block": model.block, "model.attention": model.attention_of(layer)}
    if model.is_sparse(layer):
        return choices | {"model.sparse_feed_forward": model.sparse_feed_forward}
    return choices | {"model.feed_forward": model.feed_forward_of(layer)}


def refuse_other_depth(source: ModelConfig, model: ModelConfig, may_choose: bool) -> NoReturn:
    """Trained layers are never dropped for a `model.layers` that may have been meant for another model."""
    spread = [round(layer * (source.layers - 1) / max(1, model.layers - 1)) for layer in range(model.layers)]
    choice = f" For a smaller model, choose among its layers: {_listed_key(spread)}" if may_choose else ""
    raise UserError(
        f"model.layers={model.layers} contradicts the weights of {model.init_from}. "
        f"Leave it out, or use model.layers={source.layers}.{choice}"
    )


def describe_layers(source: ModelConfig, model: ModelConfig) -> str:
    origins = layer_origins(source, model)
    new = [layer for layer in range(model.layers) if layer not in _kept(origins)]
    silent = f" Layers {new} are new, and add nothing at first." if new else ""
    return f"The layers start from these of the {source.layers} in model.init_from: {origins}.{silent}"


def _as_typed(model: ModelConfig) -> str:
    return _listed_key(model.init_layers) if model.init_layers else f"model.layers={model.layers}"


def _keep_depth(source: ModelConfig, model: ModelConfig) -> str:
    return f"Use model.layers={source.layers}{' model.init_layers=null' if model.init_layers else ''}."


def _listed_key(layers: list[int]) -> str:
    return f"'model.init_layers=[{','.join(map(str, layers))}]'"


# The weights


def _blocks(model: ModelConfig) -> list[Tensors]:
    methods = methods_of(model)
    return [
        {spec.name.split(".", 2)[2]: spec for spec in unit_tensors(unit, methods) if spec.is_in_block}
        for unit in unit_specs(model)
        if isinstance(unit, BlockSpec)
    ]


def _source_names(source: ModelConfig, model: ModelConfig, origins: list[int]) -> dict[str, str | None]:
    """For each tensor of the model's blocks, the source's tensor that fills it."""
    theirs = _blocks(source)
    of_methods = {method.name for method in methods_of(model)}
    kept = _kept(origins)
    # A method's extra blocks follow the last layer, wherever that now is.
    kept |= {
        model.layers + extra: source.layers + extra for extra in range(block_count(model) - model.layers)
    }
    names: dict[str, str | None] = {}
    for layer, tensors in enumerate(_blocks(model)):
        if layer in kept:
            homes = [kept[layer]]
        else:  # a pattern may make a copy of another kind than its origin
            homes = _most_alike(source, origins[layer], model.attention_of(layer))
        for name, spec in tensors.items():
            in_place = (
                [layer] if spec.layer in of_methods and layer < len(theirs) else []
            )  # as AdaTape's bank
            found = (theirs[home].get(name) for home in (*homes, *in_place))
            match = next((other.name for other in found if other and other.shape == spec.shape), None)
            names.setdefault(spec.name, match)
    return names


def _most_alike(source: ModelConfig, origin: int, mixer: str) -> list[int]:
    """The source's layers: first those with this mixer, and among equals the nearest to the origin."""
    return sorted(
        range(source.layers), key=lambda layer: (source.attention_of(layer) != mixer, abs(layer - origin))
    )


def _silent_values(model: ModelConfig, origins: list[int]) -> dict[str, float]:
    """The tensors that make the new layers add nothing, each with its value."""
    values: dict[str, float] = {}
    blocks = _blocks(model)
    for layer in sorted(set(range(model.layers)) - set(_kept(origins))):
        tensors = blocks[layer]
        # A norm would blow a small output up to full size, so after a branch it is the norm that starts at 0.
        outputs = [name for name in tensors if name.endswith("_post_norm")]
        outputs = outputs or [name for name, spec in tensors.items() if spec.writes_the_stream]
        for name in outputs:
            values[tensors[name].name] = -1.0 if tensors[name].zero_centered else 0.0
            if bias := tensors.get(f"{name}_bias"):
                values[bias.name] = 0.0
        for method in methods_of(model):
            for name, value in method.identity_values.items():
                values[tensors[f"{method.name}.{name}"].name] = value
    return values


class Restacked(Reader):
    """The stored model, under the names and with the layers of `with_layers`."""

    def __init__(self, stored: Reader, asked: ModelConfig) -> None:
        source = stored.config.model
        origins = layer_origins(source, asked)
        model = with_layers(source, asked)
        self.stored = stored
        self.path = stored.path
        self.config = stored.config.model_copy(update={"model": model})
        specs = model_specs(model)
        names = {name: name for name in specs} | _source_names(source, model, origins)
        self._names = {state_name(ours): state_name(theirs) for ours, theirs in names.items() if theirs}
        self._values = {state_name(name): value for name, value in _silent_values(model, origins).items()}
        self.shapes: dict[str, Shape] = {
            ours: stored.shapes[theirs] for ours, theirs in self._names.items() if theirs in stored.shapes
        }

    def blocks(self, name: str, box: Box) -> Sequence[StoredBlock]:
        if name in self._values:
            return [cast(StoredBlock, _Constant(self.path, box, self._values[name]))]
        return self.stored.blocks(self._names[name], box)


class _Constant(NamedTuple):
    """Stands in for a StoredBlock."""

    path: Path
    box: Box
    value: float

    def copy_to(self, targets: Sequence[Target]) -> None:
        for _, out in targets:
            out[...] = self.value
