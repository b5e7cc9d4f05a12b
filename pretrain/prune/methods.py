"""Which weights of one matrix [out, in] go. Each method works in place, from the inputs' second moments."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Sparsity = float | Literal["2:4"]

BLOCK = 128  # columns
DAMPING = 0.01  # of the Hessian's mean diagonal


def lowest(scores: Tensor, sparsity: Sparsity, by_row: bool) -> Tensor:
    """The mask of the scores that go: a share of each row or of them all, or two of each four in a row."""
    rows, columns = scores.shape
    if sparsity == "2:4":  # a row's last group may be short, and still keeps two
        groups = F.pad(scores, (0, -columns % 4), value=-math.inf).reshape(-1, 4)
        count = 2
    else:
        groups = scores if by_row else scores.reshape(1, -1)
        count = round(sparsity * groups.shape[1])
    dropped = groups.topk(count, largest=False, sorted=False).indices
    mask = torch.zeros(groups.shape, dtype=torch.bool, device=groups.device).scatter_(1, dropped, True)
    return mask.view(rows, -1)[:, :columns]


def magnitude(weight: Tensor, sparsity: Sparsity) -> None:
    weight.masked_fill_(lowest(weight.abs(), sparsity, by_row=False), 0)


def wanda(weight: Tensor, squares: Tensor, sparsity: Sparsity) -> None:
    """arXiv 2306.11695: a weight's size times its input's norm, compared within its row."""
    weight.masked_fill_(lowest(weight.abs() * squares.sqrt(), sparsity, by_row=True), 0)


def sparsegpt(weight: Tensor, hessian: Tensor, sparsity: Sparsity) -> None:
    """arXiv 2301.00774: column by column, the later weights of a row make up for each one that goes."""
    damped = hessian.to(torch.float64, copy=True)
    damped.diagonal().add_(DAMPING * damped.diagonal().mean())
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    factor = torch.linalg.cholesky(inverse, upper=True).to(weight.dtype)
    for start in range(0, len(factor), BLOCK):
        block = slice(start, start + BLOCK)
        later = slice(start + BLOCK, None)
        columns = weight[:, block].T.contiguous()
        upper = factor[block, block]
        pivots = upper.diagonal()[:, None]
        errors = torch.empty_like(columns)
        span = 4 if sparsity == "2:4" else BLOCK  # columns whose mask is chosen together
        for at, column in enumerate(columns):
            if at % span == 0:
                scores = (columns[at : at + span] / pivots[at : at + span]).square()
                mask = lowest(scores.T, sparsity, by_row=False).T
            errors[at] = column * mask[at % span] / pivots[at]
            columns[at + 1 :].addr_(upper[at, at + 1 :], errors[at], alpha=-1)
            column.masked_fill_(mask[at % span], 0)
        weight[:, block] = columns.T
        weight[:, later].addmm_(errors.T, factor[block, later], alpha=-1)


class Calibrated(NamedTuple):
    moments: Callable[[Tensor], Tensor]  # of inputs [tokens, in], to be summed
    prune: Callable[[Tensor, Tensor, Sparsity], None]


CALIBRATED = {
    "wanda": Calibrated(lambda x: x.square().sum(0), wanda),
    "sparsegpt": Calibrated(lambda x: x.T @ x, sparsegpt),
}
