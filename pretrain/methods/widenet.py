"""WideNet (arXiv 2107.11817): all layers use the same attention and feed-forward weights."""

from collections.abc import Iterator

from pretrain.arch.method import Method
from pretrain.config import Config
from pretrain.registry import METHODS


@METHODS.register("share_layers")
class WideNet(Method):
    name = switch = "share_layers"

    def is_on(self) -> bool:
        return self.model.share_layers

    def weights_layer(self, layer: int, part: str) -> int:
        """The first layer that has such a part."""
        return min(self.model.sparse_layers, default=0) if part == "moe" else 0

    def conflicts(self, config: Config) -> Iterator[str]:
        if len(self.model.attention_kinds) > 1:
            yield "model.share_layers gives all layers one mixer. Use one kind for model.attention."

    def layout_problem(self, config: Config) -> str | None:
        if (pp := config.parallel.pp) > 1:
            return (
                f"parallel.pp={pp} splits the layers, and model.share_layers gives them all the same weights."
            )
        return None
