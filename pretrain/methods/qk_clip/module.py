"""Each head's largest attention logit, for QK-Clip. Fused attention does not give it, so it costs a pass."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts

QUERIES_AT_ONCE = 256


class LargestLogits(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        model = parts.config.model
        self.scale = parts.spec.scale
        heads_before = parts.first_row("query") // model.head_size
        heads_here = len(parts["query"]) // model.head_size
        self.other_heads = (heads_before, model.heads - heads_before - heads_here)  # of other tensor ranks

    def forward(self, q: Tensor, k: Tensor, first: Tensor | None, inputs: Inputs) -> None:
        if torch.is_grad_enabled():
            largest = largest_logits(q, k, first, inputs.padding_mask, self.scale)
            inputs.extras.statistics["logits"] = F.pad(largest, self.other_heads)


@torch.no_grad()
def largest_logits(
    q: Tensor, k: Tensor, first: Tensor | None, padding_mask: Tensor, scale: float | None = None
) -> Tensor:
    """q [rows, positions, heads, size] and k [rows, positions, key heads, size] -> [heads]"""
    _, length, heads, size = q.shape
    positions = torch.arange(length, device=q.device)
    largest = []
    for start in range(0, length, QUERIES_AT_ONCE):
        queries = slice(start, start + QUERIES_AT_ONCE)
        keys = slice(start + QUERIES_AT_ONCE)
        logits = torch.einsum("bqgrd,bkgd->grbqk", q[:, queries].unflatten(2, (k.shape[2], -1)), k[:, keys])
        visible = (positions[keys] <= positions[queries, None]) & padding_mask[:, queries, None]
        if first is not None:
            visible &= positions[keys] >= first[:, queries, None]
        largest.append(logits.masked_fill(~visible, -math.inf).reshape(heads, -1).amax(1))
    return torch.stack(largest).amax(0).double() / (1 / scale if scale else math.sqrt(size))
