"""What every layer takes besides the hidden state, and where it leaves what it gives besides that."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pretrain.kernels import Sparsity
from pretrain.kernels.ops.distillation import TeacherLogits
from pretrain.model.cache import KeyValueCache


class Extras:
    """One unit's auxiliary loss, and the statistics that its descriptions declare."""

    def __init__(self) -> None:
        self.loss: Tensor | None = None
        self.statistics: dict[str, Tensor] = {}  # detached

    def add_loss(self, loss: Tensor) -> None:
        """All ranks' terms are summed, so weight it by `inputs.token_weight` or `inputs.sequence_weight`."""
        self.loss = loss if self.loss is None else self.loss + loss


class RoutingLimit(NamedTuple):
    experts: list[int] | None  # those that may be chosen; None: all
    top_k: int


class Inputs(NamedTuple):
    """One micro-batch, at this rank's positions. What changes from step to step is a tensor."""

    tokens: Tensor  # [rows, positions]
    targets: Tensor  # [rows, positions]; -1 is not scored
    padding_mask: Tensor  # [rows, positions] bool; true for tokens, false for padding
    positions: Tensor  # [positions] int32, in the whole sequence
    cos: Tensor  # [positions, rotary features / 2]
    sin: Tensor
    document_starts: Tensor | None  # [rows, positions] int32
    dropout_keys: Tensor | None  # one for each token of the residual stream
    token_weight: Tensor  # 1 / scored tokens in the global batch
    sequence_weight: Tensor  # 1 / rows in the global batch
    extras: Extras
    fields: dict[str, Tensor] = {}  # in training, more [rows, positions] values: see `Method.batch_fields`
    flags: dict[str, int] = {}  # the same for a whole step: see `Method.step_flags`
    routing: RoutingLimit | None = None  # narrows a mixture of experts
    sparsity: Sparsity | None = None  # makes attention block-sparse
    cache: KeyValueCache | None = None  # in generation
    local_cos: Tensor | None = None  # for the layers that take `model.local_rope_theta`
    local_sin: Tensor | None = None
    padding: int = 0  # positions that the layout has added at the end of each whole sequence
    row_keys: Tensor | None = None  # [rows] int64, in training: they seed a plain module's dropout
    teacher: TeacherLogits | None = None  # for the head, in distillation


Layer = Callable[[Tensor, Inputs], Tensor]
Outputs = tuple[Tensor, Tensor | None, dict[str, Tensor]]  # the hidden state, and the extras' two parts


def with_own_extras(layer: Layer, x: Tensor, inputs: Inputs) -> Outputs:
    """The layer as a pure function, which may be compiled, or run twice."""
    extras = Extras()
    return layer(x, inputs._replace(extras=extras)), extras.loss, extras.statistics


def merged(outputs: Outputs, inputs: Inputs) -> Tensor:
    hidden, loss, statistics = outputs
    if loss is not None:
        inputs.extras.add_loss(loss)
    inputs.extras.statistics.update(statistics)
    return hidden


def recomputed(layer: Layer, x: Tensor, inputs: Inputs) -> Tensor:
    """Keeps none of the layer's activations, and runs it once more in backward."""
    if not torch.is_grad_enabled():
        return layer(x, inputs)

    def run(x: Tensor) -> Outputs:
        return with_own_extras(layer, x, inputs)

    return merged(checkpoint(run, x, use_reentrant=False, preserve_rng_state=False), inputs)
