"""One description of every tensor. Layers, buckets, optimizers and checkpoints are all built from it."""

import math
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from pretrain.config import Config
from pretrain.errors import UserError, suggest
from pretrain.registry import RULES

if TYPE_CHECKING:
    import numpy as np

    from pretrain.arch.rules import RuleSpec

Shape = tuple[int, ...]
Draw = Callable[["np.random.Generator", Shape], "np.ndarray"]  # a whole tensor's initial values
# A `gate` is a projection too thin for Muon, a `conv` a convolution's taps, a `decay` a recurrence's rates.
Kind = Literal[
    "matrix", "embedding", "head", "norm", "bias", "scalar", "router", "balance", "gate", "conv", "decay"
]
KINDS = typing.get_args(Kind)

# Each logical axis, and the axis of the mesh that splits it, as in GSPMD (arXiv 2105.04663).
SPLIT_BY = {"vocab": "tp", "heads": "tp", "kv_heads": "tp", "groups": "tp", "mlp": "tp", "expert": "ep"}
NEVER_SPLIT = ("dim", "head_dim", "out", "choice", "entry", "latent", "token")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: Shape  # global; matrices are [out, in]
    axes: tuple[str, ...]  # logical names
    kind: Kind
    units: tuple[
        int, ...
    ] = ()  # who uses it: 0 is the embedding, 1 to `layers` the blocks, the last the head
    joined: str | None = None  # weights with one such name lie end to end in their bucket, for one matmul
    zero_centered: bool = False  # a norm's gain is 1 + this tensor
    # A number fills a vector. Default: a gain of 1, other vectors 0, and a normal draw for the rest.
    initial: float | Draw | None = field(default=None, compare=False)
    lr_scale: float = 1.0
    layer: str | None = (
        None  # the kind of layer that holds it: attention, mlp, moe, a method's name, or block
    )
    heads: int | None = None  # `tp` cuts only between these. Default: the model's, by the axis's name
    frozen: bool = False  # it has no gradient and no optimizer state, and never changes
    # For a parameter that a plugin's module makes itself: what leads the names of all that module's tensors.
    module: str | None = field(default=None, compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        """Or a stack of them, one for each expert. A plugin's own may have any shape, such as [1, 1, dim]."""
        if self.module is not None:
            return self.kind in ("norm", "bias", "scalar")
        return len(self.shape) - ("expert" in self.axes) == 1

    @property
    def is_in_block(self) -> bool:
        return self.layer is not None

    @property
    def writes_the_stream(self) -> bool:
        return self.kind == "matrix" and self.axes[-2] == "dim"

    @property
    def full_precision(self) -> bool:
        """Never rounded to bf16: routing is a hard choice, and a decay's error compounds with each token."""
        return self.kind in ("router", "balance", "decay")

    def rule(self, config: Config) -> str:
        """The name of the update rule that moves it."""
        if self.frozen:
            return "frozen"
        if self.kind == "balance":
            return "balance"
        return config.optim.name if self.kind == "matrix" else "adamw"

    def rule_spec(self, config: Config) -> "RuleSpec":
        return RULES.find("optim.name", self.rule(config))(config)


def tensor(name: str, kind: Kind, joined: str | None = None, **axes: int) -> TensorSpec:
    """A layer's tensor, with a size for each logical axis: `tensor("up", "matrix", mlp=3072, dim=768)`."""
    if kind not in KINDS:
        raise UserError(f"The tensor {name} has the unknown kind {kind}. {suggest(kind, KINDS, True)}")
    for axis in axes:
        if axis not in SPLIT_BY and axis not in NEVER_SPLIT:
            hint = suggest(axis, [*SPLIT_BY, *NEVER_SPLIT], True)
            raise UserError(f"The tensor {name} has the unknown axis {axis}. {hint}")
    if len(axes) - ("expert" in axes) not in ((2,) if kind == "matrix" else (1, 2)):
        raise UserError(f"The tensor {name} has the axes {list(axes)}. A matrix has two, and a vector one.")
    return TensorSpec(name, tuple(axes.values()), tuple(axes), kind, (), joined)


def matrix_shape(spec: TensorSpec, config: Config) -> tuple[int, int]:
    """Of what an update rule takes as one matrix."""
    heads = {"heads": config.model.heads, "kv_heads": config.model.key_heads}.get(spec.axes[0], 1)
    if spec.heads and spec.axes[0] in SPLIT_BY:
        heads = spec.heads
    return spec.shape[-2] // (heads if config.optim.split_heads else 1), spec.shape[-1]


def state_name(name: str, slot: str | None = None) -> str:
    """What a checkpoint calls a weight, or one slot of its optimizer state."""
    return f"optimizer.{name}.{slot}" if slot else f"model.{name}"
