"""The descriptions of the dense feed-forward layer, and of the mixture of experts."""

import math
from typing import Any

from pretrain.arch.activations import activation_of
from pretrain.arch.layer import LayerSpec, RankSizes, Statistic, smaller, under
from pretrain.arch.specs import TensorSpec, tensor
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.registry import FEED_FORWARDS

MOST_SENT = "moe_most_sent"  # a statistic: the most rows that one expert-parallel rank had for another


@FEED_FORWARDS.register("mlp")
class FeedForwardSpec(LayerSpec):
    """Other kinds of feed-forward layer derive from this one."""

    name = "mlp"
    module = "pretrain.model.mlp:FeedForward"

    @property
    def plugin_code(self) -> Any:
        """Within the built-in layer, an activation that is a class may make parameters too."""
        if self.module != FeedForwardSpec.module:
            return super().plugin_code
        function = activation_of(self.model).function
        return function if isinstance(function, type) else None

    @property
    def width(self) -> float:
        """The hidden elements that one token makes."""
        return self.model.ffn_dim

    @property
    def routed_copies(self) -> float:
        """How often a token travels to an expert."""
        return 0

    def tensors(self) -> list[TensorSpec]:
        return self.matrices(self.model.ffn_dim, self.model.mlp_bias)

    def matrices(
        self, width: int, biased: bool = False, latent: int | None = None, **stacked: int
    ) -> list[TensorSpec]:
        """They read and write the stream, or else a latent of the given width."""
        outer = {"latent": latent} if latent else {"dim": self.model.dim}
        inputs = ("gate", "up") if activation_of(self.model).gated else ("up",)
        specs = [tensor(name, "matrix", "gate_up", **stacked, mlp=width, **outer) for name in inputs]
        specs.append(tensor("down", "matrix", None, **stacked, **outer, mlp=width))
        if biased:
            specs += [tensor(f"{name}_bias", "bias", "gate_up_bias", **stacked, mlp=width) for name in inputs]
            specs.append(tensor("down_bias", "bias", None, **stacked, **outer))
        return specs

    def saved_per_token(self, sizes: RankSizes) -> float:
        return (sizes.residual + activation_of(self.model).saved * self.width / sizes.tp) * sizes.itemsize

    def tp_collectives(self, sizes: RankSizes) -> tuple[int, int]:
        """Recomputation stops once it has all that backward needs, which is before a plain last sum."""
        return 5 if sizes.splits_tokens else 4, 2 * (
            sizes.splits_tokens or self.model.norm_placement_of(self.layer) != "pre"
        )

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        return {"model.ffn_dim": smaller(self.model.ffn_dim, 48, tp)}


@FEED_FORWARDS.register("moe")
class MixtureOfExpertsSpec(FeedForwardSpec):
    name = "moe"
    module = "pretrain.model.moe:MixtureOfExperts"

    @property
    def width(self) -> float:
        return self.routed_copies * self.model.expert_width + self.model.shared_width

    @property
    def routed_copies(self) -> float:
        """A capacity below 1 drops choices even where the loads are even."""
        return self.model.moe.top_k * min(self.model.moe.capacity or 1, 1)

    def tensors(self) -> list[TensorSpec]:
        moe = self.model.moe
        width = self.model.expert_width
        if not moe.experts:
            raise UserError(
                "A mixture of experts needs model.moe.experts=8, say. With that, every layer is one."
            )
        specs = [tensor("router", "router", choice=moe.experts, dim=self.model.dim)]
        if moe.has_routing_bias:
            specs += [tensor("balance", "balance", choice=moe.experts)]
        if moe.router_bias:
            specs += [tensor("router_bias", "router", choice=moe.experts)]
        if moe.latent_dim:
            specs += [tensor("to_latent", "matrix", latent=moe.latent_dim, dim=self.model.dim)]
            specs += [tensor("from_latent", "matrix", dim=self.model.dim, latent=moe.latent_dim)]
        specs += under("experts.", self.matrices(width, moe.expert_bias, moe.latent_dim, expert=moe.experts))
        if moe.shared_experts:
            specs += under("shared.", self.matrices(self.model.shared_width, moe.expert_bias))
            if moe.shared_gate:  # it learns as a router does, with one expert to choose
                specs += [tensor("shared_gate", "router", choice=1, dim=self.model.dim)]
        return specs

    def saved_per_token(self, sizes: RankSizes) -> float:
        """Also the gathered tokens, their copies before and after the experts, and the routing."""
        moe = self.model.moe
        dim = self.model.dim
        copies = 2 * self.routed_copies * self.model.routed_dim + (moe.latent_dim or 0)
        gated = dim if moe.shared_experts and moe.shared_gate else 0  # the shared experts' output
        tokens = (copies + gated + dim - sizes.residual) * sizes.itemsize
        routing = (moe.experts + (dim if sizes.itemsize < sizes.sum_itemsize else 0)) * sizes.sum_itemsize
        routing += moe.top_k * (2 * 8 + sizes.sum_itemsize)  # each choice's expert, slot and gate
        hidden = activation_of(self.model).saved * self.model.expert_width / sizes.tp
        routed_row = (2 * self.model.routed_dim + hidden) * sizes.itemsize
        padding = (sizes.expert_padding - 1) * self.routed_copies * routed_row
        saved = super().saved_per_token(sizes) + tokens + routing + padding
        if sizes.fp8_experts:  # both matmuls keep their inputs in one byte
            inputs = self.model.routed_dim + self.model.expert_width / sizes.tp
            saved -= sizes.expert_padding * self.routed_copies * inputs * (sizes.itemsize - 1)
        return saved

    def tp_collectives(self, sizes: RankSizes) -> tuple[int, int]:
        return 4, int(sizes.splits_tokens)

    def statistics(self, config: Config) -> dict[str, Statistic]:
        statistics = {"moe": Statistic(self.model.moe.experts + 3, _routing)}
        if config.parallel.ep > 1:
            statistics[MOST_SENT] = Statistic(1, None, "max")
        return statistics

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        moe = self.model.moe
        least = max(2 * moe.top_k, 2 * ep, moe.groups * max(2, -(-moe.top_k // moe.top_groups)))
        return {
            "model.moe.ffn_dim": smaller(self.model.expert_width, 24, tp),
            "model.moe.shared_ffn_dim": moe.shared_ffn_dim and smaller(moe.shared_ffn_dim, 40, tp),
            "model.moe.latent_dim": moe.latent_dim and min(moe.latent_dim, 16),
            "model.moe.experts": smaller(moe.experts, least, math.lcm(ep, moe.groups)),
        }


def _routing(sums: list[float]) -> dict[str, float]:
    *loads, entropy, dropped, tokens = sums
    if not tokens:  # the layer was bypassed
        return {}
    return {
        "max_load": max(loads) * len(loads) / sum(loads),  # as a multiple of the even share
        "min_load": min(loads) * len(loads) / sum(loads),
        "entropy": entropy / tokens,  # of a token's routing probabilities, in nats
        "dropped": dropped / sum(loads),
    }
