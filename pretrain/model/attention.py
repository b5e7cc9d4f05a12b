"""Grouped-query and multi-head latent attention, dense or sparse, with RoPE, windows and document masks."""

import torch
from torch import Tensor, nn

from pretrain import kernels
from pretrain.arch.method import methods_in
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts
from pretrain.model.residual import Norm
from pretrain.model.value_embedding import ValueEmbedding
from pretrain.registry import resolve

Heads = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, each [rows, positions, heads, size]


class Attention(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        model = parts.config.model
        spec = parts.spec
        self.tp = parts.axes.tp
        self.cp = parts.axes.cp
        self.head_size = model.head_size
        self.heads = len(parts["query"]) // self.head_size  # on this rank
        self.eps = model.norm_eps
        self.rotates = model.has_rope(spec.layer)
        self.local_rope = model.has_local_rope(spec.layer)
        self.window = spec.window
        self.logit_scale = spec.scale
        self.softcap = model.attention_softcap
        self.key_head_of: list[int] | None = None

        self.build_inputs(parts)
        has_values = model.has_value_embedding(spec.layer)
        self.value_embedding = ValueEmbedding(parts, self.key_head_of) if has_values else None
        self.sinks = parts["sinks"] if model.attention_sinks else None
        self.output_gate = parts.linear("gate") if model.attention_gate else None
        self.output = parts.linear("output")
        observers = [method.attention_observer for method in methods_in(parts.config)]
        self.observers = nn.ModuleList(resolve(observer)(parts) for observer in observers if observer)

    def build_inputs(self, parts: Parts) -> None:
        """What `project` needs."""
        self.qkv = parts.linear("query", "key", "value")
        self.qk_norm = parts.config.model.qk_norm
        if self.qk_norm:
            self.query_norm, self.key_norm = parts.norm("query_norm"), parts.norm("key_norm")
        self.key_heads, self.key_head_of = len(parts["key"]) // self.head_size, _key_heads_in_use(parts)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        return self.output(self.attend(x, inputs))

    def attend(self, x: Tensor, inputs: Inputs) -> Tensor:
        """[tokens, this rank's heads × value size]"""
        q, k, v = self.project(x, inputs)
        if self.value_embedding is not None:
            v = self.value_embedding(v, x, inputs)
        first = self._first_visible(inputs)
        for observer in self.observers:
            observer(q, k, first, inputs)
        options = kernels.AttentionOptions(self.logit_scale, self.softcap, inputs.sparsity)

        def kernel(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None) -> Tensor:
            return self.cp.attention(q, k, v, first, self.window, options, self.sinks)

        if inputs.cache is None:
            out = kernel(q, k, v, first)
        else:
            out = inputs.cache.attend(self, q, k, v, first, kernel)
        out = out.reshape(inputs.tokens.numel(), -1)
        return out if self.output_gate is None else kernels.sigmoid_gate(out, self.output_gate(x))

    def project(self, x: Tensor, inputs: Inputs) -> Heads:
        qkv = self.qkv(x)
        shape = (*inputs.tokens.shape, self.heads, self.head_size)
        cos, sin = self._angles(inputs)
        if self.qk_norm == "across_heads":
            q, k, v = qkv.split([heads * self.head_size for heads in (self.heads, *[self.key_heads] * 2)], -1)
            q = self._across_heads(q, self.query_norm)
            k = self._across_heads(k, self.key_norm)
            v = v.contiguous()  # as a view, it would keep all of qkv alive until backward
            q, k, v = (x.view(*shape[:2], -1, self.head_size) for x in (q, k, v))
            q, k = (kernels.norm_rope(x, None, self.eps, cos, sin) for x in (q, k))
        else:
            gains = (self.query_norm.gain(), self.key_norm.gain()) if self.qk_norm else (None, None)
            q, k, v = kernels.split_heads(qkv, shape, self.key_heads, gains, self.eps, cos, sin)  # type: ignore[arg-type]
        if self.key_head_of:
            k, v = (torch.stack([x[:, :, head] for head in self.key_head_of], dim=2) for x in (k, v))
        return q, k, v

    def _across_heads(self, x: Tensor, norm: Norm) -> Tensor:
        """Every head lies on equally many ranks, so the mean square is the mean of theirs."""
        x = x.contiguous()
        ranks = self.tp.group.size
        if ranks == 1:
            return norm(x)
        return kernels.split_rms_norm(
            x, norm.gain(), norm.eps, lambda local: self.tp.all_reduce(local) / ranks
        )

    def _angles(self, inputs: Inputs) -> tuple[Tensor | None, Tensor | None]:
        if not self.rotates:
            return None, None
        return (inputs.local_cos, inputs.local_sin) if self.local_rope else (inputs.cos, inputs.sin)

    def _first_visible(self, inputs: Inputs) -> Tensor | None:
        """[rows, positions]: a mask that is linear in the sequence length."""
        if self.window is None:
            return inputs.document_starts
        first = (inputs.positions - (self.window - 1)).clamp(min=0).repeat(len(inputs.tokens), 1)
        return first if inputs.document_starts is None else first.maximum(inputs.document_starts)


class LatentAttention(Attention):
    """Each rank makes the latents of its own tokens, and its own heads from those of all."""

    def build_inputs(self, parts: Parts) -> None:
        model = parts.config.model
        mla = parts.config.model.mla
        self.query: nn.Module = parts.linear("query")
        if mla.query_rank:
            norm = parts.norm("query_norm", mla.norm_eps)
            self.query = nn.Sequential(parts.linear("query_down"), norm, self.query)
        self.kv_down, self.kv_norm = parts.linear("kv_down"), parts.norm("kv_norm", mla.norm_eps)
        self.kv = parts.linear("key", "value")
        self.down_sizes, self.up_sizes = (
            [mla.kv_rank, model.rope_size],
            [len(parts["key"]), len(parts["value"])],
        )

    def project(self, x: Tensor, inputs: Inputs) -> Heads:
        shape = (*inputs.tokens.shape, self.heads, -1)
        (cos, sin) = self._angles(inputs)
        q = kernels.norm_rope(self.query(x).view(shape), None, self.eps, cos, sin)
        latent, shared = (part.contiguous() for part in self.kv_down(x).split(self.down_sizes, -1))
        plain, v = (part.view(shape) for part in self.kv(self.kv_norm(latent)).split(self.up_sizes, -1))
        shared = kernels.norm_rope(
            self.tp.all_gather_seq(shared).view(*shape[:2], 1, -1), None, self.eps, cos, sin
        )
        return q, torch.cat([shared.expand(shape), plain], -1), v.contiguous()


def _key_heads_in_use(parts: Parts) -> list[int] | None:
    """Where `tp` cuts through groups of heads: for each of this rank's query heads, the key head it reads."""
    model = parts.config.model
    size = model.head_size
    group = model.heads // model.key_heads
    queries = len(parts["query"]) // size
    keys = len(parts["key"]) // size
    if keys == 1 or queries == keys * group:
        return None
    first_query = parts.first_row("query") // size
    first_key = parts.first_row("key") // size
    return [(first_query + head) // group - first_key for head in range(queries)]
