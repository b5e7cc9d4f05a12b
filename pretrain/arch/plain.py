"""The descriptions of layers that a plugin wrote in plain PyTorch. What they say is found by running them."""

import functools
import inspect
from typing import Any, ClassVar

from pretrain.arch.attention import AttentionSpec
from pretrain.arch.feed_forward import FeedForwardSpec
from pretrain.arch.layer import LayerSpec, RankSizes, Statistic
from pretrain.arch.mixer import MixerSpec
from pretrain.arch.specs import TensorSpec
from pretrain.config import Config
from pretrain.registry import resolve


class PlainSpec(LayerSpec):
    """Every tensor and context rank runs the module on the same whole sequences, and keeps its own tokens."""

    plain: ClassVar[Any]  # the plugin's class
    module = "pretrain.model.plain:construct"
    wrapper = "pretrain.model.plain:PlainLayer"

    @property
    def plugin_code(self) -> Any:
        return type(self).plain

    @property
    def knows_its_layer(self) -> bool:
        return "layer" in inspect.signature(self.plugin_code).parameters

    def tensors(self) -> list[TensorSpec]:
        return []

    def saved_per_token(self, sizes: RankSizes) -> float:
        elements = resolve("pretrain.model.plain_trial:saved_elements")(self, sizes.seq_len)
        return elements * sizes.itemsize * sizes.cp

    def tp_collectives(self, sizes: RankSizes) -> tuple[int, int]:
        """The input's all-gather, and its adjoint."""
        return (2, 1) if sizes.splits_tokens else (0, 0)

    def repeated_flops(self, sizes: RankSizes) -> int:
        return (sizes.tp * sizes.cp - 1) * self.flops_per_token(sizes.seq_len)

    def runs(self, seq_len: int) -> bool:
        """Whether it takes this model's sizes."""
        try:
            resolve("pretrain.model.plain_trial:statistics")(self, seq_len)
        except Exception:
            return False
        return True

    def statistics(self, config: Config) -> dict[str, Statistic]:
        return resolve("pretrain.model.plain_trial:statistics")(self, config.data.seq_len)


class PlainMixerSpec(PlainSpec, MixerSpec):
    pass


class PlainFeedForwardSpec(PlainSpec, FeedForwardSpec):
    pass


def description_of(choice: Any, base: Any) -> Any:
    """For an `nn.Module` class that was registered with no description. Any other choice stays as it is."""
    if not isinstance(choice, type) or issubclass(choice, LayerSpec):
        return choice
    return _described(choice, base)  # type: ignore[arg-type]


@functools.cache
def _described(choice: Any, base: Any) -> Any:
    ancestors = [f"{kind.__module__}:{kind.__name__}" for kind in choice.__mro__]
    if "torch.nn.modules.module:Module" not in ancestors:
        return choice
    members = {"__module__": choice.__module__}
    # One that derives from a built-in module takes `parts`, and has that module's tensors.
    built_in = AttentionSpec if base is MixerSpec else base
    if built_in.module in ancestors:
        return type(choice.__name__, (built_in,), members | {"module": choice})
    for plain in (PlainMixerSpec, PlainFeedForwardSpec):
        if issubclass(plain, base):
            return type(choice.__name__, (plain,), members | {"plain": choice})
    return choice
