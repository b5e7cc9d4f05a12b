"""The `model` keys."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from pretrain.config.methods import ElasticConfig, SparseAttentionConfig, TapeConfig
from pretrain.config.options import Groups
from pretrain.config.recurrent import RECURRENT_KINDS, ConvConfig, GdnConfig, KdaConfig, Mamba2Config
from pretrain.config.roles import Role, keys_with
from pretrain.config.section import (
    BelowOne,
    Count,
    NonNegative,
    Positive,
    Section,
    Size,
    Text,
    Texts,
    as_list,
)

Width = Annotated[Size, Field(le=2**24)]
RopeBase = Annotated[float, Field(gt=1)]
NormPlacement = Literal["pre", "post", "sandwich"]
NONE = "none"  # the kind of a layer that a block lacks
_NOT_ATTENTION = (*RECURRENT_KINDS, NONE)


def _one_if_alike(kinds: list[str]) -> list[str] | str:
    return kinds if len(set(kinds)) > 1 else kinds[0]


def _of_layer(pattern: Any, layer: int) -> Any:
    """A list repeats over the layers."""
    return pattern[layer % len(pattern)] if isinstance(pattern, list) else pattern


def shortest_pattern(kinds: list[str]) -> list[str] | str:
    """The shortest list that gives these kinds when it repeats over the layers, or else their one kind."""
    size = next(size for size in range(1, len(kinds) + 1) if kinds[size:] == kinds[:-size])
    return _one_if_alike(kinds[:size])


class RopeScaling(Section):
    rope_type: Literal["linear", "llama3", "yarn", "longrope"]
    """The rule that stretches the rotary frequencies. These keys have transformers' names."""
    factor: Annotated[float, Field(ge=1)]
    """How many times longer the context becomes."""
    original_max_position_embeddings: Size | None = None
    """The context length before stretching. All but `linear` need it."""
    low_freq_factor: Positive = 1.0
    """`llama3`: frequencies that turn fewer times than this in the original context are fully stretched."""
    high_freq_factor: Positive = 4.0
    """`llama3`: frequencies that turn more times than this are left alone."""
    beta_slow: Positive = 1.0
    """`yarn`: the counterpart of `low_freq_factor`."""
    beta_fast: Positive = 32.0
    """`yarn`: the counterpart of `high_freq_factor`."""
    attention_factor: Positive | None = None
    """`yarn`, `longrope`: multiplies the rotary features of queries and keys. Default: the paper's."""
    truncate: bool = True
    """`yarn`: round the ends of the band to whole pairs of features."""
    mscale: NonNegative | None = None
    """`yarn`: with the next key, `attention_factor` defaults to m(`mscale`) / m(`mscale_all_dim`), where
    m(x) = 1 + 0.1 x ln(factor)."""
    mscale_all_dim: NonNegative | None = None
    """`yarn`: latent attention also multiplies its default scale by m(`mscale_all_dim`)²."""
    short_factor: list[Positive] | None = None
    """`longrope`: divides each pair's frequency, in a sequence that fits the original context."""
    long_factor: list[Positive] | None = None
    """`longrope`: the same in a longer sequence."""

    def magnitude(self, weight: float = 1.0) -> float:
        """YaRN's correction of attention's temperature."""
        return 1 + 0.1 * weight * math.log(self.factor)

    @model_validator(mode="after")
    def _band_is_not_empty(self) -> Self:
        if self.rope_type == "llama3" and self.low_freq_factor >= self.high_freq_factor:
            raise ValueError(
                f"model.rope_scaling.low_freq_factor={self.low_freq_factor} must be below "
                f"model.rope_scaling.high_freq_factor={self.high_freq_factor}. Llama 3 used 1 and 4."
            )
        if self.rope_type != "linear" and (self.original_max_position_embeddings or 0) < 2:
            raise ValueError(
                f"model.rope_scaling.rope_type={self.rope_type} needs the context length before stretching. "
                "Use model.rope_scaling.original_max_position_embeddings=4096, say."
            )
        return self


class MlaConfig(Section):
    kv_rank: Width = 512
    """`model.attention=mla`: width of the latent that keys and values are made from."""
    query_rank: Width | None = None
    """Width of the queries' latent. Default: they are made straight from the input."""
    value_dim: Width | None = None
    """Width of a head's value. Default: `model.head_dim - model.rope_dim`."""
    norm_eps: Positive = 1e-6
    """Epsilon of the latents' norms."""


