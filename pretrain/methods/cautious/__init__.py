"""Cautious weight decay (arXiv 2510.12402): decay only the weights that the update shrinks anyway."""

from collections.abc import Iterator

from pretrain.arch.method import Method
from pretrain.config import Config
from pretrain.config.conflicts import needs_muon
from pretrain.registry import METHODS


@METHODS.register("cautious")
class CautiousDecay(Method):
    name = "cautious"
    order = 3
    optimizer_hooks = "pretrain.methods.cautious.hooks:CautiousDecayHooks"
    replaces_weight_decay = True

    def is_on_in(self, config: Config) -> bool:
        return config.optim.cautious

    def conflicts(self, config: Config) -> Iterator[str]:
        return needs_muon(config, "optim.cautious")
