"""Keeps the pruned weights at 0."""

from torch import Tensor

from pretrain.arch.specs import TensorSpec
from pretrain.engine.pieces import Shard
from pretrain.optim.hooks import OptimizerHooks

NEARLY_ZERO = 2.0**-100


def mask_gradient(shard: Shard) -> None:
    """A pruned weight has no gradient, and adds nothing to the norm."""
    if shard.spec.kind == "matrix":
        shard.gradient.masked_fill_(shard.weights == 0, 0)


class HoldZerosHooks(OptimizerHooks):
    """These run before those of the other methods."""

    def concerns(self, spec: TensorSpec) -> bool:
        return spec.kind == "matrix"

    def edit_gradients(self, clip: Tensor) -> None:
        self._pruned = [state.shard.weights == 0 for state in self.states]

    def edit_updates(self) -> None:
        for state, pruned in zip(self.states, self._pruned, strict=True):
            state.shard.gradient.masked_fill_(pruned, 0)

    def edit_weights(self) -> None:
        """A rule may move a weight that has no gradient. And one that lands on 0 must not count as pruned."""
        for state in self.editing_weights():
            weight = state.shard.master
            weight.masked_fill_(weight == 0, NEARLY_ZERO).masked_fill_(self._pruned.pop(0), 0)
