"""Over-smoothing (Bamboo, arXiv 2205.10505): how alike a sequence's tokens have become after each block."""

from pretrain.arch.layer import Statistic, means
from pretrain.arch.method import Method
from pretrain.config import Config
from pretrain.registry import METHODS


@METHODS.register("smoothing")
class Smoothing(Method):
    name = "smoothing"
    order = 9  # it measures what all others have made of a block
    wrapper = "pretrain.methods.smoothing.module:SmoothingMeter"
    reduces_over_sequences = True

    def is_on_in(self, config: Config) -> bool:
        return config.log.smoothing

    def statistics(self, layer: int) -> dict[str, Statistic]:
        return {"smoothing": Statistic(3, means("cosine", "spread"))} if self.wraps(layer) else {}
