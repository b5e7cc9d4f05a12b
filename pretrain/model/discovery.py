"""Finds the parameters that a plugin's module makes itself, by building it on the CPU, and describes them."""

import functools
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from pretrain.arch.block import BlockSpec
from pretrain.arch.layer import Found, LayerSpec, under
from pretrain.arch.method import methods_of
from pretrain.arch.model import prefix_of
from pretrain.arch.specs import Kind, Shape, TensorSpec
from pretrain.config import Config
from pretrain.model.own_parameters import Own, construct, own_tensors
from pretrain.model.parts import Parts
from pretrain.parallel.axes import Axes
from pretrain.plugins.blame import mistake_in
from pretrain.sharding.boxes import Box

NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
TABLES = (nn.Embedding, nn.EmbeddingBag)
WIDTHS = ("dim", "heads", "kv_heads", "ffn_dim")  # the keys that muP scales together


@dataclass(frozen=True)
class Recipe:
    """Layers with equal recipes are built alike, so one build serves them all."""

    kinds: tuple[object, ...]  # the descriptions, and the plugins' classes
    model: str
    layer: int | None
    spec: LayerSpec = field(compare=False)

    @staticmethod
    def of(spec: LayerSpec) -> "Recipe":
        layers = spec.layers if isinstance(spec, BlockSpec) else ()
        kinds = tuple((type(part), part.plugin_code) for part in (spec, *layers))
        return Recipe(kinds, spec.model.model_dump_json(), spec.layer if spec.knows_its_layer else None, spec)


def find(spec: LayerSpec) -> Found:
    return _find(Recipe.of(spec))


def parts_alone(spec: LayerSpec, specs: list[TensorSpec], weights: dict[str, nn.Parameter]) -> Parts:
    """For one layer in one process. Every key outside `model` has its default."""
    config = Config.model_construct(model=spec.model)
    boxes = {tensor.name: Box.whole(tensor.shape) for tensor in specs}
    by_name = {tensor.name: tensor for tensor in specs}
    return Parts(config, Axes.alone(), weights, boxes, by_name, spec=spec, prefix=own_prefix(spec))


def own_prefix(spec: LayerSpec) -> str:
    return f"layers.{spec.layer}." if isinstance(spec, BlockSpec) else prefix_of(spec, methods_of(spec.model))


@functools.lru_cache(maxsize=1024)
def _find(recipe: Recipe) -> Found:
    spec = recipe.spec
    parts = _blank_parts(spec)
    try:
        first = own_tensors(construct(parts, seed=1), parts)
    except Exception:
        if spec.wrapper is not None:
            raise
        return Found([], frozenset())  # it may need the run's keys; a real mistake recurs in the real build
    second = _built(spec, seed=2)
    shapes_if_wider = _shapes_if_wider(spec)

    tensors = []
    for name, own in first.items():
        twin = second[name].tensor
        if own.is_parameter:
            _check_parameter(spec, name, own, twin)
        if not own.tensor.is_floating_point() or not own.tensor.numel():
            continue
        if own.is_parameter or not torch.equal(own.tensor, twin):  # a random buffer is saved, and frozen
            tensors.append(_describe(recipe, name, own, shapes_if_wider.get(name)))
    frozen = frozenset(
        name.removeprefix(parts.prefix) for name, weight in parts.weights.items() if not weight.requires_grad
    )
    return Found(tensors, frozen)


def _blank_parts(spec: LayerSpec) -> Parts:
    """The described weights are zeros, which take no memory until they are written."""
    specs = under(own_prefix(spec), spec.tensors())
    if isinstance(spec, BlockSpec):
        for layer in spec.layers:
            specs += under(own_prefix(layer), layer.all_tensors())
    weights = {
        tensor.name: nn.Parameter(torch.from_numpy(np.zeros(tensor.shape, np.float32))) for tensor in specs
    }
    return parts_alone(spec, specs, weights)


def _built(spec: LayerSpec, seed: int) -> dict[str, Own]:
    parts = _blank_parts(spec)
    return own_tensors(construct(parts, seed), parts)


def _shapes_if_wider(spec: LayerSpec) -> dict[str, Shape]:
    """muP must know which axes grow with the width."""
    model = spec.model
    if model.width_ratio == 1:
        return {}
    doubled = {key: 2 * getattr(model, key) for key in WIDTHS if getattr(model, key)}
    wider = type(spec)(model.model_copy(update=doubled), spec.layer)
    return {name: own.stored_shape for name, own in _built(wider, seed=1).items()}


def _check_parameter(spec: LayerSpec, name: str, own: Own, twin: torch.Tensor) -> None:
    if nn.parameter.is_lazy(own.tensor):
        cause = "has no shape until its first call. Give the sizes, as in nn.Linear(model.dim, model.dim)."
    elif own.tensor.is_complex():
        cause = "is complex. Keep torch.view_as_real of it, and call torch.view_as_complex in forward."
    elif own.tensor is twin:
        cause = "is made outside __init__, so all layers share it. Make it in __init__."
    elif own.tensor._backward_hooks:
        cause = "has a gradient hook, which would see only one rank's part. Use optim.groups or model.freeze."
    else:
        return
    raise mistake_in(spec.plugin_code, "__init__", f"the parameter {name} {cause}")


def _describe(recipe: Recipe, name: str, own: Own, shape_if_wider: Shape | None) -> TensorSpec:
    shape = own.stored_shape
    kind = _kind(own)
    # No rank splits either axis. `out` grows with the width, and `entry` does not.
    axes = [
        "entry" if size == wider else "out"
        for size, wider in zip(shape, shape_if_wider or shape, strict=True)
    ]
    is_dense_filter = kind == "conv" and axes.count("out") > 1
    if kind == "embedding" and shape[0] == recipe.spec.model.vocab_size:
        axes[0] = "token"
    return TensorSpec(
        name,
        shape,
        tuple(axes),
        kind,
        initial=functools.partial(_draw, recipe, name),
        lr_scale=1 / recipe.spec.model.width_ratio if is_dense_filter else 1.0,  # AdamW's rule under muP
        frozen=not (own.is_parameter and own.tensor.requires_grad),
        module="",
    )


def _kind(own: Own) -> Kind:
    holder, _, key = own.slots[0]
    if not own.is_parameter:
        return "scalar"  # whatever its shape, so that nothing prunes it
    if any(isinstance(slot.holder, TABLES) for slot in own.slots):
        return "embedding"
    if isinstance(holder, NORMS) and key == "weight":
        return "norm"
    is_vector = sum(size > 1 for size in own.tensor.shape) < 2 or isinstance(holder, NORMS)
    if is_vector or getattr(own.tensor, "_no_weight_decay", False):  # Mamba's mark, for A_log and D
        return "bias" if "bias" in key else "scalar"
    return "matrix" if own.tensor.dim() == 2 else "conv"


def _draw(recipe: Recipe, name: str, generator: np.random.Generator, shape: Shape) -> np.ndarray:
    """All of a module's tensors get the same generator, and so come from one build."""
    tensor = initial_build(recipe, int(generator.integers(2**32)))[name].tensor
    return tensor.detach().to("cpu", torch.float32).numpy().reshape(shape)


@functools.lru_cache(maxsize=2)
def initial_build(recipe: Recipe, seed: int) -> dict[str, Own]:
    return _built(recipe.spec, seed)