class MoeConfig(Section):
    experts: Annotated[Count, Field(le=4096)] = 0
    """Routed experts in a sparse layer. 0 is a dense model."""
    top_k: Size = 2
    """Experts that each token visits."""
    ffn_dim: Width | None = None
    """An expert's hidden width. Default: `model.ffn_dim`."""
    every: Size = 1
    """Every Nth layer is sparse, counting from 1."""
    dense_layers: Count = 0
    """This many first layers stay dense."""
    shared_experts: Count = 0
    """Experts that every token visits, besides the routed ones."""
    shared_ffn_dim: Width | None = None
    """A shared expert's hidden width. Default: a routed one's."""
    shared_gate: bool = False
    """Multiply the shared experts' output by a sigmoid gate, one number for each token, as Qwen3.5 does."""
    latent_dim: Width | None = None
    """The routed experts work at this width, between two projections that they share, as in Nemotron 3 Super.
    The router and the shared experts still read the stream. Default: no projections."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    """Turns the router's logits into scores."""
    normalize: bool = True
    """Scale the chosen experts' scores so that they sum to 1. With `top_k=1` the default is false, since a
    gate that is always 1 gives the router no gradient."""
    gate_scale: Positive = 1.0
    """Multiplies the chosen experts' scores, after `normalize`."""
    groups: Size = 1
    """Equal groups of experts. A token ranks them by the sum of each one's two best scores."""
    top_groups: Size = 1
    """A token chooses its experts within this many groups."""
    router_bias: bool = False
    """Add a learned bias to the router's logits."""
    expert_bias: bool = False
    """Add biases to the experts' projections."""
    capacity: Positive | None = None
    """An expert takes at most this many times its even share of a sequence, earliest tokens first.
    Default: no token is dropped."""
    eval_capacity: Positive | None = None
    """Replaces `capacity` in evaluation. Generation drops no token."""
    balance_loss: Annotated[NonNegative, Role.ONLY_TRAINING_READS | Role.NO_LOGIT] = 0.01
    """Weight of the auxiliary loss that evens out each sequence's load, averaged over sparse layers. With a
    `bias_rate` the default is 0."""
    router_z_loss: Annotated[NonNegative, Role.ONLY_TRAINING_READS | Role.NO_LOGIT] = 0.0
    """Weight of the router's squared log-sum-exp, averaged over sparse layers."""
    bias_rate: NonNegative = 0.0
    """Balancing with no loss: a step moves each expert's routing bias by this. DeepSeek-V3 used 0.001."""
    frozen_bias: bool = False
    """Keep routing biases at `bias_rate=0`, where they do not move. It is set for weights that have some."""

    @property
    def has_routing_bias(self) -> bool:
        return self.experts > 0 and (self.bias_rate > 0 or self.frozen_bias)

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if 0 < self.experts < self.top_k:
            raise ValueError(
                f"model.moe.top_k={self.top_k} is more than model.moe.experts={self.experts}. "
                f"Use model.moe.top_k={self.experts} or fewer, or model.moe.experts={self.top_k} or more."
            )
        size, left_over = divmod(self.experts, self.groups)
        if self.experts and self.groups > 1 and (left_over or size < 2):
            raise ValueError(
                f"model.moe.groups={self.groups} must cut model.moe.experts={self.experts} into equal groups "
                "of two or more. Use model.moe.groups=1 for no groups."
            )
        if self.experts and not self.top_k <= self.top_groups * size <= self.experts:
            raise ValueError(
                f"model.moe.top_groups={self.top_groups} must lie from {-(-self.top_k // size)}, to hold "
                f"model.moe.top_k={self.top_k} experts, to model.moe.groups={self.groups}. "
                f"Use model.moe.top_groups={self.groups}, say."
            )
        return self


