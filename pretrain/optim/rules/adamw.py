"""AdamW, in one pass over memory."""

from pretrain.kernels.ops import updates
from pretrain.optim.rules.base import Rates, ShardState, UpdateRule


class AdamW(UpdateRule):
    def slots_in_prepare(self, state: ShardState) -> tuple[str, ...]:
        return ()

    def prepare(self, state: ShardState, rates: Rates) -> None:
        """The kernel clips."""

    def step(self, state: ShardState, rates: Rates) -> None:
        shard = state.shard
        optim = self.config.optim
        tensors = shard.master, shard.gradient, state.slots["mean"], state.slots["variance"]
        constants = state.lr_scale, optim.betas[0], optim.betas[1], state.eps, state.weight_decay
        updates.adamw_(*tensors, rates.packed, *constants, shard.bf16_copy)
