"""What the families share whose layers alternate between attention and a recurrent mixer."""

from typing import Any, ClassVar

from pretrain.arch.block import BlockSpec
from pretrain.arch.model import unit_tensors
from pretrain.arch.specs import Shape, TensorSpec
from pretrain.config.model import ModelConfig, shortest_pattern
from pretrain.convert.hf.families.base import Fields, Place
from pretrain.convert.hf.families.layers import read_by_layer
from pretrain.convert.hf.families.llama import LlamaLike
from pretrain.convert.hf.families.views import span_of_each_group
from pretrain.errors import UserError
from pretrain.sharding.boxes import Box


def in_the_mixer(module: str, names: dict[str, str]) -> dict[str, str]:
    return {
        f"attention.{ours}": f"model.layers.{{layer}}.{module}.{theirs}" for ours, theirs in names.items()
    }


class Hybrid(LlamaLike):
    """Tensors of a block that have one name in their files are fused there, in the order of the names."""

    mixer: ClassVar[str]  # our name for the recurrent kind
    attention: ClassVar[str] = "gqa"
    layer_types: ClassVar[tuple[str, str]] = ("linear_attention", "full_attention")  # theirs for those two
    mixer_names: ClassVar[dict[str, str]]  # in the blocks with the recurrent mixer, these override `names`

    def volunteers(self, model: ModelConfig) -> bool:
        return self.mixer in model.attention_kinds

    def read_mixers(self, fields: Fields, layer_types: list[str]) -> dict[str, Any]:
        ours = dict(zip(self.layer_types, (self.mixer, self.attention), strict=True))
        return {"attention": shortest_pattern(read_by_layer(fields, "layer_types", layer_types, ours))}

    def write_mixers(self, model: ModelConfig) -> list[str]:
        recurrent, attention = self.layer_types
        return [recurrent if model.attention_of(i) == self.mixer else attention for i in range(model.layers)]

    def names_in(self, layer: int, model: ModelConfig) -> dict[str, str]:
        if model.attention_of(layer) != self.mixer:
            return self.names
        return self.mixer_names | {
            ours: name for ours, name in self.names.items() if ours not in self.mixer_names
        }

    def their_layer(self, spec: TensorSpec, model: ModelConfig) -> int:
        return spec.units[0] - 1

    def groups_in(self, key: str, model: ModelConfig) -> int:
        """A fused tensor holds the first group of each part's rows, then the second of each, and so on."""
        return 1

    def their_shape(self, spec: TensorSpec, shape: Shape) -> Shape:
        """They may have further axes of size 1."""
        return (shape[0], 1, shape[1]) if spec.kind == "conv" else shape

    def places(self, spec: TensorSpec, model: ModelConfig) -> list[Place]:
        if not spec.is_in_block:
            return super().places(spec, model)
        return self.places_by(self.names_in(spec.units[0] - 1, model), spec, model)

    def places_by(self, names: dict[str, str], spec: TensorSpec, model: ModelConfig) -> list[Place]:
        block = {
            _inner_name(each): each for each in unit_tensors(BlockSpec(model, spec.units[0] - 1), methods=[])
        }
        if not (name := names.get(_inner_name(spec))):
            raise UserError(
                f"transformers' {self.architecture} has no counterpart of the tensor {spec.name}."
            )
        layer = self.their_layer(spec, model)
        whole = Box.whole(spec.shape)
        if "{expert}" in name:
            return [
                Place(name.format(layer=layer, expert=i), spec.shape[1:], whole.narrow(0, range(i, i + 1)))
                for i in range(spec.shape[0])
            ]
        key = name.format(layer=layer)
        parts = [block[ours] for ours in names if names[ours] == name and ours in block]
        parts = [part for part in parts if self.their_layer(part, model) == layer]
        if len(parts) == 1:
            return [Place(key, self.their_shape(spec, spec.shape), whole)]

        axis = int("expert" in spec.axes)  # of the rows. In a stack, each expert's are a group
        groups = spec.shape[0] if axis else self.groups_in(key, model)
        sizes = [part.shape[axis] for part in parts]
        shape = (*spec.shape[:axis], sum(sizes), *spec.shape[axis + 1 :])
        index = [part.name for part in parts].index(spec.name)
        shares = [part.size // groups for part in parts]
        view = span_of_each_group(groups, sum(shares[:index]), shares[index])
        return [Place(key, self.their_shape(spec, shape), whole, view)]

    def joined_convolutions(self, spec: TensorSpec, model: ModelConfig) -> list[Place]:
        """Where the published files have one each for queries, keys and values, transformers holds one."""
        module = self.mixer_names["attention.query_conv"].removesuffix("q_conv1d.weight")
        parts = [f"attention.{part}_conv" for part in ("query", "key", "value")]
        return self.places_by(dict.fromkeys(parts, f"{module}conv1d.weight"), spec, model)


def _inner_name(spec: TensorSpec) -> str:
    """Without `layers.N.`."""
    return spec.name.split(".", 2)[2]
