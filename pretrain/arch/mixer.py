"""The description of a sequence mixer: the layer of a block through which tokens see earlier ones."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from pretrain.arch.layer import LayerSpec, RankSizes
from pretrain.arch.specs import TensorSpec
from pretrain.config import Config


class ContextSizes(NamedTuple):
    """What a mixer's cost under context parallelism depends on, besides the model."""

    tp: int
    ulysses: int  # ranks that trade heads
    ring: int  # groups of those, round which keys and values travel
    positions: int  # of a sequence, on one rank
    forward_passes: int  # 2 under full activation checkpointing
    itemsize: int  # of the compute dtype
    sum_itemsize: int  # of the accumulation dtype


class ContextCost(NamedTuple):
    """Bytes for each of a rank's tokens."""

    ring_saved: float = 0  # for backward
    ring_sent: float = 0  # in all passes
    ulysses_saved: float = 0
    ulysses_traded: float = 0  # in one pass


class MixerSpec(LayerSpec):
    """Attention is one kind. `model.attention` chooses a kind for each layer."""

    name = "attention"  # whatever the kind, since stored tensor names have it
    # Whether its module keeps its past in `inputs.cache`. If not, generation gives it all tokens each time.
    uses_cache: ClassVar[bool] = False
    gathers_over_cp: ClassVar[bool] = False  # among all context ranks, which `plan` counts as a communicator

    def flops_per_token(self, seq_len: int) -> int:
        return super().flops_per_token(seq_len) + self.mixing_flops(seq_len)

    def mixing_flops(self, seq_len: int) -> int:
        """Forward and backward FLOPs for one token that involve no weight, as attention's scores do."""
        return 0

    def causal_flops(self, seq_len: int) -> float:
        """The part of those that is counted as if no causal mask let the kernel skip any."""
        return 0

    def context_cost(self, sizes: ContextSizes) -> ContextCost:
        """For `plan`."""
        return ContextCost()

    def saved_in_fp8(self, matmuls: Sequence[TensorSpec], sizes: RankSizes) -> float | None:
        """The bytes for each token that these fp8 matmuls add to `saved_per_token`. None: as in attention."""
        return None

    def work_space(self, config: Config, device: str, sizes: RankSizes, positions: int) -> float:
        """Bytes for each token that its backward needs beyond those saved, where that is much."""
        return 0
