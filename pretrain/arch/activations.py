"""The feed-forward layers' activations. A plugin's function or module takes (gate, up), or `up` alone."""

from typing import Any, NamedTuple

from pretrain.config.model import ModelConfig
from pretrain.plugins.blame import mistake_in
from pretrain.registry import ACTIVATIONS, takes


class Activation(NamedTuple):
    function: Any  # or its name, as "module:name"
    gated: bool
    saved: int  # tensors of the hidden width that backward needs, the result included
    joined: bool = False  # it takes [tokens, gate | up] as one tensor


for _name, _activation in {
    "swiglu": Activation("pretrain.kernels:joined_swiglu", gated=True, saved=3, joined=True),
    "geglu": Activation("pretrain.kernels:joined_geglu", gated=True, saved=3, joined=True),
    "clamped_swiglu": Activation("pretrain.kernels:joined_clamped_glu", gated=True, saved=3, joined=True),
    "relu2": Activation("pretrain.kernels:relu2", gated=False, saved=2, joined=True),
    "gelu": Activation("pretrain.kernels:gelu", gated=False, saved=2, joined=True),
    "gelu_exact": Activation("pretrain.kernels:gelu_exact", gated=False, saved=2, joined=True),
}.items():
    ACTIVATIONS.register(_name)(_activation)


def activation_of(model: ModelConfig) -> Activation:
    activation = ACTIVATIONS.find("model.activation", model.activation)
    if isinstance(activation, Activation):
        return activation
    function = getattr(activation, "forward", activation)
    own = ["self"] if isinstance(activation, type) else []
    needed = next((count for count in (1, 2) if takes(function, *own, *range(count))), None)
    if needed is None:
        cause = f"model.activation={model.activation} must take (gate, up), or one tensor alone."
        raise mistake_in(activation, "forward", cause)
    return Activation(activation, gated=needed == 2, saved=needed + 2)  # as if it kept one more
