"""Causal attention, with document masks, windows, a soft-cap, sinks and block sparsity."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.blocks import Sparsity, chosen_blocks
from pretrain.kernels.gradients import Function, bucket_of, gradient_sum, returnable
from pretrain.kernels.ops.norms import row_dots
from pretrain.kernels.ops.soft_cap import soft_cap, soft_cap_slope
from pretrain.kernels.precision import accumulation_dtype, new_tensor, upcast
from pretrain.kernels.registry import PLAIN, Call, op, primitive
from pretrain.kernels.samples import Samples, samples
from pretrain.kernels.transfer import to_device

_QUERY_BLOCK = 128


class AttentionOptions(NamedTuple):
    scale: float | None = None  # multiplies the scores; by default, head size ** -0.5
    softcap: float | None = None  # then bounds them
    sparsity: Sparsity | None = None


class KernelOptions(NamedTuple):
    """Query i sees the keys first[batch, i] <= j <= i + offset, and `first` never decreases along i."""

    offset: int
    scale: float | None = None
    softcap: float | None = None
    # With `block`, `first` is [batch, heads, choices, queries], in any order. Query i then sees `block` keys
    # from each of its choices, up to i + offset. They do not overlap, and one of `keys` or more is empty.
    block: int | None = None
    value_size: int | None = None  # where v's heads, and so the output's, are narrower than k's


DEFAULT_OPTIONS = AttentionOptions()


# The reference, differentiated by autograd


def visible(
    queries: int, keys: int, first: Tensor | None, offset: int, device: torch.device, block: int | None = None
) -> Tensor:
    """[batch or 1, heads or 1, queries, keys]: query i sees the keys first[i] <= j <= i + offset.

    With `block`, `first` is from `chosen_blocks`, and it sees that many keys from each.
    """
    i = torch.arange(queries, device=device)[None, None, :, None]
    j = torch.arange(keys, device=device)
    if first is None:
        return j <= i + offset
    if block is None:
        return (j <= i + offset) & (j >= first[:, None, :, None])
    inside = [(j >= start[..., None]) & (j < start[..., None] + block) for start in first.unbind(2)]
    return (j <= i + offset) & torch.stack(inside).any(0)


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor | None,
    options: AttentionOptions = DEFAULT_OPTIONS,
    sinks: Tensor | None = None,
) -> Tensor:
    scale, softcap, sparsity = options
    queries = q.shape[1]
    keys = k.shape[1]
    block = None
    if sparsity is not None:
        first = chosen_blocks(q, k, first, *sparsity)
        block = sparsity.block
    if softcap is not None or sinks is not None:
        k, v = (upcast(x).repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", upcast(q), k) * (scale or q.shape[3] ** -0.5)
        seen = visible(queries, keys, first, keys - queries, q.device, block)
        scores = soft_cap(scores, softcap).masked_fill(~seen, -math.inf)
        if sinks is not None:  # one more key, with no value
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., :keys], v).to(q.dtype).contiguous()
    causal = first is None and queries == keys
    mask = None if causal else visible(queries, keys, first, keys - queries, q.device, block)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).contiguous()


# The primitives. q is [batch, queries, heads, size]; k and v are [batch, keys, key heads, size].


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """[batch, tokens, heads, size] -> [batch, key heads, heads of each, tokens, size]"""
    return upcast(x).unflatten(2, (key_heads, -1)).permute(0, 2, 3, 1, 4)


def _by_token(x: Tensor, dtype: torch.dtype) -> Tensor:
    return new_tensor(x.flatten(1, 2).transpose(1, 2), dtype)


def _block_scores(
    q: Tensor,
    k: Tensor,
    first: Tensor | None,
    offset: int,
    rows: slice,
    scale: float,
    softcap: float | None,
    block: int | None,
) -> Tensor:
    """Masked scores of a block of queries, against the keys up to the last that it sees."""
    q = q[..., rows, :]
    k = k[..., : rows.stop + offset, :]
    first = None if first is None else first[..., rows]
    seen = visible(q.shape[3], k.shape[3], first, rows.start + offset, q.device, block)
    seen = seen.unflatten(1, (1, 1) if block is None else q.shape[1:3])
    return soft_cap((q * scale) @ k.mT, softcap).masked_fill_(~seen, -math.inf)


def _query_blocks(q: Tensor) -> list[slice]:
    return [slice(start, start + _QUERY_BLOCK) for start in range(0, q.shape[1], _QUERY_BLOCK)]


def _probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    return scores.sub_(lse.masked_fill(lse == -math.inf, 0)[..., None]).exp_()


def _attention_results(q: Tensor, k: Tensor, v: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(
        q.shape[0], q.shape[2], q.shape[1], dtype=accumulation_dtype(q.dtype)
    )


@primitive(fake=_attention_results)
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor | None,
    options: KernelOptions,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp [batch, heads, queries]: 0 and -inf for a query that sees nothing."""
    offset, scale, softcap, block, _ = options
    blocks = _query_blocks(q)
    dtype = q.dtype
    scale = scale or q.shape[3] ** -0.5
    q, k, v = (_by_key_head(x, k.shape[2]) for x in (q, k, v))
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    lse = q.new_empty(q.shape[:-1])
    for rows in blocks:
        scores = _block_scores(q, k, first, offset, rows, scale, softcap, block)
        lse[..., rows] = scores.logsumexp(-1)
        if sinks is not None:
            lse[..., rows] = lse[..., rows].logaddexp(sinks.to(lse.dtype).view(*q.shape[1:3], 1))
        out[..., rows, :] = _probabilities(scores, lse[..., rows]) @ v[..., : scores.shape[-1], :]
    return _by_token(out, dtype), lse.flatten(1, 2)


