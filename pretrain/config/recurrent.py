"""The keys of the sequence mixers that keep a state of constant size: docs/hybrids.md."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pretrain.config.section import NonNegative, Positive, Section, Size

Width = Annotated[Size, Field(le=2**24)]
Taps = Annotated[Size, Field(le=16)]


class GdnConfig(Section):
    heads: Width | None = None
    """`model.attention=gdn`: value heads, each with a state of its own. Default: `model.heads`."""
    key_heads: Width | None = None
    """Query and key heads; must divide `heads`. Default: `heads`."""
    key_dim: Width | None = None
    """Width of a query and of a key. Default: `model.head_dim`."""
    value_dim: Width | None = None
    """Width of a value. Default: `key_dim`."""
    conv_size: Taps = 4
    """Positions that the short convolution sees, the token's own included."""
    negative_eigenvalues: bool = False
    """β lies between 0 and 2, in place of 0 and 1, as in OLMo Hybrid."""
    norm_eps: Positive | None = None
    """Epsilon of the output's norm. Default: `model.norm_eps`."""

    def with_defaults(self, heads: int, head_size: int, norm_eps: float) -> Self:
        heads = self.heads or heads
        key_dim = self.key_dim or head_size
        sizes = {
            "heads": heads,
            "key_heads": self.key_heads or heads,
            "key_dim": key_dim,
            "value_dim": self.value_dim or key_dim,
            "norm_eps": self.norm_eps or norm_eps,
        }
        return self.model_copy(update=sizes)


class KdaConfig(Section):
    heads: Width | None = None
    """`model.attention=kda`: heads. Default: `model.heads`."""
    head_dim: Width | None = None
    """Width of a head, and the rank of the decay's and the gate's projections. Default: `model.head_dim`."""
    conv_size: Taps = 4
    """Positions that the short convolution sees, the token's own included."""

    def with_defaults(self, heads: int, head_size: int, norm_eps: float) -> Self:
        return self.model_copy(update={"heads": self.heads or heads, "head_dim": self.head_dim or head_size})


class Mamba2Config(Section):
    heads: Width | None = None
    """`model.attention=mamba2`: heads. Default: twice `model.heads`."""
    head_dim: Width | None = None
    """Width of a head. Default: `model.head_dim`."""
    state_dim: Width | None = None
    """Width of B and C. Default: `head_dim`."""
    groups: Width = 1
    """Groups of heads that share B, C and the output's norm; must divide `heads`."""
    conv_size: Taps = 4
    """Positions that the short convolution sees, the token's own included."""
    conv_bias: bool = True
    """Add a bias to the convolution."""
    bias: bool = False
    """Add biases to the projections."""
    min_step: NonNegative = 0.0
    """The least time step Δ."""
    max_step: Positive | None = None
    """The largest time step. Default: no limit."""

    def with_defaults(self, heads: int, head_size: int, norm_eps: float) -> Self:
        head_dim = self.head_dim or head_size
        sizes = {
            "heads": self.heads or 2 * heads,
            "head_dim": head_dim,
            "state_dim": self.state_dim or head_dim,
        }
        return self.model_copy(update=sizes)

    @model_validator(mode="after")
    def _steps_are_ordered(self) -> Self:
        if self.max_step is not None and self.max_step < self.min_step:
            raise ValueError(
                f"model.mamba2.max_step={self.max_step} is below model.mamba2.min_step={self.min_step}. "
                "Use model.mamba2.max_step=null for no limit."
            )
        return self


class ConvConfig(Section):
    size: Taps = 3
    """`model.attention=conv`: positions that the convolution sees, the token's own included."""
    bias: bool = False
    """Add biases to the convolution and the projections."""

    def with_defaults(self, heads: int, head_size: int, norm_eps: float) -> Self:
        return self


RECURRENT_KINDS = ("gdn", "kda", "mamba2", "conv")  # each is also the name of its group in `model`
