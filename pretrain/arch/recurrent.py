"""The descriptions of the sequence mixers that keep a state of constant size.

Gated DeltaNet, KDA and Mamba-2 are one layer with different gates: projections, a short convolution, a
recurrence (`kernels/ops/recurrence.py`), a gated norm and an output projection.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pretrain.arch.layer import RankSizes
from pretrain.arch.mixer import ContextCost, ContextSizes, MixerSpec
from pretrain.arch.specs import Shape, TensorSpec, tensor
from pretrain.registry import ATTENTIONS


def initial_taps(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """As torch's Conv1d."""
    return random.uniform(-1, 1, shape) / math.sqrt(shape[-1])


def initial_a_log(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """As Mamba-2. Near a rate of 0, its logarithm would get no gradient."""
    return np.log(random.uniform(1, 16, shape))


def initial_dt_bias(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Its softplus is log-uniform from 0.001 to 0.1, so heads remember from one to a thousand tokens."""
    step = np.exp(random.uniform(math.log(0.001), math.log(0.1), shape))
    return step + np.log(-np.expm1(-step))


def conv_tensors(name: str, size: int, bias: bool = False, **channels: int) -> list[TensorSpec]:
    """A short convolution's taps [channels, size], of which the last meets the current token."""
    taps = replace(tensor(name, "conv", None, **channels, entry=size), initial=initial_taps)
    return [taps, *([tensor(f"{name}_bias", "bias", None, **channels)] if bias else [])]


def linear_tensors(
    name: str, joined: str | None = None, bias: bool = False, kind: Any = "matrix", **axes: int
) -> list[TensorSpec]:
    outputs = dict([next(iter(axes.items()))])
    biases = [tensor(f"{name}_bias", "bias", joined and f"{joined}_bias", **outputs)] if bias else []
    return [tensor(name, kind, joined, **axes), *biases]


def in_heads(heads: int, specs: list[TensorSpec]) -> list[TensorSpec]:
    return [replace(spec, heads=heads) for spec in specs]


class HeadSizes(NamedTuple):
    heads: int  # of values; each has a state of key_dim × value_dim
    key_heads: int
    key_dim: int
    value_dim: int
    conv_size: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.keys + self.values

    def on_rank(self, tp: int) -> "HeadSizes":
        """Where `tp` does not divide a count of heads, neighbouring ranks compute the same ones."""
        return self._replace(
            heads=self.heads // math.gcd(tp, self.heads),
            key_heads=self.key_heads // math.gcd(tp, self.key_heads),
        )


class RecurrentSpec(MixerSpec):
    uses_cache = True
    rule: ClassVar[str]  # of the recurrence, and the name of its group of keys

    @cached_property
    def keys(self) -> Any:
        """Its group of the config, with every default filled in."""
        return self.model.mixer_keys(self.rule)

    @property
    def sizes(self) -> HeadSizes:
        raise NotImplementedError

    def qkv_tensors(
        self, key_axis: str = "heads", bias: bool = False, conv_bias: bool = False
    ) -> list[TensorSpec]:
        """The projections that the convolution follows, with their taps."""
        sizes = self.sizes
        keys = {key_axis: sizes.keys}
        specs = []
        for name, heads, rows in (
            ("query", sizes.key_heads, keys),
            ("key", sizes.key_heads, keys),
            ("value", sizes.heads, {"heads": sizes.values}),
        ):
            specs += in_heads(heads, linear_tensors(name, "inputs", bias, **rows, dim=self.model.dim))
            specs += in_heads(heads, conv_tensors(f"{name}_conv", sizes.conv_size, conv_bias, **rows))
        return specs

    def decay_tensors(self, per_head: int = 1) -> list[TensorSpec]:
        heads = self.sizes.heads
        return [
            replace(tensor("a_log", "decay", heads=heads), initial=initial_a_log),
            replace(tensor("dt_bias", "decay", heads=heads * per_head), initial=initial_dt_bias),
        ]

    def mixing_flops(self, seq_len: int) -> int:
        """Of the plain recurrence: a write and a read of the state, and the delta rule's second read."""
        sizes = self.sizes
        return 6 * (2 if self.rule == "mamba2" else 3) * sizes.values * sizes.key_dim

    def saved_per_token(self, sizes: RankSizes) -> float:
        """The projections, the convolution's output, and the recurrence's before and after its norm."""
        own = self.sizes.on_rank(sizes.tp)
        elements = sizes.residual + 2 * own.channels + 3 * own.values
        return elements * sizes.itemsize + 4 * own.heads * sizes.sum_itemsize

    def context_cost(self, sizes: ContextSizes) -> ContextCost:
        return ContextCost()


@ATTENTIONS.register("gdn")
class GatedDeltaNetSpec(RecurrentSpec):
    """Gated DeltaNet (arXiv 2412.06464), as in Qwen3.5 and OLMo Hybrid."""

    module = "pretrain.model.recurrent:GatedDeltaNet"
    rule = "gdn"

    @property
    def sizes(self) -> HeadSizes:
        keys = self.keys
        return HeadSizes(keys.heads, keys.key_heads, keys.key_dim, keys.value_dim, keys.conv_size)

    def tensors(self) -> list[TensorSpec]:
        dim = self.model.dim
        sizes = self.sizes
        by_head = [
            tensor("gate", "matrix", "inputs", heads=sizes.values, dim=dim),
            *self.decay_tensors(),
            tensor("output", "matrix", dim=dim, heads=sizes.values),
        ]
        return [
            *self.qkv_tensors(),
            *in_heads(sizes.heads, by_head),
            tensor("decay", "gate", "gates", out=sizes.heads, dim=dim),
            tensor("beta", "gate", "gates", out=sizes.heads, dim=dim),
            tensor("output_norm", "norm", head_dim=sizes.value_dim),
        ]

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        sizes = self.sizes
        return {"model.gdn.key_dim": min(sizes.key_dim, 8), "model.gdn.value_dim": min(sizes.value_dim, 12)}


@ATTENTIONS.register("kda")
class KimiDeltaAttentionSpec(RecurrentSpec):
    """Kimi Linear's layer (arXiv 2510.26692): Gated DeltaNet with a decay for each feature of a key."""

    module = "pretrain.model.recurrent:KimiDeltaAttention"
    rule = "kda"

    @property
    def sizes(self) -> HeadSizes:
        keys = self.keys
        return HeadSizes(keys.heads, keys.heads, keys.head_dim, keys.head_dim, keys.conv_size)

    def tensors(self) -> list[TensorSpec]:
        dim = self.model.dim
        sizes = self.sizes
        rank = sizes.key_dim
        by_head = [
            tensor("decay", "matrix", heads=sizes.keys, head_dim=rank),
            tensor("gate", "matrix", heads=sizes.values, head_dim=rank),
            *self.decay_tensors(per_head=sizes.key_dim),
            tensor("output", "matrix", dim=dim, heads=sizes.values),
        ]
        return [
            *self.qkv_tensors(),
            *in_heads(sizes.heads, by_head),
            tensor("decay_down", "matrix", "down", head_dim=rank, dim=dim),
            tensor("gate_down", "matrix", "down", head_dim=rank, dim=dim),
            tensor("beta", "gate", out=sizes.heads, dim=dim),
            tensor("output_norm", "norm", head_dim=sizes.value_dim),
        ]

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        return {"model.kda.head_dim": min(self.sizes.key_dim, 8)}


@ATTENTIONS.register("mamba2")
class Mamba2Spec(RecurrentSpec):
    """Mamba-2 (arXiv 2405.21060), as in Nemotron-H and Granite 4. C is the query, B the key, x the value."""

    module = "pretrain.model.recurrent:Mamba2"
    rule = "mamba2"

    @property
    def sizes(self) -> HeadSizes:
        keys = self.keys
        return HeadSizes(keys.heads, keys.groups, keys.state_dim, keys.head_dim, keys.conv_size)

    def tensors(self) -> list[TensorSpec]:
        dim = self.model.dim
        sizes = self.sizes
        bias = self.keys.bias
        by_head = [
            *linear_tensors("gate", "inputs", bias, heads=sizes.values, dim=dim),
            *self.decay_tensors(),
            replace(tensor("skip", "bias", heads=sizes.heads), initial=1.0),
            tensor("output_norm", "norm", heads=sizes.values),
            *linear_tensors("output", None, bias, dim=dim, heads=sizes.values),
        ]
        return [
            *self.qkv_tensors("groups", bias, self.keys.conv_bias),
            *in_heads(sizes.heads, by_head),
            *linear_tensors("decay", None, bias, "gate", out=sizes.heads, dim=dim),
        ]

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        sizes = self.sizes
        return {
            "model.mamba2.head_dim": min(sizes.value_dim, 8),
            "model.mamba2.state_dim": min(sizes.key_dim, 12),
        }


@ATTENTIONS.register("conv")
class GatedConvSpec(MixerSpec):
    """LFM2's layer (arXiv 2511.23404): output(gate * conv(key * value)). Its paper has C, B and x."""

    module = "pretrain.model.recurrent:GatedConv"
    uses_cache = True

    def tensors(self) -> list[TensorSpec]:
        dim = self.model.dim
        conv = self.model.conv
        specs = []
        for name in ("key", "gate", "value"):
            specs += linear_tensors(name, "inputs", conv.bias, mlp=dim, dim=dim)
        specs += conv_tensors("conv", conv.size, conv.bias, mlp=dim)
        return specs + linear_tensors("output", None, conv.bias, dim=dim, mlp=dim)

    def saved_per_token(self, sizes: RankSizes) -> float:
        """The three projections, the convolution's input and output, and the gated output."""
        return (sizes.residual + 6 * self.model.dim / sizes.tp) * sizes.itemsize
