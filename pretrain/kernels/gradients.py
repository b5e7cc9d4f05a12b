"""What the ops' gradient formulas share. Each adds a weight's gradient straight into its bucket, if any."""

import torch
from torch import Tensor

from pretrain.kernels.precision import accumulation_dtype


class Function(torch.autograd.Function):
    """Its `apply` skips torch's Python wrapper, which costs host time and only serves `torch.func`."""

    apply = vars(torch._C._FunctionBase)["apply"]


def returnable(written: Tensor) -> Tensor:
    """torch 2.11 gives a compiled Function no gradient if it returns the result of an in-place op."""
    return written.clone() if torch.compiler.is_compiling() else written


def compiles_forward_only(*tensors: Tensor) -> bool:
    """As for frozen blocks. Dynamo then calls a Function's `forward` itself, and with two variadic arguments
    it takes that for one without `ctx`. So such an op must bypass its Function."""
    if not torch.compiler.is_compiling():
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def bucket_of(weight: Tensor | None) -> Tensor | None:
    """The running sum that backward may add this weight's gradient to, sparing autograd a pass and a copy."""
    if weight is None or torch.compiler.is_compiling() or not (weight.is_leaf and weight.requires_grad):
        return None
    grad = weight.grad
    usable = grad is not None and grad.is_contiguous() and grad.dtype == accumulation_dtype(weight.dtype)
    return grad if usable else None


def gradient_sum(bucket: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Where to add a weight's gradient, and what to hand to autograd afterwards."""
    if bucket is not None:
        return bucket, None
    fresh = weight.new_zeros(weight.shape, dtype=accumulation_dtype(weight.dtype))
    return fresh, fresh


def with_rows(first: Tensor, rows: int) -> Tensor:
    """A contiguous tensor, stretched over the memory that follows it."""
    shape = first.shape[1:]
    return first.as_strided((rows * shape.numel(),), (1,)).view(rows, *shape)
