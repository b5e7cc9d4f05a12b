"""Zig-zag ring attention (arXiv 2105.13120): queries stay, while keys and values go round the ranks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from pretrain.comm.group import Group, Pending
from pretrain.kernels.gradients import bucket_of
from pretrain.kernels.ops.attention import (
    KernelOptions,
    add_sinks,
    attention_backward,
    attention_forward,
    check_shapes,
    sink_gradient,
)
from pretrain.sharding.sequence import zigzag


class _ChunkPair(NamedTuple):
    """One chunk of this rank's queries against one chunk of the visiting keys."""

    queries: slice
    keys: slice
    first: Tensor | None
    offset: int


def _chunk_pairs(length: int, first: Tensor | None, group: Group, visitor: int) -> Iterator[_ChunkPair]:
    """A chunk meets itself before any other, so that no merge starts from a row that sees nothing."""
    halves = slice(0, length // 2), slice(length // 2, length)
    local, visiting = (zigzag(length * group.size, group.size, rank) for rank in (group.rank, visitor))
    for queries, positions in zip(halves, local, strict=True):
        for keys, key_positions in zip(halves[::-1], visiting[::-1], strict=True):
            if (offset := positions.start - key_positions.start) >= 0:
                own_first = None if first is None else first[:, queries] - key_positions.start
                yield _ChunkPair(queries, keys, own_first, offset)


def _pass_on(tensor: Tensor, group: Group) -> tuple[Tensor, Pending]:
    arriving = torch.empty_like(tensor)
    after = (group.rank + 1) % group.size
    before = (group.rank - 1) % group.size
    return arriving, group.exchange([(after, tensor)], [(before, arriving)])


def _visitors(k: Tensor, v: Tensor, group: Group) -> Iterator[tuple[int, Tensor]]:
    """Each rank's keys and values in turn, with the next in flight while the caller computes."""
    visiting = torch.stack([k, v])
    for turn in range(group.size):
        arriving, arrival = _pass_on(visiting, group) if turn < group.size - 1 else (visiting, Pending())
        yield (group.rank - turn) % group.size, visiting
        arrival.wait()
        visiting = arriving


def _outputs(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _ = q.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_zeros(q.shape), q.new_full((batch, heads, length), -torch.inf, dtype=wide)


@torch.library.custom_op("pretrain_parallel::ring_forward", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor | None,
    group_name: str,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    group = Group.named(group_name)
    out, lse = _outputs(q)
    out = out.to(lse.dtype)
    for visitor, kv in _visitors(k, v, group):
        for queries, keys, own_first, offset in _chunk_pairs(q.shape[1], first, group, visitor):
            seen = q[:, queries], kv[0, :, keys], kv[1, :, keys]
            part, part_lse = attention_forward(*seen, own_first, KernelOptions(offset, scale, softcap))
            merged = torch.logaddexp(lse[..., queries], part_lse)
            weight = (part_lse - merged).exp().mT.unsqueeze(-1)  # [batch, queries, heads, 1]
            out[:, queries].lerp_(part.to(out.dtype), weight)
            lse[..., queries] = merged
    return out.to(q.dtype), lse


_forward.register_fake(_outputs)


@torch.library.custom_op("pretrain_parallel::ring_backward", mutates_args=())
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    first: Tensor | None,
    group_name: str,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """The keys' and values' gradients follow them round, a turn behind, and end at home."""
    group = Group.named(group_name)
    grad_q = q.new_zeros(q.shape, dtype=lse.dtype)
    so_far = k.new_zeros((2, *k.shape), dtype=lse.dtype)
    arrival = Pending()
    for visitor, kv in _visitors(k, v, group):
        grad_kv = torch.zeros_like(so_far)
        for queries, keys, own_first, offset in _chunk_pairs(q.shape[1], first, group, visitor):
            seen = grad[:, queries], q[:, queries], kv[0, :, keys], kv[1, :, keys], out[:, queries]
            part_q, part_k, part_v = attention_backward(
                *seen, lse[..., queries], own_first, KernelOptions(offset, scale, softcap)
            )
            grad_q[:, queries] += part_q
            grad_kv[0, :, keys] += part_k
            grad_kv[1, :, keys] += part_v
        arrival.wait()
        so_far, arrival = _pass_on(grad_kv.add_(so_far), group)
    arrival.wait()
    return grad_q.to(q.dtype), so_far.to(k.dtype)


@_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty((2, *k.shape))


class RingAttention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        first: Tensor | None,
        group_name: str,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        check_shapes(q, k, v, first)
        out, lse = _forward(q, k, v, first, group_name, scale, softcap)
        out, lse = add_sinks(out, lse, sinks)  # once, after every block is merged
        ctx.save_for_backward(q, k, v, out, lse, first, sinks)
        ctx.options, ctx.bucket = (group_name, scale, softcap), bucket_of(sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, first, sinks = ctx.saved_tensors
        grad_q, grad_kv = _backward(grad, q, k, v, out, lse, first, *ctx.options)
        grad_sinks = sink_gradient(grad, out, lse, sinks, ctx.bucket)
        return grad_q, grad_kv[0], grad_kv[1], None, None, None, None, grad_sinks
