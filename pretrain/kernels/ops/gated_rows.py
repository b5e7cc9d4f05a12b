"""Adds gated rows of a table to attention's values: value embeddings."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pretrain.kernels.gradients import Function, bucket_of
from pretrain.kernels.ops.embedding import plain_embedding, table_gradient
from pretrain.kernels.precision import new_tensor, upcast
from pretrain.kernels.registry import Call, op, primitive
from pretrain.kernels.samples import Samples, samples

# The reference, differentiated by autograd


def plain_add_gated_rows(v: Tensor, gates: Tensor, ids: Tensor, table: Tensor, scale: float) -> Tensor:
    rows = plain_embedding(ids, table).view(v.shape)
    return (v + scale * upcast(gates).sigmoid()[..., None] * rows).to(v.dtype)


# The primitives


@primitive()
def gated_rows_forward(v: Tensor, gates: Tensor, ids: Tensor, table: Tensor, scale: float) -> Tensor:
    return plain_add_gated_rows(v, gates, ids, table, scale).contiguous()


@primitive()
def gated_rows_backward(
    grad: Tensor, gates: Tensor, ids: Tensor, table: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The gradients to each token's row, in the shape of `grad`, and to the gates."""
    sigmoid = upcast(gates).sigmoid()
    rows = plain_embedding(ids, table).view(grad.shape)
    passed = scale * sigmoid[..., None] * grad
    return new_tensor(passed, grad.dtype), new_tensor((passed * rows).sum(-1) * (1 - sigmoid), grad.dtype)


# The ops


class _GatedRows(Function):
    @staticmethod
    def forward(ctx: Any, v: Tensor, gates: Tensor, ids: Tensor, table: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(gates, ids, table)
        ctx.bucket = bucket_of(table)
        ctx.scale = scale
        return gated_rows_forward(v, gates, ids, table, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, ids, table = ctx.saved_tensors
        grad_rows, grad_gates = gated_rows_backward(grad, gates, ids, table, ctx.scale)
        grad_table = table_gradient(ctx, grad_rows, ids, table) if ctx.needs_input_grad[3] else None
        return grad, grad_gates, None, grad_table, None


@op(plain_add_gated_rows)
def add_gated_rows(v: Tensor, gates: Tensor, ids: Tensor, table: Tensor, scale: float) -> Tensor:
    """v + scale * sigmoid(gates) * table[ids]. v is [batch, tokens, heads, size], with a gate a head."""
    if gates.shape != v.shape[:3] or ids.shape != v.shape[:2] or table.shape[1] != v.shape[2] * v.shape[3]:
        given = ", ".join(str(list(x.shape)) for x in (v, gates, ids, table))
        raise ValueError(f"Values, gates, ids and a table of {given} do not fit each other.")
    return _GatedRows.apply(v, gates, ids.long(), table, float(scale))


# Sample calls, on which a backend's kernels are checked


@samples("gated_rows_forward", "gated_rows_backward")
def _gated_rows_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    size = -(-make.width // 4)
    rest = make.strided(2, rows, 3), make.integers(-2, 13, 2, rows), make.strided(11, 3 * size), 1.5
    yield "gated_rows_forward", make.values(2, rows, 5, size)[:, :, 2:], *rest
    yield "gated_rows_backward", make.strided(2, rows, 3, size), *rest
