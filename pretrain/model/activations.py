"""The activations, as functions of a layer's joined projection."""

from collections.abc import Callable

from torch import Tensor, nn

from pretrain.arch.activations import Activation, activation_of
from pretrain.config.model import ModelConfig
from pretrain.plugins.blame import instance_of, mistake_in
from pretrain.registry import resolve


def activation(model: ModelConfig) -> tuple[tuple[str, ...], Callable[[Tensor], Tensor]]:
    """The matrices that lead into the activation, and the function from their joined output to the hidden."""
    spec = activation_of(model)
    matrices = ("gate", "up") if spec.gated else ("up",)
    return matrices, resolve(spec.function) if spec.joined else PluginActivation(spec, model)


class PluginActivation(nn.Module):
    """A class is built for each layer, and its parameters are found as those of any plugin's layer."""

    def __init__(self, spec: Activation, model: ModelConfig) -> None:
        super().__init__()
        self.name = model.activation
        self.inputs = 2 if spec.gated else 1
        is_class = isinstance(spec.function, type)
        self.code = type(spec.function) if isinstance(spec.function, nn.Module) else spec.function
        self.function = instance_of(spec.function, model) if is_class else spec.function
        if not [*self.parameters(), *self.buffers()]:
            return
        cause = f"model.activation={self.name} has tensors of its own"
        if not is_class:
            advice = "which all layers would share. Register its class, and not an instance."
            raise mistake_in(self.code, "__init__", f"{cause}, {advice}")
        if model.moe.experts:
            advice = "which experts cannot hold. Use model.moe.experts=0, or a plain function."
            raise mistake_in(self.code, "__init__", f"{cause}, {advice}")

    def forward(self, joined: Tensor) -> Tensor:
        parts = joined.tensor_split(self.inputs, -1)
        hidden = self.function(*parts)
        if not isinstance(hidden, Tensor) or hidden.shape != parts[0].shape:
            cause = f"model.activation={self.name} must return a tensor of its input's shape."
            raise mistake_in(self.code, "forward", cause)
        return hidden.to(joined.dtype)
