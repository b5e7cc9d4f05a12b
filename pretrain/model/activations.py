"""The activations, as functions of a layer's joined projection."""

from collections.abc import Callable

from torch import Tensor

from pretrain.arch.activations import activation_of
from pretrain.config.model import ModelConfig
from pretrain.errors import UserError
from pretrain.registry import resolve


def activation(model: ModelConfig) -> tuple[tuple[str, ...], Callable[[Tensor], Tensor]]:
    """The matrices that lead into the activation, and the function from their joined output to the hidden."""
    spec = activation_of(model)
    function = resolve(spec.function)
    matrices = ("gate", "up") if spec.gated else ("up",)

    def on_joined(joined: Tensor) -> Tensor:
        parts = joined.tensor_split(len(matrices), -1)
        hidden = function(*parts)
        if not isinstance(hidden, Tensor) or hidden.shape != parts[0].shape:
            raise UserError(f"model.activation={model.activation} must return a tensor of its input's shape.")
        return hidden.to(joined.dtype)

    return matrices, function if spec.joined else on_joined
