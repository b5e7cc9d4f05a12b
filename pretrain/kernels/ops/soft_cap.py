"""The soft-cap of logits. Attention and the loss fuse it into their kernels."""

from torch import Tensor

from pretrain.kernels.precision import upcast


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """cap * tanh(x / cap), in at least fp32. With no cap, x as it is."""
    return x if cap is None else cap * (upcast(x) / cap).tanh()


def soft_cap_slope(capped: Tensor, cap: float) -> Tensor:
    """The soft-cap's derivative, from its result. It is 0 where that was masked."""
    return (1 - (capped / cap).square()).clamp_min_(0)
