"""Measures the mean cosine between a sequence's tokens, and their spread."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts
from pretrain.model.streams import residual_stream


class SmoothingMeter(nn.Module):
    def __init__(self, block: nn.Module, layer: int, parts: Parts) -> None:
        super().__init__()
        self.block = block
        self.tp = parts.axes.tp
        self.cp = parts.axes.cp
        self.reduce_streams = residual_stream(parts, layer).reduce

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        output = self.block(x, inputs)
        if torch.is_grad_enabled():
            inputs.extras.statistics["smoothing"] = self._measure(output.detach(), inputs)
        return output

    def _measure(self, output: Tensor, inputs: Inputs) -> Tensor:
        """The sums over rows of the cosine and the spread, and the count of rows."""
        hidden = self.tp.all_gather_seq(self.reduce_streams(output))
        hidden = hidden.view(*inputs.padding_mask.shape, -1).to(inputs.cos.dtype)  # [rows, positions, dim]

        def over_sequence(values: Tensor) -> Tensor:
            return self.cp.total(values * inputs.padding_mask.unsqueeze(-1))  # [rows, dim]

        directions = over_sequence(F.normalize(hidden, dim=-1))
        total = over_sequence(hidden)
        squares = over_sequence(hidden.square())
        count = over_sequence(torch.ones_like(hidden))
        has_pairs = count[:, 0] > 1
        count = count.clamp(min=2)

        # |Σ u|² is n plus the sum of the cosines of all n (n - 1) ordered pairs.
        cosine = (directions.square().sum(-1) - count[:, 0]) / (count * (count - 1))[:, 0]
        spread = (squares / count - (total / count).square()).clamp(min=0).sqrt().mean(-1)
        return (torch.stack([cosine, spread, torch.ones_like(cosine)]) * has_pairs).sum(1)
