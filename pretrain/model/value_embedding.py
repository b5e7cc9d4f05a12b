"""nanochat's value embeddings: a layer adds to its values a row of a table of its own, through a gate."""

import torch
from torch import Tensor, nn

from pretrain import kernels
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts

WIDEST_GATE = 3.0


class ValueEmbedding(nn.Module):
    def __init__(self, parts: Parts, heads_in_use: list[int] | None) -> None:
        super().__init__()
        self.table = parts["value_embedding"]
        self.gate = parts.linear("value_gate")
        self.features = parts["value_gate"].shape[1]
        self.heads_in_use = heads_in_use

    def forward(self, v: Tensor, x: Tensor, inputs: Inputs) -> Tensor:
        """v is [rows, positions, heads, size], and x the attention's input."""
        gates = self.gate(x[:, : self.features].contiguous()).view(*v.shape[:2], -1)
        if self.heads_in_use is None:
            return kernels.add_gated_rows(v, gates, inputs.tokens, self.table, WIDEST_GATE)
        zeros = v.new_zeros(*gates.shape, v.shape[3])  # v has a head for each query head
        rows = kernels.add_gated_rows(zeros, gates, inputs.tokens, self.table, WIDEST_GATE)
        return v + torch.stack([rows[:, :, head] for head in self.heads_in_use], dim=2)