# Tensor cores take rounded probabilities, and the early rows are large, so its check has more slack.
@primitive(fake=lambda grad, q, k, v, *others: tuple(x.new_empty(x.shape) for x in (q, k, v)), slack=4)
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    first: Tensor | None,
    options: KernelOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients to q, k and v. `out` and `lse` may cover more keys than these, as in ring attention."""
    offset, scale, softcap, block, _ = options
    blocks = _query_blocks(q)
    dtype = q.dtype
    lse = lse.unflatten(1, (k.shape[2], -1))
    grad, q, k, v, out = (_by_key_head(x, k.shape[2]) for x in (grad, q, k, v, out))
    expected = (grad * out).sum(-1, keepdim=True)
    scale = scale or q.shape[4] ** -0.5
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape) for x in (q, k, v))
    for rows in blocks:
        scores = _block_scores(q, k, first, offset, rows, scale, softcap, block)
        slope = scale if softcap is None else scale * soft_cap_slope(scores, softcap)
        p = _probabilities(scores, lse[..., rows])
        keys = slice(p.shape[-1])
        grad_p = grad[..., rows, :] @ v[..., keys, :].mT
        grad_scores = grad_p.sub_(expected[..., rows, :]).mul_(p).mul_(slope)
        grad_q[..., rows, :] = grad_scores @ k[..., keys, :]
        grad_k[..., keys, :] += (grad_scores.mT @ q[..., rows, :]).sum(2, keepdim=True)
        grad_v[..., keys, :] += (p.mT @ grad[..., rows, :]).sum(2, keepdim=True)
    return _by_token(grad_q, dtype), _by_token(grad_k, dtype), _by_token(grad_v, dtype)


# The ops. A sink is one more key, with no value. Once the output and the log-sum-exp include it, the kernels'
# own backward gives the right gradients to q, k and v, as it does for one block of a ring.


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Attention's output, which is overwritten, and its log-sum-exp, with a logit [heads] in each softmax."""
    if sinks is None:
        return out, lse
    merged = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
    return returnable(out.mul_((lse - merged).exp_().mT[..., None])), merged


