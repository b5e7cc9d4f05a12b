"""The seams through which a published method changes a run. By default it changes nothing."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from pretrain.arch.layer import RankSizes, Statistic
from pretrain.arch.specs import TensorSpec
from pretrain.config.model import ModelConfig
from pretrain.registry import METHODS

if TYPE_CHECKING:
    from pretrain.config import Config

EMBEDDING = -1  # the embedding's layer number


class BatchField(NamedTuple):
    """One more value for each token of a batch. Layers find it in `inputs.fields`."""

    values: np.ndarray  # [rows, seq_len] int64
    padding: int


class Method:
    """Describes one method, with no torch. Its torch code is named as "module:name"."""

    name: ClassVar[str]  # its config key's last part, which also leads its tensors' names
    order: ClassVar[int] = 0  # the lowest is innermost around a block, and first in the optimizer's step

    # A module that takes (unit, layer, parts), and stands in for each unit that the method `wraps`.
    wrapper: ClassVar[Any] = None
    # Or a `ResidualStream`, where a token carries `streams` × `dim` features from unit to unit.
    residual_stream: ClassVar[Any] = None
    streams: ClassVar[int] = 1
    # A module that takes (parts), and is shown each attention layer's queries and keys.
    attention_observer: ClassVar[Any] = None
    # A function of each `Shard`, which may edit its gradient before the global norm is taken.
    gradient_hook: ClassVar[Any] = None
    # A subclass of `OptimizerHooks`.
    optimizer_hooks: ClassVar[Any] = None

    extra_blocks: ClassVar[int] = 0  # after `model.layers`
    switch: ClassVar[str | None] = None  # the key of `model` that turns it on; `init_from` never turns it off
    inherited: ClassVar[
        tuple[str, ...]
    ] = ()  # keys of `model` that `init_from` takes, though they change no logit
    identity_values: ClassVar[dict[str, float]] = {}  # of its tensors, in a new layer that must add nothing
    why_shapes_vary: ClassVar[str | None] = None  # if they do, steps cannot be replayed as CUDA graphs
    reduces_over_sequences: ClassVar[bool] = False  # it then needs a communicator of all context ranks
    replaces_weight_decay: ClassVar[bool] = False  # of Muon's matrices

    def __init__(self, model: ModelConfig) -> None:
        self.model = model

    def is_on(self) -> bool:
        """Whether it is a part of this model."""
        return False

    def is_on_in(self, config: "Config") -> bool:
        """Whether it is a part of this run. A method that only acts in training overrides this instead."""
        return self.is_on()

    def conflicts(self, config: "Config") -> Iterator[str]:
        """A message for each other key that it cannot work with."""
        return iter(())

    def layout_problem(self, config: "Config") -> str | None:
        return None

    # The model

    def wraps(self, layer: int) -> bool:
        """By default, every block."""
        return layer != EMBEDDING

    def tensors(self, layer: int) -> list[TensorSpec]:
        return []

    def borrowed_tensors(self, layer: int) -> list[TensorSpec]:
        """Other units' tensors that it computes with, under their full names."""
        return []

    def weights_layer(self, layer: int, part: str) -> int:
        """The layer under whose name this one finds its `attention`, `mlp` or `moe` weights."""
        return layer

    def attention_blocks(self, layer: int) -> tuple[int, int] | None:
        """For block-sparse attention: the keys in a block, and the earlier blocks that a query sees."""
        return None

    def flops_per_token(self, layer: int) -> int:
        return 6 * sum(spec.size for spec in self.tensors(layer))

    def saved_per_token(self, layer: int, sizes: RankSizes) -> float:
        return 0

    def statistics(self, layer: int) -> dict[str, Statistic]:
        return {}

    # The batch and the step

    def batch_fields(
        self, tokens: np.ndarray, targets: np.ndarray, document_starts: np.ndarray | None
    ) -> dict[str, BatchField]:
        """In training. `tokens` is [rows, seq_len + 1]; the others are [rows, seq_len]."""
        return {}

    def step_flags(self, step: int, training: bool) -> dict[str, int]:
        """For `inputs.flags`. A change captures the graphs anew. Evaluation gives the last trained step."""
        return {}

    def change_steps(self) -> list[int]:
        """The steps at which `at_step` may change."""
        return []

    def at_step(self, step: int) -> dict[str, Any]:
        """The fields of `model` as this step trains them, where they follow a schedule."""
        return {}

    # The optimizer

    def slots(self, spec: TensorSpec, config: "Config") -> tuple[str, ...]:
        """State that it adds to a tensor's. Each has the tensor's shape, and is sharded and saved with it."""
        return ()

    def holds_zero_matrices(self) -> str | None:
        """Its config key, if a matrix that starts at 0 would stay there."""
        return None

    def update_gain(self, rows: float, columns: float) -> float | None:
        """For muP, where it sets the size of a matrix's update: replaces `RuleSpec.gain`."""
        return None

    # Changes to the config

    def shrunk(self) -> dict[str, Any]:
        """Those that make it small enough for `verify`."""
        return {}

    def without_hard_choices(self) -> dict[str, Any]:
        """Those after which rounding can flip no choice."""
        return {}

    def after_training(self) -> dict[str, Any]:
        """Those for a stored model that is evaluated, exported or cut down."""
        return {}


def all_methods(model: ModelConfig) -> list[Method]:
    """On or off, in their order."""
    kinds = sorted((METHODS[name] for name in METHODS), key=lambda kind: (kind.order, kind.name))
    return [kind(model) for kind in kinds]


def methods_of(model: ModelConfig) -> list[Method]:
    """Those that are a part of the model."""
    return [method for method in all_methods(model) if method.is_on()]


def methods_in(config: "Config") -> list[Method]:
    """Those of the model, and those that only act in training."""
    return [method for method in all_methods(config.model) if method.is_on_in(config)]


def method_changes(model: ModelConfig, changes_of: Callable[[Method], dict[str, Any]]) -> dict[str, Any]:
    """All the methods' changes, for one purpose."""
    return {key: value for method in methods_of(model) for key, value in changes_of(method).items()}


def model_at_step(model: ModelConfig, step: int) -> ModelConfig:
    """The model that this step trains, and that its checkpoint holds."""
    return model.model_copy(update=method_changes(model, lambda method: method.at_step(step)))


def model_after_training(model: ModelConfig) -> ModelConfig:
    changes = method_changes(model, lambda method: method.after_training())
    fields = {key.removeprefix("model."): value for key, value in changes.items()}
    return ModelConfig.model_validate(model.model_dump() | fields) if fields else model


def stream_count(model: ModelConfig) -> int:
    """Between units, a token has this many times `dim` features."""
    return max((method.streams for method in methods_of(model)), default=1)


def block_count(model: ModelConfig) -> int:
    return model.layers + sum(method.extra_blocks for method in methods_of(model))
