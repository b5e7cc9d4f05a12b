"""`none`: stands for the layer that a block lacks, as some of Nemotron-H's do. It costs nothing."""

from typing import Any

from pretrain.arch.feed_forward import FeedForwardSpec
from pretrain.arch.layer import LayerSpec, RankSizes
from pretrain.arch.mixer import MixerSpec
from pretrain.arch.specs import TensorSpec
from pretrain.config.model import NONE
from pretrain.registry import ATTENTIONS, FEED_FORWARDS


class AbsentSpec(LayerSpec):
    def tensors(self) -> list[TensorSpec]:
        return []

    def tp_collectives(self, sizes: RankSizes) -> tuple[int, int]:
        return 0, 0

    def saved_per_token(self, sizes: RankSizes) -> float:
        return 0

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        return {}


@ATTENTIONS.register(NONE)
class NoMixerSpec(AbsentSpec, MixerSpec):
    pass


@FEED_FORWARDS.register(NONE)
class NoFeedForwardSpec(AbsentSpec, FeedForwardSpec):
    @property
    def width(self) -> float:
        return 0
