"""The description of a block: its sequence mixer, its feed-forward layer, and the norms around them."""

from dataclasses import replace
from typing import Any

import numpy as np

from pretrain.arch import attention, recurrent  # noqa: F401  (they register their kinds)
from pretrain.arch.absent import AbsentSpec
from pretrain.arch.feed_forward import FeedForwardSpec
from pretrain.arch.layer import LayerSpec, RankSizes, Statistic, stream_norm
from pretrain.arch.mixer import MixerSpec
from pretrain.arch.plain import description_of
from pretrain.arch.specs import TensorSpec
from pretrain.config import Config
from pretrain.config.model import ModelConfig
from pretrain.errors import UserError
from pretrain.registry import BLOCKS, CHOICES

NORMS = {"pre": ("norm",), "post": ("post_norm",), "sandwich": ("norm", "post_norm")}
BRANCH_CONV_RATE = 3.0  # times `optim.lr`. At 10, short runs gain more, but long ones end higher


def chosen(model: ModelConfig, key: str, base: type[LayerSpec], layer: int) -> Any:
    """The description that a key such as `attention` chooses."""
    by_layer = {"attention": model.attention_of, "feed_forward": model.feed_forward_of}
    name = by_layer[key](layer) if key in by_layer else getattr(model, key)
    kind = description_of(CHOICES[f"model.{key}"].find(f"model.{key}", name), base)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        module = "pretrain.Block" if key == "block" else "torch.nn.Module"
        raise UserError(f"model.{key}={name} must derive from pretrain.{base.__name__}, or from {module}.")
    return kind(model, layer)


@BLOCKS.register("pre_norm")
class BlockSpec(LayerSpec):
    """Other kinds of block derive from this one. `tensors` gives the block's own, not its layers'."""

    module = "pretrain.model.block:Block"
    branches = 2  # additions to the residual stream, each with a dropout mask of its own

    def __init__(self, model: ModelConfig, layer: int) -> None:
        super().__init__(model, layer)
        key = "sparse_feed_forward" if model.is_sparse(layer) else "feed_forward"
        self.attention: MixerSpec = chosen(model, "attention", MixerSpec, layer)
        self.feed_forward: FeedForwardSpec = chosen(model, key, FeedForwardSpec, layer)
        both = {"attention": self.attention, "mlp": self.feed_forward}  # by what leads their norms' names
        self.present = {name: part for name, part in both.items() if not isinstance(part, AbsentSpec)}
        self.layers = tuple(self.present.values())

    def tensors(self) -> list[TensorSpec]:
        norms = NORMS[self.model.norm_placement_of(self.layer)]
        names = [f"{layer}_{norm}" for layer in self.present for norm in norms]
        return [spec for name in names for spec in stream_norm(self.model, name)] + self._branch_convs()

    def _branch_convs(self) -> list[TensorSpec]:
        """Their taps start at zero, so the model starts as the one without them."""
        size = self.model.branch_conv
        return [
            replace(taps, initial=lambda random, shape: np.zeros(shape), lr_scale=BRANCH_CONV_RATE)
            for layer in (self.present if size else ())
            for taps in recurrent.conv_tensors(f"{layer}_conv", size, dim=self.model.dim)
        ]

    def flops_per_token(self, seq_len: int) -> int:
        return super().flops_per_token(seq_len) + sum(layer.flops_per_token(seq_len) for layer in self.layers)

    def saved_per_token(self, sizes: RankSizes) -> float:
        """Its norms' and convolutions' inputs. Its layers answer for themselves."""
        shares_an_input = self.model.parallel_block and len(self.layers) == 2
        inputs = sum(spec.kind == "norm" for spec in self.tensors()) - shares_an_input
        return (inputs * sizes.residual + len(self._branch_convs()) * self.model.dim) * sizes.itemsize

    def tp_collectives(self, sizes: RankSizes) -> tuple[float, float]:
        """Its convolutions gather their inputs. Its layers answer for themselves."""
        gathers = len(self._branch_convs()) * sizes.splits_tokens
        return 2 * gathers, gathers

    def statistics(self, config: Config) -> dict[str, Statistic]:
        return self.attention.statistics(config) | self.feed_forward.statistics(config)

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        return self.attention.shrunk(tp, ep) | self.feed_forward.shrunk(tp, ep)
