"""The embedding lookup."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.gradients import Function, bucket_of, gradient_sum
from pretrain.kernels.registry import Call, no_result, op, primitive
from pretrain.kernels.samples import Samples, samples

# The reference, differentiated by autograd


def plain_embedding(ids: Tensor, weight: Tensor) -> Tensor:
    inside = (ids >= 0) & (ids < len(weight))
    return F.embedding(ids * inside, weight).masked_fill(~inside[..., None], 0)


# The primitives


@primitive("grad_weight", fake=no_result)
def embedding_backward_(grad_weight: Tensor, grad: Tensor, ids: Tensor) -> None:
    inside = (ids >= 0) & (ids < len(grad_weight))
    grad_weight.index_add_(0, ids * inside, torch.where(inside[:, None], grad, 0).to(grad_weight.dtype))


# The ops


class _Embedding(Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids, weight)
        ctx.bucket = bucket_of(weight)
        return plain_embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, table_gradient(ctx, grad, *ctx.saved_tensors)


def table_gradient(ctx: Any, grad: Tensor, ids: Tensor, table: Tensor) -> Tensor | None:
    total, grad_table = gradient_sum(ctx.bucket, table)
    embedding_backward_(total, grad.reshape(ids.numel(), table.shape[1]), ids.flatten().long())
    return grad_table


@op(plain_embedding)
def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    """Ids outside the weight's rows belong to other ranks, and give zeros."""
    return _Embedding.apply(ids, weight)


# Sample calls, on which a backend's kernels are checked


@samples("embedding_backward_")
def _embedding_samples(make: Samples) -> Iterator[Call]:
    grad = make.strided(make.rows, make.width)
    yield "embedding_backward_", make.sums(11, make.width), grad, make.integers(-2, 13, make.rows)
