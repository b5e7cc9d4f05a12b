"""Sums of gradients that travel in bf16, for `parallel.reduce_dtype=bf16`.

Each rank's term is rounded once, goes straight to the rank that keeps its part, and is added in fp32. A ring
in bf16 would round the running sum at every hop. Megatron-LM's `reduce_scatter_with_fp32_accumulation` does
the same.
"""

import torch
from torch import Tensor

from pretrain.comm.group import Group, Pending


def reduce_scatter_in_bf16(group: Group, part: Tensor, whole: Tensor) -> Pending:
    """`whole` is read at once, and may then be freed. It counts as padded with zeros to a `part` a rank."""
    sent = whole.new_empty(group.size, len(part), dtype=torch.bfloat16)
    sent.view(-1)[: len(whole)] = whole
    sent.view(-1)[len(whole) :].zero_()
    received = torch.empty_like(sent)
    arrival = group.all_to_all(received, sent, [1] * group.size, [1] * group.size)

    def add_up() -> None:
        arrival.wait()
        torch.sum(received, 0, dtype=part.dtype, out=part)

    return Pending(add_up)


def all_gather_in_bf16(group: Group, whole: Tensor, part: Tensor) -> Pending:
    """Every rank takes the rounded values, of its own part too, so that replicas stay equal."""
    received = part.new_empty(group.size * len(part), dtype=torch.bfloat16)
    arrival = group.all_gather(received, part.to(torch.bfloat16))

    def widen() -> None:
        arrival.wait()
        whole.copy_(received[: len(whole)])

    return Pending(widen)
