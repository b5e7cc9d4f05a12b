"""What describes a layer. Specs, FLOPs, memory estimates, metrics and `shrink` are all folds over these."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

from pretrain.arch.specs import TensorSpec, tensor
from pretrain.config import Config
from pretrain.config.model import ModelConfig
from pretrain.registry import resolve


class Statistic(NamedTuple):
    """A vector that a layer adds to `inputs.extras`. It is reduced over the whole batch, then summarised."""

    size: int
    summarise: Callable[[list[float]], dict[str, float]] | None  # None: for the optimizer, not the metrics
    reduce: Literal["sum", "max"] = "sum"


def means(*names: str) -> Callable[[list[float]], dict[str, float]]:
    """Summarises sums that are followed by their count. Ranks that report the same tokens cancel out."""
    return lambda sums: {name: sums[index] / sums[-1] for index, name in enumerate(names) if sums[-1]}


class RankSizes(NamedTuple):
    """What a layer's memory and traffic depend on, besides the model."""

    tp: int
    splits_tokens: bool  # sequence parallelism
    residual: float  # elements of the residual stream for each token, on this rank
    itemsize: int  # of the compute dtype
    sum_itemsize: int  # of the accumulation dtype
    cp: int = 1
    seq_len: int = 1
    expert_padding: float = 1.0  # the rows of expert parallelism's buffers, for each that is filled
    fp8_experts: bool = False


class Found(NamedTuple):
    """What building a plugin's module shows. Names are those within the layer."""

    tensors: list[TensorSpec]  # the parameters that it makes itself
    frozen: frozenset[str]  # described tensors on which it calls `requires_grad_(False)`


class LayerSpec:
    """One layer, with no torch. `module` is its `nn.Module`, or that class's name as "module:name"."""

    name: ClassVar[str] = ""  # leads its tensors' names, inside a block
    module: ClassVar[Any] = None
    wrapper: ClassVar[str | None] = None  # takes (module, parts), for a module that is not called as a layer

    def __init__(self, model: ModelConfig, layer: int) -> None:
        self.model = model
        self.layer = layer

    def tensors(self) -> list[TensorSpec]:
        """Its own, by the names under which its module finds them."""
        return []

    @property
    def plugin_code(self) -> Any:
        """Its module, if a plugin wrote that."""
        home = self.module if isinstance(self.module, str) else getattr(self.module, "__module__", None)
        return resolve(self.module) if home and not home.startswith("pretrain.") else None

    @property
    def knows_its_layer(self) -> bool:
        """Whether its module may differ from layer to layer."""
        return True

    def found(self) -> Found:
        """Only a plugin's module is built for this, so a built-in model still needs no torch."""
        if self.plugin_code is None:
            return Found([], frozenset())
        return resolve("pretrain.model.discovery:find")(self)

    def all_tensors(self) -> list[TensorSpec]:
        """The described ones, and those that a plugin's module makes itself."""
        found = self.found()
        return [*freeze(self.tensors(), found.frozen), *found.tensors]

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, by PaLM's formula (arXiv 2204.02311): 6 for each weight a token meets."""
        multiplied = [spec for spec in self.tensors() if "token" not in spec.axes]
        multiplied += [spec for spec in self.found().tensors if spec.kind != "embedding"]
        return 6 * sum(active_size(spec, self.model) for spec in multiplied)

    def saved_per_token(self, sizes: RankSizes) -> float:
        """Bytes that it keeps for backward, its input included. Only `plan` needs this."""
        raise NotImplementedError

    @property
    def knows_its_memory(self) -> bool:
        """A formula that is inherited describes the parent's module, and not one's own."""
        definer = next(
            kind for kind in type(self).__mro__ if vars(kind).keys() & {"module", "saved_per_token"}
        )
        return "saved_per_token" in vars(definer) and definer is not LayerSpec

    def tp_collectives(self, sizes: RankSizes) -> tuple[float, float]:
        """All-gathers and reduce-scatters of the stream in both passes, and those that recomputing adds.

        An all-reduce is two. With sequence parallelism, backward gathers the input anew.
        """
        return 5 if sizes.splits_tokens else 4, 2

    def repeated_flops(self, sizes: RankSizes) -> int:
        """For each token, those that ranks spend beyond `flops_per_token` by repeating one another's work."""
        return 0

    def statistics(self, config: Config) -> dict[str, Statistic]:
        return {}

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        """Changes to the config that make it small enough for `verify`, and no easier to split."""
        return {}


def active_size(spec: TensorSpec, model: ModelConfig) -> int:
    """The elements that one token meets."""
    return spec.size * model.moe.top_k // model.moe.experts if "expert" in spec.axes else spec.size


def gain(model: ModelConfig, name: str, **axis: int) -> TensorSpec:
    """A norm's weight."""
    return replace(tensor(name, "norm", None, **axis), zero_centered=model.zero_centered_norm)


def stream_norm(model: ModelConfig, name: str) -> list[TensorSpec]:
    """The tensors of a norm of the residual stream. `Parts.norm` knows a LayerNorm by its bias."""
    bias = [tensor(f"{name}_bias", "bias", dim=model.dim)] if model.norm == "layer" else []
    return [gain(model, name, dim=model.dim), *bias]


def under(prefix: str, specs: Sequence[TensorSpec], **changes: Any) -> list[TensorSpec]:
    return [
        replace(
            spec,
            name=prefix + spec.name,
            joined=spec.joined and prefix + spec.joined,
            module=None if spec.module is None else prefix + spec.module,
            **changes,
        )
        for spec in specs
    ]


def freeze(specs: Sequence[TensorSpec], names: Collection[str]) -> list[TensorSpec]:
    return [replace(spec, frozen=True) if spec.name in names else spec for spec in specs]


def smaller(size: int, least: int, parts: int) -> int:
    """The smallest size from `least` up that leaves the same remainder when cut into `parts`."""
    least = max(least, parts)
    return min(size, least + (size - least) % parts)
