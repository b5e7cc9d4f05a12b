"""The block that predicts the token after next."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from pretrain.model.ends import Embedding, Head
from pretrain.model.inputs import Extras, Inputs
from pretrain.model.parts import Parts


class MultiTokenBlock(nn.Module):
    """It only adds a loss. The head still reads the last layer's output, which passes through."""

    def __init__(self, block: nn.Module, layer: int, parts: Parts) -> None:
        super().__init__()
        self.block = block
        self.join = parts.linear("join")
        self.loss_weight = parts.config.model.mtp_loss
        self.embedding_norm = parts.norm("embedding_norm")
        self.hidden_norm = parts.norm("hidden_norm")
        shared = replace(parts, prefix="")  # the model's own tables
        self.embedding = Embedding(shared)
        self.head = Head(shared, parts.norm("final_norm"))

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        if "mtp_targets" not in inputs.fields:  # outside training
            return x
        shifted = inputs._replace(
            tokens=inputs.fields["mtp_tokens"],
            targets=inputs.fields["mtp_targets"],
            token_weight=inputs.token_weight * self.loss_weight,
            extras=Extras(),
        )
        embedded = self.embedding_norm(self.embedding.look_up(shifted))
        joined = self.join(torch.cat([embedded, self.hidden_norm(x)], -1))
        self.head.score(self.block(joined, inputs), shifted)

        assert shifted.extras.loss is not None
        inputs.extras.add_loss(shifted.extras.loss)
        losses = shifted.extras.statistics["losses"]
        inputs.extras.statistics["mtp"] = torch.stack([losses.sum(), (shifted.targets >= 0).sum()])
        return x