class ModelConfig(Section):
    init_from: Annotated[Text | None, Role.NO_LOGIT | Role.INITIALIZATION] = None
    """A checkpoint, transformers folder or hub name. Gives the shape, weights and default tokenizer."""
    init_layers: Annotated[
        Annotated[list[Count], Field(min_length=1, max_length=1024)] | None,
        Role.ONLY_TRAINING_READS | Role.NO_LOGIT | Role.INITIALIZATION,
    ] = None
    """For each layer, the one of `init_from` that it [starts from](methods.md#more-or-fewer-layers). A
    repeated one is a copy that adds nothing at first. Default: all, with any further `layers` on top."""
    dim: Annotated[Width, Role.SIZE] = 128
    """Width of the residual stream."""
    layers: Annotated[Size, Field(le=1024), Role.SIZE] = 4
    """Transformer blocks."""
    heads: Annotated[Width, Role.SIZE] = 4
    """Query heads."""
    kv_heads: Annotated[Width | None, Role.SIZE] = None
    """Key and value heads; must divide `heads`. Default: `heads`."""
    head_dim: Annotated[Width | None, Role.SIZE] = None
    """Width of a head. Default: `dim / heads`."""
    ffn_dim: Annotated[Width, Role.SIZE] = 384
    """Hidden width of the feed-forward layer."""
    activation: Text = "swiglu"
    """With a gate: `swiglu`, `geglu` or `clamped_swiglu`. Without: `relu2`, `gelu` or `gelu_exact`. Or a
    plugin's. `geglu` and `gelu` take the tanh form."""
    attention: Text | Annotated[list[Text], Field(min_length=1), AfterValidator(_one_if_alike)] = "gqa"
    """The kind of sequence mixer: `gqa` (grouped-query attention), `mla` (multi-head latent attention),
    [`gdn`, `kda`, `mamba2`, `conv`](hybrids.md), or a plugin's. A list repeats over the layers. A block with
    `none` has only its feed-forward layer."""
    feed_forward: Text | Annotated[list[Text], Field(min_length=1), AfterValidator(_one_if_alike)] = "mlp"
    """The kind of dense feed-forward layer: `mlp`, or a plugin's. A list repeats over the layers. A block
    with `none` has only its mixer. If the list has `moe`, those layers and no others are sparse."""
    sparse_feed_forward: Text = "moe"
    """The kind of sparse one: `moe`, or a plugin's."""
    block: Text = "pre_norm"
    """The kind of block: `pre_norm`, which the next two keys rearrange, or a plugin's."""
    norm_placement: (
        NormPlacement | Annotated[list[NormPlacement], Field(min_length=1), AfterValidator(_one_if_alike)]
    ) = "pre"
    """With a norm N, a layer f adds f(N(x)) if `pre`, N(f(x)) if `post`, and N(f(N(x))) if `sandwich`. A list
    repeats over the layers."""
    parallel_block: bool = False
    """Attention and the feed-forward layer both read the block's input."""
    norm: Literal["rms", "layer"] = "rms"
    """The norm of the residual stream: `rms` is RMSNorm, and `layer` is LayerNorm with a bias."""
    zero_centered_norm: bool = False
    """Every norm's gain is 1 + w, and w starts at 0."""
    vocab_size: Width | None = None
    """Rows of the embedding. Default: the tokenizer's size; it may be larger."""
    tie_embeddings: bool = False
    """Use the embedding as the output head."""
    scale_embedding: bool = False
    """Multiply the tokens' embeddings by √`dim`."""
    embedding_multiplier: Positive = 1.0
    """Multiplies the tokens' embeddings. This and the next two are Granite's constants."""
    residual_multiplier: Positive = 1.0
    """Multiplies each branch before it joins the residual stream."""
    logit_divisor: Positive = 1.0
    """Divides the output logits."""
    logit_softcap: Positive | None = None
    """With a cap c, each output logit z becomes c tanh(z / c)."""
    qk_norm: bool | Literal["across_heads"] = False
    """RMS-normalise queries and keys: a head at a time if `true`, and all at once if `across_heads`."""
    qkv_bias: bool = False
    """Add a bias to queries, keys and values."""
    output_bias: bool = False
    """Add a bias to attention's output."""
    mlp_bias: bool = False
    """Add biases to the dense feed-forward layers' projections."""
    attention_scale: Positive | None = None
    """Multiplies the dot product of a query and a key. Default: 1 / √`head_dim`."""
    attention_softcap: Positive | None = None
    """Caps attention's logits after the scale, as `logit_softcap` does the output's."""
    attention_sinks: bool = False
    """Each head learns a logit that joins its softmax, with no value."""
    attention_gate: bool = False
    """Multiply the heads' output by the sigmoid of a projection of the input."""
    value_embeddings_every: Count = 0
    """Every Nth layer, counting from 1, adds a gated embedding of its own to its values. 0: none does."""
    residual_scalars: bool = False
    """Before each block, the stream x becomes a·x + b·x₀, with the embedding x₀ and learned a and b."""
    branch_conv: Annotated[Count, Field(le=8)] = 0
    """A branch's output y becomes y + conv(y), by a causal convolution over this many positions. 0: none."""
    norm_eps: Positive = 1e-5
    """The norms' epsilon."""
    init_std: Annotated[Positive, Role.NO_LOGIT | Role.INITIALIZATION] = 0.02
    """Standard deviation of the initial matrices."""
    zero_outputs: Annotated[bool, Role.ONLY_TRAINING_READS | Role.NO_LOGIT | Role.INITIALIZATION] = False
    """Attention's and the feed-forward layers' output matrices start at zero, as does an untied head."""
    base_dim: Annotated[Width | None, Role.MULTIPLIER] = None
    """The width at which the rates were tuned. Rates, initial scales and the logits' multiplier then follow
    `dim` ([scaling.md](scaling.md)). At `dim` equal to it, nothing changes."""
    base_layers: Annotated[Annotated[float, Field(ge=1e-3, le=1024)] | None, Role.MULTIPLIER] = None
    """The depth at which they were tuned. Branches are multiplied by (this / `layers`)^`depth_exponent`."""
    depth_exponent: Annotated[float, Field(ge=0, le=1), Role.MULTIPLIER] = 1.0
    """1 is CompleteP. Below that, the blocks' rates fall with depth to make up the rest."""
    rope_theta: RopeBase = 10000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Stretches RoPE for longer contexts."""
    rope_dim: Width | None = None
    """RoPE turns only this many first features of a head. Default: all."""
    local_rope_theta: RopeBase | None = None
    """Layers with a window take this base and `local_rope_scaling`. Default: they are like the others."""
    local_rope_scaling: RopeScaling | None = None
    """Stretches RoPE in the layers that take `local_rope_theta`."""
    learned_positions: Annotated[Count, Field(le=2**24)] = 0
    """Rows of a table of positions that is added to the embedding. `nope_every=1` turns RoPE off."""
    nope_every: Count = 0
    """Every Nth layer, counting from 1, has no rotary positions. 0: all have them."""
    window: Count | list[Count | None] | None = None
    """Positions that a token sees, its own included. A list repeats over the layers; 0 or null is all."""
    dropout: Annotated[BelowOne, Role.ONLY_TRAINING_READS | Role.NO_LOGIT] = 0.0
    """Dropout on the residual branches."""
    dropout_start: Annotated[Size, Role.ONLY_TRAINING_READS | Role.NO_LOGIT] = 1
    """The first step with dropout."""
    freeze: Annotated[Texts, Role.ONLY_TRAINING_READS | Role.NO_LOGIT] = []
    """Globs of the tensors that are [not trained](runs.md#freezing-tensors), such as
    `[layers.0.*,embedding*]`."""
    hold_zeros: Annotated[bool, Role.NO_LOGIT] = False
    """Weights of the blocks' matrices that are 0 stay 0. A [pruned](pruning.md) checkpoint turns this on."""
    share_layers: bool = False
    """WideNet: all layers use the same attention and feed-forward weights, with norms of their own."""
    mtp: bool = False
    """Multi-token prediction: in training, one more block predicts the token after next."""
    mtp_loss: Annotated[NonNegative, Role.ONLY_TRAINING_READS | Role.NO_LOGIT] = 0.3
    """Weight of that prediction's loss."""
    mla: MlaConfig = MlaConfig()
    gdn: GdnConfig = GdnConfig()
    kda: KdaConfig = KdaConfig()
    mamba2: Mamba2Config = Mamba2Config()
    conv: ConvConfig = ConvConfig()
    moe: MoeConfig = MoeConfig()
    sparse_attention: SparseAttentionConfig = SparseAttentionConfig()
    tape: TapeConfig = TapeConfig()
    elastic: Annotated[ElasticConfig, Role.ONLY_TRAINING_READS | Role.NO_LOGIT] = ElasticConfig()
    options: Groups = {}
    """Keys of the model that plugins add, as `model.options.NAME.KEY`."""

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.heads

    @property
    def rope_size(self) -> int:
        return self.rope_dim or self.head_size

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def expert_width(self) -> int:
        return self.moe.ffn_dim or self.ffn_dim

    @property
    def shared_width(self) -> int:
        """Of all shared experts together, which act as one."""
        return self.moe.shared_experts * (self.moe.shared_ffn_dim or self.expert_width)

    @property
    def routed_dim(self) -> int:
        """Width of a token as it travels to an expert."""
        return self.moe.latent_dim or self.dim

    @property
    def vocabulary(self) -> int:
        assert self.vocab_size, "the tokenizer has not been resolved into this config"
        return self.vocab_size

    @property
    def width_ratio(self) -> float:
        return self.dim / (self.base_dim or self.dim)

    @property
    def embedding_scale(self) -> float:
        return self.embedding_multiplier * (math.sqrt(self.dim) if self.scale_embedding else 1)

    @property
    def logit_scale(self) -> float:
        return self.transfer_logit_scale / self.logit_divisor

    @property
    def branch_scale(self) -> float:
        return self.transfer_branch_scale * self.residual_multiplier

    @property
    def transfer_logit_scale(self) -> float:
        """A tied table that `scale_embedding` multiplies has shrunk by the other half of the power."""
        return self.width_ratio ** (-0.5 if self.tie_embeddings and self.scale_embedding else -1)

    @property
    def transfer_branch_scale(self) -> float:
        return ((self.base_layers or self.layers) / self.layers) ** self.depth_exponent

    def has_value_embedding(self, layer: int) -> bool:
        every = self.value_embeddings_every
        return every > 0 and layer < self.layers and (layer + 1) % every == 0

    def attention_of(self, layer: int) -> str:
        return _of_layer(self.attention, layer)

    def attends(self, layer: int) -> bool:
        """Whether windows and RoPE can bear on the layer's mixer."""
        return self.attention_of(layer) not in _NOT_ATTENTION

    def feed_forward_of(self, layer: int) -> str:
        return _of_layer(self.feed_forward, layer)

    def norm_placement_of(self, layer: int) -> NormPlacement:
        return _of_layer(self.norm_placement, layer)

    @property
    def attention_kinds(self) -> set[str]:
        """Those in use. A list may be longer than the model is deep."""
        return set(as_list(self.attention)[: self.layers + self.mtp])

    def mixer_keys(self, kind: str) -> Any:
        """The group `gdn`, `kda`, `mamba2` or `conv`, with every default filled in."""
        return getattr(self, kind).with_defaults(self.heads, self.head_size, self.norm_eps)

    def window_of(self, layer: int) -> int | None:
        sizes = self.window if isinstance(self.window, list) else [self.window]
        return (sizes[layer % len(sizes)] or None) if sizes else None

    def has_rope(self, layer: int) -> bool:
        return not self.nope_every or (layer + 1) % self.nope_every != 0

    def has_local_rope(self, layer: int) -> bool:
        return bool(self.local_rope_theta and self.window_of(layer))

    def rope_of(self, layer: int) -> tuple[float, RopeScaling | None]:
        if self.local_rope_theta and self.has_local_rope(layer):
            return self.local_rope_theta, self.local_rope_scaling
        return self.rope_theta, self.rope_scaling

    @property
    def lists_sparse_layers(self) -> bool:
        return isinstance(self.feed_forward, list) and "moe" in self.feed_forward

    def is_sparse(self, layer: int) -> bool:
        kind = self.feed_forward_of(layer)
        if not self.moe.experts or kind == NONE:
            return False
        if self.lists_sparse_layers:
            return kind == "moe"
        return layer >= self.moe.dense_layers and (layer + 1) % self.moe.every == 0

    def is_dense(self, layer: int) -> bool:
        return self.feed_forward_of(layer) != NONE and not self.is_sparse(layer)

    @property
    def sparse_layers(self) -> list[int]:
        return [layer for layer in range(self.layers) if self.is_sparse(layer)]

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        if self.head_dim is None and self.dim % self.heads:
            raise ValueError(
                f"model.heads={self.heads} does not divide model.dim={self.dim}. Use model.heads="
                f"{nearest_divisor(self.dim, self.heads)}, or give model.head_dim."
            )
        if self.heads % self.key_heads:
            raise ValueError(
                f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}. "
                f"Use model.kv_heads={nearest_divisor(self.heads, self.key_heads)}."
            )
        if self.head_size % 2 and not self.rope_dim and self.nope_every != 1:
            raise ValueError(
                f"model.head_dim is {self.head_size}, but RoPE turns pairs of features. "
                f"Use model.head_dim={self.head_size + 1}."
            )
        for problem in self._block_problems():
            raise ValueError(problem)
        if self.moe.experts and self.moe.every > self.layers:
            raise ValueError(
                f"model.moe.every={self.moe.every} leaves none of model.layers={self.layers} sparse. "
                f"Use model.moe.every={self.layers} or less."
            )
        if self.moe.experts and not self.sparse_layers:
            raise ValueError(
                f"model.moe.dense_layers={self.moe.dense_layers} leaves none of model.layers={self.layers} "
                "sparse. Use fewer, or model.moe.experts=0."
            )
        for problem in (*self._rope_problems(), *self._mla_problems(), *self._recurrent_problems()):
            raise ValueError(problem)
        return self

    def _block_problems(self) -> Iterator[str]:
        for layer in range(self.layers + self.mtp):
            kinds = {self.attention_of(layer), self.feed_forward_of(layer)}
            if kinds == {NONE}:
                yield (
                    f"model.attention and model.feed_forward are both none in layer {layer}, which leaves it "
                    "empty. Use model.feed_forward=mlp, say."
                )
            if NONE in kinds and self.block != "pre_norm":
                yield (
                    f"model.block={self.block} arranges two layers, so neither model.attention nor "
                    "model.feed_forward can be none. Use model.block=pre_norm."
                )
        if self.lists_sparse_layers and (self.moe.every > 1 or self.moe.dense_layers):
            yield (
                "model.feed_forward already says which layers are sparse. "
                "Use model.moe.every=1 model.moe.dense_layers=0."
            )
        if (
            self.moe.experts
            and not self.sparse_layers
            and (self.lists_sparse_layers or NONE in as_list(self.feed_forward))
        ):
            yield (
                f"model.feed_forward={self.feed_forward} leaves none of model.layers={self.layers} sparse. "
                "Use model.moe.experts=0, or model.feed_forward=mlp."
            )

    def _rope_problems(self) -> Iterator[str]:
        if self.rope_dim and (self.rope_dim % 2 or self.rope_dim > self.head_size):
            yield (
                f"model.rope_dim={self.rope_dim} must be even, and at most model.head_dim={self.head_size}. "
                f"Use model.rope_dim={max(2, min(self.rope_size, self.head_size) // 2 * 2)}."
            )
        if self.local_rope_scaling and not self.local_rope_theta:
            yield f"model.local_rope_scaling needs a base. Use model.local_rope_theta={self.rope_theta}."
        for key in ("rope_scaling", "local_rope_scaling"):
            if (scaling := getattr(self, key)) and scaling.rope_type == "longrope":
                for name in ("short_factor", "long_factor"):
                    if len(getattr(scaling, name) or ()) != self.rope_size // 2:
                        yield f"model.{key}.{name} needs {self.rope_size // 2} numbers, one for each pair."

    def _recurrent_problems(self) -> Iterator[str]:
        for kind, key in ("gdn", "key_heads"), ("mamba2", "groups"):
            keys = self.mixer_keys(kind)
            if kind in self.attention_kinds and keys.heads % (count := getattr(keys, key)):
                yield (
                    f"model.{kind}.{key}={count} does not divide model.{kind}.heads={keys.heads}. "
                    f"Use model.{kind}.{key}={nearest_divisor(keys.heads, count)}."
                )

    def _mla_problems(self) -> Iterator[str]:
        if "mla" not in self.attention_kinds:
            return
        if self.rope_size == self.head_size:
            yield (
                "model.attention=mla makes a part of each key from the latent, without RoPE. "
                f"model.rope_dim must be below model.head_dim={self.head_size}. "
                f"Use model.rope_dim={max(2, self.head_size // 4 * 2)}, say."
            )
        if self.key_heads != self.heads:
            yield f"model.attention=mla makes a key for every head. Use model.kv_heads={self.heads}."
        if (self.mla.value_dim or 0) > self.head_size:
            yield (
                f"model.mla.value_dim={self.mla.value_dim} is wider than a key. "
                f"Use model.mla.value_dim={self.head_size} or less."
            )
        for key in ("qk_norm", "qkv_bias"):
            if getattr(self, key):
                yield f"model.attention=mla has no counterpart of model.{key}. Use model.{key}=false."


SIZE_KEYS = keys_with(Role.SIZE, ModelConfig)


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, int(number**0.5) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def nearest_divisor(number: int, wanted: int) -> int:
    return min(divisors(number), key=lambda divisor: abs(divisor - wanted))
