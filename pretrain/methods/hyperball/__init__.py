"""Hyperball (arXiv 2606.16899): each matrix stays on the sphere of its norm, and moves by `lr` radii."""

import math
from collections.abc import Iterator

from pretrain.arch.method import Method
from pretrain.config import Config
from pretrain.config.conflicts import needs_muon
from pretrain.registry import METHODS


@METHODS.register("hyperball")
class Hyperball(Method):
    name = "hyperball"
    order = 4
    optimizer_hooks = "pretrain.methods.hyperball.hooks:HyperballHooks"
    replaces_weight_decay = True

    def is_on_in(self, config: Config) -> bool:
        return config.optim.hyperball

    def conflicts(self, config: Config) -> Iterator[str]:
        yield from needs_muon(config, "optim.hyperball")
        if config.optim.cautious:
            yield (
                "optim.hyperball replaces weight decay, which optim.cautious changes. "
                "Use optim.hyperball=false or optim.cautious=false."
            )
        if self.model.zero_outputs and not self.model.init_from:
            yield (
                "optim.hyperball keeps each matrix's norm, so those of model.zero_outputs would stay at 0. "
                "Use optim.hyperball=false or model.zero_outputs=false."
            )

    def holds_zero_matrices(self) -> str:
        return "optim.hyperball"

    def update_gain(self, rows: float, columns: float) -> float:
        """A step is as long as the initial weight."""
        return math.sqrt(max(rows, columns) / rows)
