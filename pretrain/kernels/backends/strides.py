"""How GPU kernels address some heads of a joined projection where they lie."""

from torch import Tensor


def head_spacing(x: Tensor) -> int:
    """How many heads apart the tokens of [batch, tokens, heads, size] start.

    0 unless a token's heads are contiguous, and all the tokens are evenly spaced by whole heads.
    """
    batch, tokens, heads, size = x.shape
    if x.is_contiguous():
        return heads
    by_sequence, by_token, by_head, by_feature = x.stride()
    stride = by_token if tokens > 1 else by_sequence
    even = batch == 1 or by_sequence == tokens * stride
    dense = by_feature == 1 and (heads == 1 or by_head == size)
    return stride // size if even and dense and stride % size == 0 and stride >= heads * size else 0


def spaced(x: Tensor) -> tuple[Tensor, int]:
    """x, or a copy if it has no `head_spacing`, and that spacing."""
    spacing = head_spacing(x)
    return (x, spacing) if spacing else (x.contiguous(), x.shape[2])


def spaced_with_gaps(x: Tensor) -> tuple[Tensor, int, int]:
    """As `spaced`, and how many heads lie unused between two sequences.

    The rows of a key-value cache have such gaps, since each has room for the tokens to come.
    """
    batch, tokens, _, size = x.shape
    if batch > 1 and not head_spacing(x) and (spacing := head_spacing(x[:1])) and x.stride(0) % size == 0:
        return x, spacing, x.stride(0) // size - tokens * spacing
    return *spaced(x), 0
