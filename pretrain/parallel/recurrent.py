"""Context parallelism for layers with a state: ranks pass states along, and no keys or values travel.

A rank holds an early and a late chunk of each row (`sharding.sequence.zigzag`), under any `cp_method`. Each
chunk here runs as a row of its own. What travels depends on neither the length nor how the heads divide.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain import kernels
from pretrain.comm.group import Group


def _everyones(part: Tensor, group_name: str) -> Tensor:
    return part.new_empty(Group.named(group_name).size, *part.shape)


@torch.library.custom_op("pretrain_parallel::gather_stacked", mutates_args=())
def _gather_stacked(part: Tensor, group_name: str) -> Tensor:
    whole = _everyones(part, group_name)
    Group.named(group_name).all_gather(whole, part.contiguous()).wait()
    return whole


@torch.library.custom_op("pretrain_parallel::scatter_stacked", mutates_args=())
def _scatter_stacked(whole: Tensor, group_name: str) -> Tensor:
    part = whole.new_empty(whole.shape[1:])
    Group.named(group_name).reduce_scatter(part, whole.contiguous()).wait()
    return part


_gather_stacked.register_fake(_everyones)
_scatter_stacked.register_fake(lambda whole, group_name: whole.new_empty(whole.shape[1:]))
_gather_stacked.register_autograd(
    lambda ctx, grad: (_scatter_stacked(grad, ctx.group_name), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "group_name", inputs[1]),
)


def _of_all_chunks(group: Group, own: Tensor) -> list[Tensor]:
    """[rows × 2 chunks, ...] -> a [rows, ...] for each chunk of the sequence, in order."""
    early, late = _gather_stacked(own.unflatten(0, (-1, 2)), group.name).unbind(2)
    return [*early.unbind(), *late.unbind()[::-1]]


def _own_chunks(group: Group) -> tuple[int, int]:
    return group.rank, 2 * group.size - 1 - group.rank


def chunks_as_rows(x: Tensor) -> Tensor:
    """[rows, positions, ...] -> [rows × 2, positions / 2, ...]"""
    return x.unflatten(1, (2, -1)).flatten(0, 1)


def preceding(group: Group, x: Tensor, count: int) -> Tensor:
    """x [rows × 2 chunks, positions, features] -> the `count` positions before each chunk, or zeros."""
    tails = _of_all_chunks(group, x[:, -count:])
    size = tails[0].shape[1]  # less than `count` where chunks are that short
    joined = F.pad(torch.cat(tails, 1), (0, 0, count, 0))
    own = [joined[:, chunk * size : chunk * size + count] for chunk in _own_chunks(group)]
    return torch.stack(own, 1).flatten(0, 1)


def recurrence_across_ranks(
    group: Group,
    rule: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    resets: Tensor | None,
) -> Tensor:
    """The outputs of `kernels.recurrence` at this rank's positions.

    They are linear in the state S that enters a chunk, as is the state that leaves: `out + reads @ S`, and
    `added + transition @ S`. All ranks work out those four at once, from S = 0. They then gather the last
    two, and each folds the chunks before its own.
    """
    shape = v.shape
    q, k, v, log_decay, beta = map(chunks_as_rows, (q, k, v, log_decay, beta))
    resets = None if resets is None else chunks_as_rows(resets)
    if rule == "mamba2":
        return _with_decay_alone(group, q, k, v, log_decay, beta, resets).reshape(shape)

    # More columns of the state start as the identity, and have values of zero. They end as the transition.
    key_dim = q.shape[3]
    widths = [v.shape[3], key_dim]
    identity = F.pad(torch.eye(key_dim, dtype=beta.dtype, device=v.device), (widths[0], 0))
    first = identity.expand(len(v), v.shape[2], -1, -1)
    outputs, last = kernels.recurrence(rule, q, k, F.pad(v, (0, key_dim)), log_decay, beta, resets, first)
    out, reads = outputs.split(widths, -1)
    added, transitions = zip(*(chunk.split(widths, -1) for chunk in _of_all_chunks(group, last)), strict=True)
    states = [torch.zeros_like(added[0]), added[0]]  # that enter each chunk
    for chunk in range(1, _own_chunks(group)[1]):
        states.append(added[chunk] + transitions[chunk] @ states[-1])
    entering = _own_states(group, states).to(v.dtype)
    return (out + (reads.transpose(1, 2) @ entering).transpose(1, 2)).reshape(shape)


def _with_decay_alone(
    group: Group, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, resets: Tensor | None
) -> Tensor:
    """With no delta rule, the transition is one number for each head, and `reads` are the decayed queries."""
    out, last = kernels.recurrence("mamba2", q, k, v, log_decay, beta, resets)
    kept = log_decay.cumsum(1).exp()  # [rows, positions, heads, 1]
    if resets is not None:
        kept = kept.masked_fill((resets.cumsum(1) > 0)[..., None, None], 0)
    chunks = _of_all_chunks(group, torch.cat([last.flatten(2), kept[:, -1]], 2))
    states = [torch.zeros_like(chunks[0][..., :-1])]
    for chunk in chunks[: _own_chunks(group)[1]]:
        states.append(torch.addcmul(chunk[..., :-1], chunk[..., -1:], states[-1]))
    # [rows, key heads, key_dim, the features of its heads]
    entering = _own_states(group, states).view_as(last).unflatten(1, (q.shape[2], -1))
    entering = entering.transpose(2, 3).flatten(3).to(v.dtype)
    carried = (q.transpose(1, 2) @ entering).transpose(1, 2).reshape(out.shape)
    return torch.addcmul(out, carried, kept.to(v.dtype))


def _own_states(group: Group, states: list[Tensor]) -> Tensor:
    return torch.stack([states[chunk] for chunk in _own_chunks(group)], 1).flatten(0, 1)
