"""Training a pruned model. The mask is read off the weights, so it needs no state, and fits any layout."""

from pretrain.arch.method import Method
from pretrain.registry import METHODS


@METHODS.register("hold_zeros")
class HoldZeros(Method):
    name = "hold_zeros"
    gradient_hook = "pretrain.methods.hold_zeros.hooks:mask_gradient"
    optimizer_hooks = "pretrain.methods.hold_zeros.hooks:HoldZerosHooks"
    inherited = ("hold_zeros",)

    def is_on(self) -> bool:
        return self.model.hold_zeros

    def holds_zero_matrices(self) -> str:
        return "model.hold_zeros"
