"""The whole model as a list of units, and what follows from their descriptions."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from pretrain.arch.block import BlockSpec, chosen
from pretrain.arch.ends import EmbeddingSpec, HeadSpec
from pretrain.arch.layer import LayerSpec, Statistic, active_size, freeze, under
from pretrain.arch.method import EMBEDDING, Method, block_count, methods_in, methods_of
from pretrain.arch.plain import PlainSpec
from pretrain.arch.specs import TensorSpec
from pretrain.arch.teacher import teacher_config
from pretrain.config import Config
from pretrain.config.model import ModelConfig
from pretrain.errors import UserError


def unit_specs(model: ModelConfig) -> list[LayerSpec]:
    """The embedding, the blocks and the head."""
    blocks = [chosen(model, "block", BlockSpec, layer) for layer in range(block_count(model))]
    return [EmbeddingSpec(model, EMBEDDING), *blocks, HeadSpec(model, len(blocks))]


def plain_layers(model: ModelConfig) -> list[PlainSpec]:
    """The mixers and feed-forward layers that plugins wrote as plain `nn.Module`s."""
    blocks = [unit for unit in unit_specs(model) if isinstance(unit, BlockSpec)]
    return [layer for block in blocks for layer in block.layers if isinstance(layer, PlainSpec)]


def prefix_of(part: LayerSpec, methods: list[Method]) -> str:
    """What leads the names of an attention's or a feed-forward layer's tensors."""
    home = part.layer
    for method in methods:
        home = method.weights_layer(home, part.name)
    return f"layers.{home}.{part.name}."


def unit_tensors(unit: LayerSpec, methods: list[Method]) -> list[TensorSpec]:
    """All that a unit computes with, under their full names."""
    units = (unit.layer + 1,)
    if not isinstance(unit, BlockSpec):
        return under("", unit.tensors(), units=units)
    prefix = f"layers.{unit.layer}."
    specs = []
    for method in methods:
        specs += under(f"{prefix}{method.name}.", method.tensors(unit.layer), units=units, layer=method.name)
    for method in methods:
        specs += under("", method.borrowed_tensors(unit.layer), units=units)
    specs += under(prefix, unit.all_tensors(), units=units, layer="block")
    for part in unit.layers:
        specs += under(prefix_of(part, methods), part.all_tensors(), units=units, layer=part.name)
    return freeze(specs, {prefix + name for name in unit.found().frozen})


def model_specs(model: ModelConfig) -> dict[str, TensorSpec]:
    """Every tensor, unit by unit."""
    merged: dict[str, TensorSpec] = {}
    methods = methods_of(model)
    for spec in (spec for unit in unit_specs(model) for spec in unit_tensors(unit, methods)):
        if any(fnmatchcase(spec.name, glob) for glob in model.freeze):
            spec = replace(spec, frozen=True)
        if earlier := merged.get(spec.name):  # units that share a weight each list it
            if spec.units[0] in earlier.units or spec.shape != earlier.shape:
                raise UserError(f"Two different tensors of the model are called {spec.name}. Rename one.")
            spec = replace(spec, units=earlier.units + spec.units)
        merged[spec.name] = spec
    return merged


def first_trained_unit(specs: Iterable[TensorSpec], units: int) -> int:
    """Backward ends with this unit. Where all is frozen, it is the count of `units`."""
    return min((spec.units[0] for spec in specs if not spec.frozen), default=units)


def parameter_count(model: ModelConfig, active: bool = False) -> int:
    trained = (spec for spec in model_specs(model).values() if spec.kind != "balance")
    return sum(active_size(spec, model) if active else spec.size for spec in trained)


def unit_flops(model: ModelConfig, seq_len: int) -> list[int]:
    """Each unit's forward and backward FLOPs for one token."""
    flops = [unit.flops_per_token(seq_len) for unit in unit_specs(model)]
    for method in methods_of(model):
        for layer in range(len(flops) - 2):
            flops[layer + 1] += method.flops_per_token(layer)

    # Forward, the input's gradient and the weight's gradient are a third each.
    specs = model_specs(model).values()
    first_trained = first_trained_unit(specs, len(flops))
    for unit in range(first_trained):
        flops[unit] //= 3
    for spec in (spec for spec in specs if spec.frozen):
        for unit in spec.units:
            if unit >= first_trained and _is_multiplied(spec, unit, model):
                flops[unit] -= 2 * active_size(spec, model)
    return flops


def _is_multiplied(spec: TensorSpec, unit: int, model: ModelConfig) -> bool:
    """A table is only looked up, unless it is also the head."""
    is_head = spec.name == "embedding" and model.tie_embeddings and unit != EMBEDDING + 1
    return spec.kind != "embedding" or is_head


def statistics_of(config: Config) -> dict[tuple[str, int], Statistic]:
    """All that the units measure besides the loss, by name and layer. The embedding is layer -1."""
    methods = methods_in(config)
    statistics: dict[tuple[str, int], Statistic] = {}
    for unit in unit_specs(config.model):
        declared = unit.statistics(config)
        if not isinstance(unit, HeadSpec):
            for method in methods:
                declared |= method.statistics(unit.layer)
        if isinstance(unit, BlockSpec) and config.train.precision == "fp8":
            declared["underflow"] = Statistic(6, _underflow)
        statistics |= {(name, unit.layer): statistic for name, statistic in declared.items()}
    return statistics


def _underflow(counts: list[float]) -> dict[str, float]:
    """For each role in an fp8 matmul, the values that became 0 are followed by all that were cast."""
    roles = zip(("inputs", "weights", "gradients"), counts[::2], counts[1::2], strict=True)
    return {role: lost / cast for role, lost, cast in roles if cast}


def why_shapes_vary(config: Config) -> str | None:
    """What keeps the config's steps from being replayed as CUDA graphs."""
    if config.parallel.ep > 1 and config.parallel.expert_buffer == 0:
        return "with parallel.expert_buffer=0, the host reads how many tokens travel"
    teacher = teacher_config(config)
    if teacher and (reason := why_shapes_vary(teacher)):
        return f"in the teacher, {reason}"
    return next(filter(None, (method.why_shapes_vary for method in methods_of(config.model))), None)
