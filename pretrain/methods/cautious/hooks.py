"""Adds the decay to Muon's update, where the two agree in sign."""

from pretrain.optim.hooks import OptimizerHooks
from pretrain.optim.rules.muon import muon_scale


class CautiousDecayHooks(OptimizerHooks):
    def edit_updates(self) -> None:
        for state in self.reading_weights():
            weight = state.shard.master
            update = state.shard.gradient
            rate = state.weight_decay / muon_scale(state.shard.spec, self.config)
            update.addcmul_(weight, update * weight >= 0, value=rate)
