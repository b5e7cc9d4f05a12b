"""Newton-Schulz on the Gram matrix (Dao-AILab/gram-newton-schulz), where nearly every matmul is symmetric.

An iteration is X <- (aI + Z)X with Z = bR + cR² and R = XXᵀ. All the factors are polynomials in the first R,
so they commute, and can be gathered into one small square matrix before they meet the wide X.
Matrices of one shape go through it as a stack, so launches grow with the shapes and not with the matrices.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pretrain.kernels.precision import accumulation_dtype, upcast
from pretrain.kernels.registry import Call, Kernel, current, no_result, primitive
from pretrain.kernels.samples import Samples, samples

NORM_FLOOR = 1e-7  # Newton-Schulz divides by at least this


Coefficients = list[tuple[float, float, float]]


# The most in a stack of several matrices. The work space is max(3, 1 + 5 * short / long) stacks in Gram's
# form, and 3 in the plain one.
STACK_ELEMENTS = 2**27


STACK_MATRICES = 2**16 - 1  # the second axis of a GPU's grid


OBLONG = 1.5  # nearer to a square, Gram's form costs more than the plain iteration


# The reference: the plain iteration


def normalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds first, so that the result is the same whether or not the matrix travelled in `dtype`."""
    x = upcast(matrix.to(dtype))
    return (x / torch.linalg.vector_norm(x).clamp_min(NORM_FLOOR)).to(dtype)


def plain_newton_schulz_(matrix: Tensor, steps: Coefficients, dtype: torch.dtype) -> None:
    flat = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    x = normalised(flat, dtype)
    for a, b, c in steps:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    flat.copy_(x)


# The primitives


@primitive()
def symmetric_matmul(a: Tensor, b: Tensor, add: Tensor | None, alpha: float, beta: float) -> Tensor:
    """`matmul` for stacks of matrices whose results are symmetric: one triangle is enough to compute."""
    if add is None:
        return a @ b if alpha == 1 else (a @ b).mul_(alpha)
    return torch.baddbmm(add, a, b, alpha=alpha, beta=beta).contiguous()


def _factor(x: Tensor, steps: Coefficients, multiply: Kernel) -> Tensor:
    """The matrices that do `steps` to x. Each later aI enters as an addend, which spares it the rounding.

    A symmetric right factor is given transposed: tensor cores read both factors along their rows.
    """
    gram = multiply(x, x.mT, None, 1.0, 0.0)
    for index, (a, b, c) in enumerate(steps):
        z = multiply(gram, gram.mT, gram, c, b)
        if index == 0:
            factor = z.clone() if len(steps) > 1 else z
            factor.diagonal(dim1=1, dim2=2).add_(a)
        else:
            factor = multiply(factor, z.mT, factor, 1.0, a)
        if index + 1 < len(steps):
            half = multiply(gram, z.mT, gram, 1.0, a)
            gram = multiply(z, half.mT, half, 1.0, a)
    return factor


def _stacks(matrices: list[Tensor]) -> Iterator[list[Tensor]]:
    alike: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = {}  # one launch copies one dtype
    for matrix in matrices:
        alike.setdefault((matrix.shape, matrix.dtype), []).append(matrix)
    for (shape, _), group in alike.items():
        if shape.numel():
            most = min(max(STACK_ELEMENTS // shape.numel(), 1), STACK_MATRICES)
            yield from (group[start : start + most] for start in range(0, len(group), most))


def _normalised(matrices: list[Tensor], dtype: torch.dtype, working: torch.dtype) -> Tensor:
    """A norm over two axes of the stack would add in an order that depends on the stack's height."""
    x = matrices[0].new_empty(len(matrices), *matrices[0].shape, dtype=dtype)
    matrix = x.unbind()
    torch._foreach_copy_(matrix, matrices)
    norms = torch.stack(torch._foreach_norm(matrix, 2, accumulation_dtype(dtype))).clamp_min_(NORM_FLOOR)
    out = x if working == dtype else torch.empty_like(x, dtype=working)
    return torch.div(x, norms[:, None, None], out=out)


def iterate_(
    matrices: list[Tensor],
    spans: Sequence[Coefficients],
    dtype: torch.dtype,
    working: torch.dtype,
    multiply: Kernel,
) -> None:
    """R is made anew for each span. Input and result are rounded to `dtype`, and the rest to `working`."""
    singly = [[step] for span in spans for step in span]
    for stack in _stacks(matrices):
        x = _normalised(stack, dtype, working)
        (rows, columns) = stack[0].shape
        for steps in spans if max(rows, columns) >= OBLONG * min(rows, columns) else singly:
            x = x @ _factor(x.mT, steps, multiply) if rows > columns else _factor(x, steps, multiply) @ x
        torch._foreach_copy_(stack, (x if stack[0].dtype == dtype else x.to(dtype)).unbind())
        del x  # before the next stack is made


def triples(coefficients: list[float]) -> Coefficients:
    return list(zip(coefficients[::3], coefficients[1::3], coefficients[2::3], strict=True))


def restart_span(dtype: torch.dtype) -> int:
    """Rounding gives R small negative eigenvalues, which each iteration magnifies until R is made anew."""
    return 2 if dtype.itemsize == 2 else 3


@primitive("matrices", fake=no_result)
def orthogonalize_(matrices: list[Tensor], coefficients: list[float], dtype: torch.dtype) -> None:
    """`coefficients` holds each step's a, b and c in turn."""
    steps = triples(coefficients)
    span = restart_span(dtype)
    spans = [steps[start : start + span] for start in range(0, len(steps), span)]
    iterate_(matrices, spans, dtype, dtype, symmetric_matmul)


# The op


def newton_schulz_(matrices: Tensor | list[Tensor], steps: Coefficients, dtype: torch.dtype) -> None:
    """Orthogonalise contiguous matrices in place. Each one's result does not depend on the others.

    The input is rounded to `dtype`, as is the result, and the iteration is at least that precise.
    """
    matrices = [matrices] if isinstance(matrices, Tensor) else matrices
    if not current().tuned:
        for matrix in matrices:
            plain_newton_schulz_(matrix, steps, dtype)
    elif matrices:
        orthogonalize_(matrices, [number for step in steps for number in step], dtype)


# Sample calls, on which a backend's kernels are checked


@samples("symmetric_matmul", "orthogonalize_")
def _newton_schulz_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    width = make.width
    square = make.values(2, rows, rows)
    stack = make.values(2, rows, width)
    yield "symmetric_matmul", stack, stack.mT, None, 1.0, 0.0
    yield "symmetric_matmul", stack.mT, stack, None, 1.0, 0.0
    yield "symmetric_matmul", stack, stack.mT, square + square.mT, 0.5, -2.0
    short = 48 if make.aligned else 5
    matrices = [*make.sums(2, rows, width), make.values(width, short), make.sums(short, short)]
    yield "orthogonalize_", matrices, [3.4445, -4.775, 2.0315, *4 * [1.875, -1.25, 0.375]], make.dtype
