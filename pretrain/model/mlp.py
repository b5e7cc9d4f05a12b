"""The dense feed-forward layer."""

import functools

from torch import Tensor, nn

from pretrain import kernels
from pretrain.kernels.ops.fp8 import swiglu_between
from pretrain.model.activations import activation
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts


class FeedForward(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        matrices, self.activation = activation(parts.config.model)
        self.gate_up = parts.linear(*matrices)
        self.down = parts.linear("down")
        if self.gate_up.fp8 and self.down.fp8 and self.activation is kernels.joined_swiglu:
            self.activation = functools.partial(swiglu_between, self.gate_up.fp8, self.down.fp8)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        return self.down(self.activation(self.gate_up(x)))
