"""Counts how often each token enters the embedding."""

from torch import Tensor, nn

from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts


class TokenCounter(nn.Module):
    def __init__(self, embedding: nn.Module, layer: int, parts: Parts) -> None:
        super().__init__()
        self.embedding = embedding
        self.vocabulary = parts.config.model.vocabulary
        self.counts_tokens = parts.axes.tp.group.rank == 0  # all tensor ranks see the same ones

    def forward(self, x: None, inputs: Inputs) -> Tensor:
        if self.counts_tokens:
            ids = inputs.tokens.flatten()
            counts = ids.new_zeros(self.vocabulary).scatter_add_(0, ids, inputs.padding_mask.flatten().long())
            inputs.extras.statistics["occurrences"] = counts
        return self.embedding(x, inputs)
