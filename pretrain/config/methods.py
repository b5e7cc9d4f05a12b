"""The keys of the published methods in docs/methods.md. Each is off by default."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pretrain.config.roles import Role
from pretrain.config.section import Count, NonNegative, Section, Size, Text

Probability = Annotated[float, Field(ge=0, le=1)]
UL2_SENTINELS = 32
FIM_TOKENS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")


class TapeConfig(Section):
    entries: Annotated[Count, Field(le=2**20)] = 0
    """AdaTape: vectors in the learned bank that each token reads from after the first block. 0: no tape."""
    reads: Annotated[Size, Field(le=64)] = 10
    """The most reads that a token makes."""
    threshold: Annotated[float, Field(ge=1)] = 2.0
    """A token stops once the largest weights of its reads add up to this."""
    ponder_loss: Annotated[NonNegative, Role.ONLY_TRAINING_READS | Role.NO_LOGIT] = 0.01
    """Weight of the loss that sharpens reads, and so shortens the tape."""

    @property
    def entries_per_read(self) -> int:
        return math.ceil(self.reads / self.threshold)

    @model_validator(mode="after")
    def _bank_lasts(self) -> Self:
        if 0 < self.entries < (needed := self.reads * self.entries_per_read):
            raise ValueError(
                f"model.tape.entries={self.entries} would run out: a token may use {needed}. "
                f"Use model.tape.entries={needed} or more."
            )
        return self


class ElasticConfig(Section):
    depth: Probability = 0.0
    """Share of the steps that bypass some of the last layers, up to half of all."""
    width: Probability = 0.0
    """Share of the steps that route within a random half of the experts."""
    sparsity: Probability = 0.0
    """Share of the steps that route with a smaller `top_k`."""


class SparseAttentionConfig(Section):
    block: Annotated[Count, Field(le=2**24)] = 0
    """MoBA: keys in a block. Each query sees its own block and `top_k` earlier ones, in the layers that have
    no window. 0: dense attention."""
    top_k: Count = 3
    """Earlier blocks that a query sees: those whose mean key has the largest dot product with it."""
    start: Annotated[Size, Role.NO_LOGIT] = 1
    """The first step with sparse attention."""
    until: Annotated[Size | None, Role.NO_LOGIT] = None
    """After this step, attention is dense. Default: never."""

    @model_validator(mode="after")
    def _has_steps(self) -> Self:
        if self.until and self.until < self.start:
            raise ValueError(
                f"model.sparse_attention.until={self.until} comes before model.sparse_attention.start="
                f"{self.start}. Use model.sparse_attention.until={self.start} or more."
            )
        return self


class FimConfig(Section):
    rate: Probability = 0.5
    """`data.transforms=[fim]`: the share of the documents whose middle moves to their end."""
    suffix_first: Probability = 0.5
    """The share of those in which the suffix comes before the prefix."""
    tokens: Annotated[list[Count | Text], Field(min_length=3, max_length=3)] | None = None
    """The sentinels of the prefix, the suffix and the middle, as tokens or ids. Default: the tokenizer's own,
    which `bpe:N` and `bytes` then get."""


class ObjectiveConfig(Section):
    name: Literal["next_token", "ul2", "parity"] = "next_token"
    """What is predicted. `ul2` mixes prefixes and corrupted spans, and adds 32 sentinels to the vocabulary.
    `parity` replaces each sample with a synthetic problem."""
    until: Size | None = None
    """After this step, the objective is `next_token`. Default: never."""

    @property
    def extra_ids(self) -> int:
        return UL2_SENTINELS if self.name == "ul2" else 0
