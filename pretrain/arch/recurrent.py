"""The descriptions of the sequence mixers that keep a state of constant size.

Gated DeltaNet, KDA and Mamba-2 are one layer with different gates: projections, a short convolution, a
recurrence (`kernels/ops/recurrence.py`), a gated norm and an output projection.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pretrain.arch.fla import fla_lacks, suits_fla
from pretrain.arch.layer import RankSizes
from pretrain.arch.mixer import ContextCost, ContextSizes, MixerSpec
from pretrain.arch.specs import SPLIT_BY, Shape, TensorSpec, tensor
from pretrain.config import Config
from pretrain.registry import ATTENTIONS

# As in kernels/chunked.py
CHUNK = 64
FEATURE_CHUNK = 16
CHUNKS_IN_BLOCK = 16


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


class ConstantStateSpec(MixerSpec):
    uses_cache = True
    gathers_over_cp = True

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        """With no attention layer to shrink them, attention's keys must still suit the smaller model."""
        if any(map(self.model.attends, range(self.model.layers))):
            return {}
        rotary = ("rope_dim", "rope_scaling", "local_rope_scaling")
        return {"model.head_dim": 2} | {f"model.{key}": None for key in rotary}


class RecurrentSpec(ConstantStateSpec):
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

    @property
    def decays_per_head(self) -> int:
        return self.sizes.key_dim if self.rule == "kda" else 1

    def decay_tensors(self) -> list[TensorSpec]:
        heads = self.sizes.heads
        return [
            replace(tensor("a_log", "decay", heads=heads), initial=initial_a_log),
            replace(tensor("dt_bias", "decay", heads=heads * self.decays_per_head), initial=initial_dt_bias),
        ]

    def mixing_flops(self, seq_len: int) -> int:
        """Of the plain recurrence: a write and a read of the state, and the delta rule's second read."""
        sizes = self.sizes
        return 6 * (2 if self.rule == "mamba2" else 3) * sizes.values * sizes.key_dim

    def saved_by_heads(self, sizes: RankSizes) -> float:
        """The input, the projections, the convolution's output, and the recurrence's around its norm."""
        own = self.sizes.on_rank(sizes.tp)
        elements = sizes.residual + 2 * own.channels + 3 * own.values
        gates = 3 * own.heads * self.decays_per_head + own.heads  # the decay at each of its steps, and β
        return elements * sizes.itemsize + gates * sizes.sum_itemsize

    def saved_in_fp8(self, matmuls: Sequence[TensorSpec], sizes: RankSizes) -> float:
        """A thin projection stays in bf16, and so still keeps the layer's input."""
        change = 0.0
        for spec in matmuls:
            is_gathered = sizes.splits_tokens and spec.axes[0] in SPLIT_BY  # then it is kept as it came
            if spec.writes_the_stream:
                change -= self.sizes.on_rank(sizes.tp).values
            elif not is_gathered:
                change += sizes.residual if spec.axes[1] == "dim" else -spec.shape[1]
        return change

    def tp_collectives(self, sizes: RankSizes) -> tuple[float, float]:
        """Also the outputs of the thin projections, and KDA's low-rank inputs."""
        once, again = super().tp_collectives(sizes)
        thin = sum(spec.shape[0] for spec in self.tensors() if spec.kind == "gate") / self.model.dim
        low_rank = 2 * self.sizes.key_dim / self.model.dim * (self.rule == "kda")
        if not sizes.splits_tokens:
            return once, again
        return once + 2 * thin + 3 * low_rank, again + thin + low_rank

    def work_space(self, config: Config, device: str, sizes: RankSizes, positions: int) -> float:
        """Of the recurrence's backward. The counts of temporaries are fitted to torch's allocator."""
        own = self.sizes.on_rank(sizes.tp)
        gradients = own.channels * sizes.itemsize
        if device == "cpu":
            return gradients
        key_dim = own.key_dim
        value_dim = own.value_dim
        if config.parallel.cp > 1 and self.rule != "mamba2":
            value_dim += key_dim
        state = key_dim * value_dim
        fits = sizes.itemsize == 2 and suits_fla(key_dim, value_dim)
        if fits and not config.train.deterministic and not fla_lacks():
            of_keys = (13 if self.rule == "kda" else 4) * key_dim
            of_values = 2 * value_dim + 4.5 * own.value_dim
            return own.heads * (2 * state / CHUNK + of_keys + of_values) * sizes.itemsize
        chunk = FEATURE_CHUNK if self.rule == "kda" else CHUNK
        of_head = 3 * state / chunk + 10 * key_dim + 4 * value_dim + chunk * (3 * self.decays_per_head + 2)
        in_block = min(1, CHUNKS_IN_BLOCK * chunk / positions * (2 if config.parallel.cp > 1 else 1))
        return gradients + in_block * own.heads * of_head * sizes.sum_itemsize

    def context_cost(self, sizes: ContextSizes) -> ContextCost:
        """See `parallel/recurrent.py`. A rank gathers the states of all chunks, and folds them."""
        own = self.sizes.on_rank(sizes.tp)
        ranks = sizes.ring * sizes.ulysses
        state = own.values * own.key_dim
        if self.rule == "mamba2":
            gathered = state
            saved = own.channels + own.keys + own.values
        else:
            gathered = state + own.heads * own.key_dim**2  # with its transition
            saved = own.channels * (self.rule == "gdn") + own.values + 2 * own.heads * own.key_dim
        of_row = 2 * gathered * sizes.sum_itemsize + 2 * (own.conv_size - 1) * own.channels * sizes.itemsize
        folded = 2 * ranks * (gathered + state) * sizes.sum_itemsize
        return ContextCost(
            ring_saved=saved * sizes.itemsize + folded / sizes.positions,
            ring_sent=(sizes.forward_passes + 1) * (ranks - 1) * of_row / sizes.positions,
        )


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

    def saved_per_token(self, sizes: RankSizes) -> float:
        return self.saved_by_heads(sizes)

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        sizes = self.sizes
        return super().shrunk(tp, ep) | {
            "model.gdn.key_dim": min(sizes.key_dim, 8),
            "model.gdn.value_dim": min(sizes.value_dim, 12),
        }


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
            *self.decay_tensors(),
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

    def saved_per_token(self, sizes: RankSizes) -> float:
        low_rank = 2 * self.sizes.key_dim * sizes.residual / self.model.dim
        return self.saved_by_heads(sizes) + low_rank * sizes.itemsize

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        return super().shrunk(tp, ep) | {"model.kda.head_dim": min(self.sizes.key_dim, 8)}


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

    def saved_per_token(self, sizes: RankSizes) -> float:
        """Where a group lies on several ranks, its gate and its norm are not fused."""
        own = self.sizes.on_rank(sizes.tp)
        is_split = own.heads * self.sizes.key_heads != own.key_heads * self.sizes.heads
        return self.saved_by_heads(sizes) + 3 * own.values * is_split * sizes.itemsize

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        sizes = self.sizes
        return super().shrunk(tp, ep) | {
            "model.mamba2.head_dim": min(sizes.value_dim, 8),
            "model.mamba2.state_dim": min(sizes.key_dim, 12),
        }


@ATTENTIONS.register("conv")
class GatedConvSpec(ConstantStateSpec):
    """LFM2's layer (arXiv 2511.23404): output(gate * conv(key * value)). Its paper has C, B and x."""

    module = "pretrain.model.recurrent:GatedConv"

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