def sink_gradient(
    grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor | None, bucket: Tensor | None
) -> Tensor | None:
    """Adds it to `bucket`, or else returns it. `out` and `lse` are those of `add_sinks`."""
    if sinks is None:
        return None
    total, grad_sinks = gradient_sum(bucket, sinks)
    expected = row_dots(grad, out).mT  # [batch, heads, queries]
    total.sub_(((sinks[:, None] - lse).exp() * expected).sum((0, 2)))
    return grad_sinks


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        first: Tensor | None,
        sinks: Tensor | None,
        *options: Any,  # a KernelOptions, unpacked for Dynamo
    ) -> Tensor:
        out, lse = attention_forward(q, k, v, first, KernelOptions(*options), sinks)
        ctx.options = options
        ctx.bucket = bucket_of(sinks)
        ctx.save_for_backward(q, k, v, out, lse, first, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, first, sinks = ctx.saved_tensors
        grads = attention_backward(grad, q, k, v, out, lse, first, KernelOptions(*ctx.options))
        grad_sinks = sink_gradient(grad, out, lse, sinks, ctx.bucket)
        return *grads, None, grad_sinks, *[None] * len(ctx.options)


@op(plain_attention)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor | None,
    options: AttentionOptions = DEFAULT_OPTIONS,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention of q [batch, queries, heads, size] to k and v [batch, keys, key heads, size].

    The queries are the last positions. `first` [batch, queries] is the first key that each may see,
    which expresses document masks and windows. Values may be narrower than keys. `sinks` [heads] join the
    softmax as logits. With sparsity, `first` is where each query's document starts, and it sees only its
    `chosen_blocks`.
    """
    check_shapes(q, k, v, first)
    block = None
    if options.sparsity is not None:
        first = chosen_blocks(q, k, first, *options.sparsity)
        block = options.sparsity.block
    offset = k.shape[1] - q.shape[1]
    value_size = v.shape[3] if v.shape[3] < k.shape[3] else None
    return _Attention.apply(q, k, v, first, sinks, offset, options.scale, options.softcap, block, value_size)


def check_shapes(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None) -> None:
    """The kernels take their sizes from q and k, and would read past the end of anything smaller."""
    agree = q.dim() == k.dim() == v.dim() == 4 and q.dtype == k.dtype == v.dtype
    agree = agree and k.shape[:3] == v.shape[:3] and 0 < v.shape[3] <= k.shape[3]
    agree = agree and q.shape[::3] == k.shape[::3] and q.shape[2] % k.shape[2] == 0
    if not agree or (first is not None and first.shape[-1] != q.shape[1]):
        given = ", ".join(f"{x.dtype} {list(x.shape)}" for x in (q, k, v, first) if x is not None)
        raise ValueError(
            "Attention needs q [batch, queries, heads, size], k and v [batch, keys, key heads, size] of "
            f"one dtype, and any `first` as [batch, queries]. It got {given}."
        )


def document_mask(starts: np.ndarray, device: torch.device) -> Tensor:
    """Attention's `first` on the device, from where each token's document starts [rows, tokens]."""
    return to_device(starts, device, torch.int32)


# Sample calls, on which a backend's kernels are checked


def _forward_calls(make: Samples) -> Iterator[Call]:
    queries = make.rows
    size = (make.width + 15) // 16 * 8
    q = make.values(2, queries, 4, size)
    starts = (make.integers(0, 12, 2, queries) == 0) * torch.arange(queries, device=make.device)
    documents = starts.cummax(1).values.int() if queries else None
    window = (torch.arange(queries, device=make.device) - 3).int().expand(2, -1)
    masks = (
        (queries, None, 0),  # causal
        (queries, documents, 0),
        (queries + 9, None, 9),  # after cached keys
        (queries // 2 + 1, None, queries),  # a ring's earlier block, seen whole
        (queries // 2 + 1, window, 99),  # or by some queries only
    )
    for keys, first, offset in masks:
        yield q, make.values(2, keys, 2, size), make.strided(2, keys, 2, size), first, KernelOptions(offset)
    q, k, v = make.values(2, queries, 8, size).split_with_sizes([4, 2, 2], 2)  # one joined projection
    for first in None, documents:
        yield q, k, v, first, KernelOptions(0)
    k, v = make.values(2, 2, queries + 9, 2, size)[:, :, 1 : queries + 3]  # a KV cache, with room to spare
    for first in None, window:
        yield q, k, v, first, KernelOptions(2)


def _forward_calls_with_options(make: Samples) -> Iterator[Call]:
    causal, masked, cached, *_ = _forward_calls(make)
    for *tensors, options in causal, masked:
        for softcap in None, 1.5:
            yield *tensors, options._replace(scale=0.2, softcap=softcap)
    yield _in_blocks(*masked)
    one_sequence = (*(x[:1] for x in causal[:3]), *causal[3:])
    q, k, v, first, options = cached
    all_options = _in_blocks(q, k, v, first, options._replace(scale=0.2, softcap=1.5))
    for q, k, v, first, options in one_sequence, all_options:
        size = max(v.shape[3] // 16 * 8, 3)
        yield q, k, v[..., :size], first, options._replace(value_size=size), make.values(q.shape[2])


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, options: KernelOptions) -> Call:
    """Of one sequence. Blocks are shorter where they must fit in its documents."""
    block = k.shape[1] // 4 + 1 if first is None else 5
    chosen = chosen_blocks(q, k, first, block, 2) if q.shape[1] else q.new_empty(2, 4, 1, 0).int()
    return q[1:], k[1:], v[1:], chosen[1:].clone(), options._replace(block=block)


def backward_call(make: Samples, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Call:
    """The call of `attention_backward` that follows a call of `attention_forward`."""
    out, lse = PLAIN["attention_forward"](q.double(), k.double(), v.double(), *rest)
    return make.strided(*out.shape), q, k, v, out.to(q.dtype), lse.float(), *rest[:2]  # not the sinks


@samples("attention_forward")
def _forward_samples(make: Samples) -> Iterator[Call]:
    return (("attention_forward", *call) for call in _forward_calls(make))


@samples("attention_forward", options=True)
def _forward_samples_with_options(make: Samples) -> Iterator[Call]:
    return (("attention_forward", *call) for call in _forward_calls_with_options(make))


@samples("attention_backward")
def _backward_samples(make: Samples) -> Iterator[Call]:
    return (("attention_backward", *backward_call(make, *call)) for call in _forward_calls(make))


@samples("attention_backward", options=True)
def _backward_samples_with_options(make: Samples) -> Iterator[Call]:
    return (("attention_backward", *backward_call(make, *call)) for call in _forward_calls_with_options(make))
