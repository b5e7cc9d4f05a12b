"""AdaTape, made causal: each position reads for itself, and adds the reads to itself."""

import math

import torch
from torch import Tensor, nn

from pretrain import kernels
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts


class Tape(nn.Module):
    def __init__(self, block: nn.Module, layer: int, parts: Parts) -> None:
        super().__init__()
        model = parts.config.model
        self.block = block
        self.tape = model.tape
        self.tp = parts.axes.tp
        self.bank = parts["bank"]
        self.norm = parts["norm"]
        self.gate_up = parts.linear("gate", "up")
        self.down = parts.linear("down")
        self.key_size = max(1, model.dim // model.heads)
        self.eps = model.norm_eps
        copies = 1 if self.tp.splits_tokens else self.tp.group.size  # ranks that read for each token
        self.ponder_weight = model.tape.ponder_loss / (parts.config.data.seq_len * copies)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        x = self.block(x, inputs)
        reads, active, ponder = self.read(x)
        emitted = kernels.joined_swiglu(self.gate_up(reads.flatten(0, 1).to(x.dtype)))
        summed = (emitted.view(*active.shape, -1) * active.unsqueeze(-1)).sum(0)  # `down` is linear
        padding_mask = self.tp.own_tokens(inputs.padding_mask.flatten())
        inputs.extras.add_loss((ponder * padding_mask).sum() * inputs.sequence_weight * self.ponder_weight)
        inputs.extras.statistics["tape"] = torch.stack([(active * padding_mask).sum(), padding_mask.sum()])
        return x + self.down(summed)

    def read(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Reads [reads, tokens, dim], whether each was made before the halt, and each token's ponder loss."""
        norm = self.norm.to(self.bank.dtype)  # choosing entries, like routing, needs full precision
        bank = kernels.rms_norm(self.bank, norm, self.eps)
        query = kernels.rms_norm(x.to(bank.dtype), norm, self.eps)[:, : self.key_size]
        used = query.new_zeros(len(query), len(bank), dtype=torch.bool)
        halting = query.new_zeros(len(query))
        ponder = query.new_zeros(len(query))
        reads = []
        active = []
        for _ in range(self.tape.reads):
            scores = (query @ bank[:, : self.key_size].T).detach().masked_fill(used, -math.inf)
            chosen = scores.topk(self.tape.entries_per_read).indices
            entries = kernels.embedding(chosen, bank)  # [tokens, entries, dim]
            scores = (entries[..., : self.key_size] * query.unsqueeze(1)).sum(-1)
            weights = (scores / math.sqrt(self.key_size)).softmax(-1)
            reads.append((weights.unsqueeze(-1) * entries).sum(1))
            active.append(halting < self.tape.threshold)
            ponder = ponder + (1 - weights.square().sum(-1)) * active[-1]
            halting = halting + weights.detach().amax(-1)
            used.scatter_(1, chosen, True)
            query = (query + reads[-1][:, : self.key_size]) / 2
        return torch.stack(reads), torch.stack(active), ponder
