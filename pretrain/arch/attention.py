"""The descriptions of grouped-query attention, and of multi-head latent attention."""

import math
from functools import cached_property
from typing import Any

from pretrain.arch.layer import RankSizes, gain
from pretrain.arch.method import methods_of
from pretrain.arch.mixer import ContextCost, ContextSizes, MixerSpec
from pretrain.arch.specs import TensorSpec, tensor
from pretrain.registry import ATTENTIONS

VALUE_GATE_FEATURES = 12  # the first of the input


@ATTENTIONS.register("gqa")
class AttentionSpec(MixerSpec):
    """Other kinds of attention derive from this one."""

    module = "pretrain.model.attention:Attention"

    @property
    def window(self) -> int | None:
        return self.model.window_of(self.layer)

    @cached_property
    def sparsity(self) -> tuple[int, int] | None:
        """The block and top_k, where a method makes it block-sparse."""
        return next(
            filter(None, (method.attention_blocks(self.layer) for method in methods_of(self.model))), None
        )

    def keys_seen(self, seq_len: int) -> int:
        """By the last query."""
        if self.sparsity:
            block, top_k = self.sparsity
            return min(seq_len, (top_k + 1) * block)
        return min(seq_len, self.window or seq_len)

    @property
    def value_size(self) -> int:
        return self.model.head_size

    @property
    def scale(self) -> float | None:
        """None is the kernels' own, 1 / √(head size)."""
        return self.model.attention_scale

    def tensors(self) -> list[TensorSpec]:
        model = self.model
        specs = self.input_tensors()
        rows = model.heads * self.value_size
        if model.has_value_embedding(self.layer):
            width = model.key_heads * self.value_size
            features = min(VALUE_GATE_FEATURES, model.dim)
            specs.append(tensor("value_embedding", "embedding", token=model.vocabulary, kv_heads=width))
            specs.append(tensor("value_gate", "scalar", kv_heads=model.key_heads, entry=features))
        if model.attention_sinks:
            specs += [tensor("sinks", "bias", heads=model.heads)]
        if model.attention_gate:
            specs += [tensor("gate", "matrix", heads=rows, dim=model.dim)]
        specs.append(tensor("output", "matrix", dim=model.dim, heads=rows))
        return specs + ([tensor("output_bias", "bias", dim=model.dim)] if model.output_bias else [])

    def input_tensors(self) -> list[TensorSpec]:
        """Those that make the queries, keys and values."""
        model = self.model
        specs = []
        queries = {"heads": model.heads * model.head_size}
        keys = {"kv_heads": model.key_heads * model.head_size}
        for name, rows in (("query", queries), ("key", keys), ("value", keys)):
            specs.append(tensor(name, "matrix", "qkv", **rows, dim=model.dim))
            if model.qkv_bias:
                specs.append(tensor(f"{name}_bias", "bias", "qkv_bias", **rows))
        if model.qk_norm == "across_heads":
            specs += [gain(model, "query_norm", **queries), gain(model, "key_norm", **keys)]
        elif model.qk_norm:
            specs += [gain(model, name, head_dim=model.head_size) for name in ("query_norm", "key_norm")]
        return specs

    def mixing_flops(self, seq_len: int) -> int:
        """PaLM counts every key in the context, also those that causality hides.

        Sparse attention also scores each block's mean key, which has no backward.
        """
        model = self.model
        (block, top_k) = self.sparsity or (1, 0)
        choosing = 2 * model.head_size * (seq_len // block) if top_k else 0
        return model.heads * (6 * (model.head_size + self.value_size) * self.keys_seen(seq_len) + choosing)

    def causal_flops(self, seq_len: int) -> float:
        return self.mixing_flops(seq_len) * self.keys_seen(seq_len) / seq_len

    def context_cost(self, sizes: ContextSizes) -> ContextCost:
        head_size = self.model.head_size
        heads = self.model.heads // sizes.tp
        key_heads = self.key_size(sizes.tp) // head_size
        copies = sizes.ulysses // math.gcd(sizes.ulysses, key_heads)  # of each KV head, if they are too few
        cost = ContextCost()
        if sizes.ulysses > 1:
            key_and_value = head_size + self.value_size
            cost = cost._replace(
                ulysses_saved=(heads * self.value_size + (copies - 1) * key_heads * key_and_value)
                * sizes.itemsize,
                ulysses_traded=(heads + copies * key_heads) * key_and_value * sizes.itemsize,
            )
        if sizes.ring > 1:
            # The ring keeps the padding of narrow values, and all the keys that sparse attention gathered.
            narrow = self.value_size / head_size
            kept_copies = (2 - narrow) * (narrow < 1) + 2 * (sizes.ring - 1) * bool(self.sparsity)
            cost = cost._replace(
                ring_saved=kept_copies * self.key_size(sizes.tp) * sizes.itemsize,
                ring_sent=2 * copies * self.key_size(sizes.tp) * self._ring_bytes_per_element(sizes),
            )
        return cost

    def _ring_bytes_per_element(self, sizes: ContextSizes) -> float:
        """Sent for each element of a key or a value, in all passes."""
        passes = sizes.forward_passes + 1
        positions = sizes.positions * sizes.ulysses
        if self.window and self.window < sizes.ring * positions:  # only a halo before each of two chunks
            halos = (1 - 1 / sizes.ring) * min(2 * (self.window - 1) / positions, sizes.ring)
            return halos * passes * sizes.itemsize
        gradients = 0 if self.sparsity else sizes.ring * sizes.sum_itemsize  # they follow the ring
        return passes * (sizes.ring - 1) * sizes.itemsize + gradients

    def key_size(self, tp: int) -> int:
        """A token's keys on one rank, in elements. On the ring, its values take as many."""
        return self.model.key_heads // math.gcd(tp, self.model.key_heads) * self.model.head_size

    def saved_per_token(self, sizes: RankSizes) -> float:
        model = self.model
        heads = self.model.heads // sizes.tp
        both = heads * model.head_size + self.key_size(sizes.tp)  # queries and keys
        projected = both * (1 + bool(model.qk_norm) + self.value_size / model.head_size)
        gated = 2 * heads * self.value_size * model.attention_gate  # the gate, and the product
        projected += self.key_size(sizes.tp) * model.has_value_embedding(self.layer)  # the sum
        chosen = 4 * heads * (self.sparsity[1] + 1) if self.sparsity else 0  # int32
        return (sizes.residual + projected + gated) * sizes.itemsize + heads * sizes.sum_itemsize + chosen

    def tp_collectives(self, sizes: RankSizes) -> tuple[float, float]:
        """The gate gathers the input for itself."""
        (once, again) = super().tp_collectives(sizes)
        gathers = self.model.attention_gate and sizes.splits_tokens
        return once + 3 * gathers, again + gathers

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        model = self.model
        size = min(self.model.head_size, 16)
        if any(
            scaling and scaling.rope_type == "longrope"
            for scaling in (model.rope_scaling, model.local_rope_scaling)
        ):
            return {}  # its lists hold a number for each pair of features
        rotary = model.rope_dim and max(2, model.rope_dim * size // model.head_size // 2 * 2)
        return {"model.head_dim": size, "model.rope_dim": rotary}


@ATTENTIONS.register("mla")
class LatentAttentionSpec(AttentionSpec):
    """DeepSeek-V2 (arXiv 2405.04434). A head's rotary features come first, and all keys share theirs."""

    module = "pretrain.model.attention:LatentAttention"

    @property
    def value_size(self) -> int:
        return self.model.mla.value_dim or self.model.head_size - self.model.rope_size

    @property
    def scale(self) -> float | None:
        model = self.model
        (_, scaling) = self.model.rope_of(self.layer)
        if model.attention_scale or not (scaling and scaling.mscale_all_dim):
            return model.attention_scale
        return scaling.magnitude(scaling.mscale_all_dim) ** 2 / math.sqrt(model.head_size)

    def input_tensors(self) -> list[TensorSpec]:
        model = self.model
        heads = self.model.heads
        rank = self.model.mla.kv_rank
        if query_rank := model.mla.query_rank:
            queries = [
                tensor("query_down", "matrix", latent=query_rank, dim=model.dim),
                gain(model, "query_norm", latent=query_rank),
                tensor("query", "matrix", heads=heads * model.head_size, latent=query_rank),
            ]
        else:
            queries = [tensor("query", "matrix", heads=heads * model.head_size, dim=model.dim)]
        return [
            *queries,
            tensor("kv_down", "matrix", latent=rank + model.rope_size, dim=model.dim),
            gain(model, "kv_norm", latent=rank),
            tensor("key", "matrix", "kv", heads=heads * (model.head_size - model.rope_size), latent=rank),
            tensor("value", "matrix", "kv", heads=heads * self.value_size, latent=rank),
        ]

    def saved_per_token(self, sizes: RankSizes) -> float:
        """Also each latent before and after its norm."""
        model = self.model
        mla = self.model.mla
        latents = (2 * (mla.kv_rank + (mla.query_rank or 0)) + model.rope_size) * sizes.residual / model.dim
        return super().saved_per_token(sizes) + latents * sizes.itemsize

    def tp_collectives(self, sizes: RankSizes) -> tuple[float, float]:
        """The latents and the shared key are gathered in place of the input."""
        model = self.model
        (once, again) = super().tp_collectives(sizes)
        if not sizes.splits_tokens:
            return once, again
        more = (model.mla.kv_rank + (model.mla.query_rank or model.dim)) / model.dim - 1
        shared = model.rope_size / model.dim
        return once + 3 * more + 2 * shared, again + more + shared

    def shrunk(self, tp: int, ep: int) -> dict[str, Any]:
        mla = self.model.mla
        return super().shrunk(tp, ep) | {
            "model.mla.kv_rank": min(mla.kv_rank, 16),
            "model.mla.query_rank": mla.query_rank and min(mla.query_rank, 24),
            "model.mla.value_dim": mla.value_dim and min(mla.value_dim, 12),
        }
