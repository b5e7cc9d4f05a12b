"""What describes one of transformers' architectures: its config fields and its tensors, both ways."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from pretrain.arch.specs import Shape, TensorSpec
from pretrain.arch.traits import differing_traits
from pretrain.config import Config
from pretrain.config.model import ModelConfig
from pretrain.errors import UserError
from pretrain.registry import Registry
from pretrain.sharding.boxes import Box

if TYPE_CHECKING:
    from pretrain.data.tokenizer.vocabulary import Tokenizer

Fields = dict[str, Any]  # of a config.json
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

# By `model_type`.
FAMILIES = Registry("a family of transformers")


class Place(NamedTuple):
    """Where a box of one of our tensors lies in transformers' files.

    Without a `view`, it is the whole of their tensor. A `view` takes their tensor and gives the box's
    elements in row-major order, in any shape. Export writes through it, so it must not copy:
    fused `t[rows:]`, transposed `t.T`, interleaved `t.reshape(heads, -1, 2, dim).swapaxes(1, 2)`.
    """

    key: str
    shape: Shape  # of their whole tensor
    box: Box
    view: Callable[[np.ndarray], np.ndarray] | None = None


class Family:
    """Each field that transformers knows is `classified`, or else it is refused."""

    architecture: ClassVar[str]
    suffix: ClassVar[str] = "ForCausalLM"  # with which `architecture` is the name of their class
    # The fields that `read` takes, with transformers' values for those that are left out.
    defaults: ClassVar[Fields] = {"max_position_embeddings": 32768}
    # Second names of those fields, which override the first.
    aliases: ClassVar[dict[str, str]] = {}
    # The fields of which one value has a counterpart here, unless `defaults` or `harmless` has them too.
    only: ClassVar[Fields] = {"is_causal": True, "per_layer_config": {}}
    # The fields that change no logit. Dropout is among them: the run's own config says how it trains.
    harmless: ClassVar[tuple[str, ...]] = (
        *SPECIAL_IDS,
        *("model_type", "architectures", "auto_map", "_name_or_path", "transformers_version"),
        *("dtype", "torch_dtype", "use_cache", "initializer_range", "chunk_size_feed_forward"),
        *("return_dict", "output_attentions", "output_hidden_states", "is_encoder_decoder"),
        *("id2label", "label2id", "num_labels", "problem_type", "transformers.js_config"),
    )
    # Our tensors' names, a block's without "layers.N.", and theirs, which may hold {layer} and {expert}.
    names: ClassVar[dict[str, str]] = {}
    unused_tensors: ClassVar[tuple[str, ...]] = ()  # the ends of the names of buffers in older files

    @property
    def classified(self) -> set[str]:
        for_the_reader = "quantization_config"  # it says how the files store the weights
        return {*self.defaults, *self.aliases, *self.only, *self.harmless, for_the_reader}

    def complete(self, fields: Fields) -> Fields:
        """With the defaults, and each value under both of its names."""
        fields = self.defaults | fields
        for alias, name in self.aliases.items():
            fields[alias] = fields[name] = fields[name] if fields.get(alias) is None else fields[alias]
        return fields

    def read_as(self, fields: Fields) -> str:
        """The `model_type` under which transformers loads this config."""
        return fields["model_type"]

    def read(self, fields: Fields) -> dict[str, Any]:
        """Our `model` keys. The fields have their defaults filled in."""
        raise NotImplementedError

    def write(self, model: ModelConfig) -> Fields:
        """The nearest config. It need check nothing: `lost_traits` reads it back."""
        raise NotImplementedError

    def suits(self, model: ModelConfig) -> bool:
        """Whether export tries this family at all."""
        return True

    def volunteers(self, model: ModelConfig) -> bool:
        """Whether export also tries it for a model that did not come from it."""
        return True

    def model_of(self, fields: Fields) -> ModelConfig:
        keys = self.read(self.complete(fields))
        return Config.from_dict({"model": keys, "data": {"seq_len": 1}}).model  # fits any table of positions

    def lost_traits(self, model: ModelConfig) -> list[str]:
        return differing_traits(model, self.model_of(self.write(model)))

    def their_name(self, name: str, expert: int = 0) -> str:
        layer, inner = name.split(".", 2)[1:] if name.startswith("layers.") else ("", name)
        if inner not in self.names:
            raise UserError(f"transformers' {self.architecture} has no counterpart of the tensor {name}.")
        return self.names[inner].format(layer=layer, expert=expert)

    def places(self, spec: TensorSpec, model: ModelConfig) -> list[Place]:
        """Together they cover the tensor. Each expert is a tensor of its own."""
        whole = Box.whole(spec.shape)
        if "expert" not in spec.axes:
            return [Place(self.their_name(spec.name), spec.shape, whole)]
        return [
            Place(
                self.their_name(spec.name, expert), spec.shape[1:], whole.narrow(0, range(expert, expert + 1))
            )
            for expert in range(spec.shape[0])
        ]

    def other_places(self, spec: TensorSpec, model: ModelConfig) -> Iterator[list[Place]]:
        """Other ways to store the tensor, which are read but never written."""
        if spec.name == "embedding" and model.tie_embeddings:
            yield [Place(self.their_name("head"), spec.shape, Box.whole(spec.shape))]

    def published_key(self, key: str, model: ModelConfig) -> str:
        """A file's tensor by its name in `names`. transformers may hold it, or save it, under another."""
        return key

    def ignores(self, key: str, model: ModelConfig) -> bool:
        """Whether transformers, too, leaves this tensor of a file unread."""
        return key.endswith(self.unused_tensors)

    def exported_tokenizer(self, tokenizer: "Tokenizer") -> "Tokenizer":
        return tokenizer
