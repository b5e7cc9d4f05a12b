"""The output head with its loss, a chunk of tokens at a time, so that the full logits never exist."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.gradients import Function, bucket_of, gradient_sum, with_rows
from pretrain.kernels.ops.linear import matmul_into_
from pretrain.kernels.ops.losses import ChunkLoss, VocabularyShard, token_cross_entropy
from pretrain.kernels.precision import accumulation_dtype
from pretrain.kernels.registry import op

# Every chunk reads and writes the whole weight gradient, so it needs enough tokens to hide that traffic.
CHUNK_TOKENS = {"cpu": 512, "cuda": 8192}


# Tensor cores want aligned sizes. Padding rows are zero, so their logits are too, and add to no gradient.
WANTS_PADDING = {"cuda"}


class HeadLoss(NamedTuple):
    objective: Tensor  # `scale` times the sum of the scored tokens' losses
    losses: Tensor  # each token's cross-entropy, detached; 0 where the target is -1
    is_top: Tensor  # whether the target has the largest logit
    statistics: Tensor  # the loss's own, detached: [statistics, tokens]


class _Problem(NamedTuple):
    targets: Tensor
    scale: Tensor
    loss: ChunkLoss
    shard: VocabularyShard
    columns: int  # the weight's rows before its padding


def _summarise(statistics: Tensor, targets: Tensor, scale: Tensor, loss: ChunkLoss) -> HeadLoss:
    scored = targets >= 0
    cross_entropy = token_cross_entropy(statistics, scored)
    objective = scale * loss.total(statistics, cross_entropy, scored)
    is_top = scored & (statistics[2] >= statistics[0])
    return HeadLoss(objective, cross_entropy.detach(), is_top, statistics.detach())


def plain_head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    scale: Tensor,
    loss: ChunkLoss,
    shard: VocabularyShard,
    unscaled: bool = False,
) -> HeadLoss:
    statistics = loss.statistics(F.linear(hidden, weight), targets - shard.first_id, shard)
    return _summarise(statistics, targets, scale, loss)


def _chunked(
    hidden: Tensor, weight: Tensor, problem: _Problem, grads: tuple[Tensor, Tensor | None] | None
) -> HeadLoss:
    """If `grads` is given, fills the first with hidden's gradient, and adds the weight's to any second."""
    targets, scale, loss, shard, columns = problem
    tokens = hidden.shape[0]
    chunk = CHUNK_TOKENS.get(hidden.device.type, CHUNK_TOKENS["cuda"]) // loss.logit_copies
    buffer = hidden.new_empty(min(chunk, tokens), weight.shape[0])
    statistics = hidden.new_empty(loss.statistic_count, tokens, dtype=accumulation_dtype(hidden.dtype))
    local_targets = targets.long() - shard.first_id
    weights = (targets >= 0) * scale.to(statistics.dtype)
    for start in range(0, tokens, chunk):
        rows = slice(start, start + chunk)
        logits = buffer[: tokens - start]
        matmul_into_(logits, hidden[rows], weight.T, False)
        chunk_loss = loss.of_rows(rows)
        if grads is None:
            statistics[:, rows] = chunk_loss.measure(logits[:, :columns], local_targets[rows], shard)
            continue
        statistics[:, rows] = chunk_loss.gradient_(logits, columns, local_targets[rows], weights[rows], shard)
        matmul_into_(grads[0][rows], logits, weight, False)
        if grads[1] is not None:  # or else the weight is frozen
            matmul_into_(grads[1], logits.T, hidden[rows], True)
    return _summarise(statistics, targets, scale, loss)


def padded_weight(rows: Tensor, shard: VocabularyShard) -> Tensor:
    """A head's weight or its gradient, with the rows of zeros after it where the device wants them."""
    is_padded = shard.padding and rows.device.type in WANTS_PADDING
    return with_rows(rows, len(rows) + shard.padding) if is_padded else rows


class _HeadLoss(Function):
    """Forward computes the gradients too, while it has each chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, problem: _Problem, unscaled: bool
    ) -> tuple[Tensor, ...]:
        grad_hidden = hidden.new_empty(hidden.shape)
        bucket = bucket_of(weight) if unscaled else None
        bucket = None if bucket is None else padded_weight(bucket, problem.shard)
        weight = padded_weight(weight, problem.shard)
        is_trained = ctx.needs_input_grad[1]
        total, grad_weight = gradient_sum(bucket, weight) if is_trained else (None, None)
        result = _chunked(hidden, weight, problem, (grad_hidden, total))
        ctx.save_for_backward(grad_hidden, None if grad_weight is None else grad_weight[: problem.columns])
        ctx.mark_non_differentiable(result.losses, result.is_top, result.statistics)
        ctx.unscaled = unscaled
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.saved_tensors
        if not ctx.unscaled:
            grads = [None if tensor is None else grad * tensor for tensor in grads]
        return *grads, None, None


@op(plain_head_loss)
def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    scale: Tensor,
    loss: ChunkLoss,
    shard: VocabularyShard,
    unscaled: bool = False,
) -> HeadLoss:
    """`weight` is this rank's `shard` of the vocabulary.

    All ranks of the shard's group get the same result, and each its own partial gradient to `hidden`.
    `unscaled` is the promise to call backward on the bare objective: a preset `weight.grad` then receives its
    gradient at once, with no second copy.
    """
    problem = _Problem(targets, scale, loss, shard, len(weight))
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return HeadLoss(*_HeadLoss.apply(hidden, weight, problem, unscaled))
    return _chunked(hidden, padded_weight(weight, shard), problem, None)
