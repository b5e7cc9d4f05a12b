"""Top-k routing, and three ways to balance it.

Losses and capacity are taken for each sequence, so they depend on neither the layout nor `micro_batch`.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pretrain import kernels
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts


class Routing(NamedTuple):
    experts: Tensor  # [tokens, top_k]
    gates: Tensor  # [tokens, top_k]
    kept: Tensor | None  # [tokens, top_k] bool: within the expert's capacity
    aux_loss: Tensor
    statistics: Tensor  # [experts + 3]: each expert's load, then summed entropy, dropped choices and tokens


class Router(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        model = parts.config.model
        self.moe = model.moe
        self.cp = parts.axes.cp
        self.seq_len = parts.config.data.seq_len
        self.weight = parts["router"]
        self.bias = parts.get("balance")
        self.logit_bias = parts.get("router_bias")
        # Every tp rank routes the same tokens, so each takes its part of the layer's share of the losses.
        self.share = 1 / (len(model.sparse_layers) * parts.axes.tp.group.size)
        self.counts_load = parts.axes.tp.group.rank == 0  # a share of a count would not be a whole number

    def forward(self, x: Tensor, inputs: Inputs) -> Routing:
        limit = inputs.routing
        tensors = (self.weight, self.logit_bias, self.bias)
        top_k = limit.top_k if limit else self.moe.top_k
        if not (limit and limit.experts):
            return self._route(x, inputs, top_k, *tensors)
        pool = kernels.to_device(np.array(limit.experts), x.device)
        biases = (None if bias is None else bias[pool] for bias in tensors[1:])
        routing = self._route(x, inputs, top_k, self.weight[pool], *biases)
        loads = routing.statistics.new_zeros(self.moe.experts).index_copy_(0, pool, routing.statistics[:-3])
        return routing._replace(
            experts=pool[routing.experts], statistics=torch.cat([loads, routing.statistics[-3:]])
        )

    def _route(
        self,
        x: Tensor,
        inputs: Inputs,
        top_k: int,
        weight: Tensor,
        logit_bias: Tensor | None,
        bias: Tensor | None,
    ) -> Routing:
        moe = self.moe
        padding_mask = inputs.padding_mask.unsqueeze(-1)
        logits = kernels.linear(x.to(weight.dtype), weight, logit_bias).view(*inputs.tokens.shape, -1)
        softmax = moe.score == "softmax"
        scores = logits.softmax(-1) if softmax else logits.sigmoid()
        experts = (
            self._in_best_groups((scores if bias is None else scores + bias).detach()).topk(top_k).indices
        )
        if not moe.normalize:
            gates = scores.gather(-1, experts)  # [rows, positions, top_k]
        elif softmax:
            gates = logits.gather(-1, experts).softmax(-1)
        else:
            gates = _normalized(scores.gather(-1, experts))
        gates = gates if moe.gate_scale == 1 else gates * moe.gate_scale
        probabilities = (scores if softmax else _normalized(scores)) * padding_mask
        chosen = padding_mask.new_zeros(logits.shape).scatter_(-1, experts, padding_mask.expand_as(experts))
        by_row = chosen.sum(1, dtype=logits.dtype)  # [rows, experts]
        load = by_row.sum(0)

        aux_loss = self._losses(logits, probabilities, self.cp.all_reduce_no_grad_(by_row), inputs, top_k)
        if bias is not None and self.counts_load:  # makes the bias's gradient each expert's excess load
            aux_loss = aux_loss + (bias * (load * len(load) - load.sum())).sum()
        kept = self._within_capacity(chosen, experts, inputs)
        dropped = load.new_zeros(1) if kept is None else (~kept & padding_mask).sum().view(1)
        entropy = torch.special.entr(probabilities.detach()).sum().view(1)
        statistics = torch.cat([load, entropy, dropped, padding_mask.sum(dtype=load.dtype).view(1)])
        kept = None if kept is None else (kept & padding_mask).flatten(0, 1)
        return Routing(experts.flatten(0, 1), gates.flatten(0, 1), kept, aux_loss, statistics)

    def _in_best_groups(self, scores: Tensor) -> Tensor:
        """DeepSeek-V3's group-limited routing: the experts of all other groups get -inf."""
        if self.moe.top_groups == self.moe.groups:
            return scores
        by_group = scores.unflatten(-1, (self.moe.groups, -1))
        merits = by_group.topk(2).values.sum(-1)
        best = merits.topk(self.moe.top_groups).indices
        closed = torch.ones_like(merits, dtype=torch.bool).scatter_(-1, best, False)
        return by_group.masked_fill(closed.unsqueeze(-1), -math.inf).flatten(-2)

    def _within_capacity(self, chosen: Tensor, experts: Tensor, inputs: Inputs) -> Tensor | None:
        """Capacity fills by position, so no token depends on a later one. Generation drops nothing."""
        capacity = (
            self.moe.capacity if torch.is_grad_enabled() else self.moe.eval_capacity or self.moe.capacity
        )
        if not capacity or inputs.cache is not None:
            return None
        most = math.ceil(capacity * experts.shape[-1] * self.seq_len / chosen.shape[-1])
        return self.cp.running_total(chosen).gather(-1, experts) <= most

    def _losses(
        self, logits: Tensor, probabilities: Tensor, counts: Tensor, inputs: Inputs, top_k: int
    ) -> Tensor:
        """Switch Transformer's balance loss and ST-MoE's z-loss. Both are sums over this rank's positions.

        `counts` [rows, experts] covers whole sequences. Constants are gathered first, to keep backward short.
        """
        choices = counts.sum(-1, keepdim=True).clamp_(min=top_k)  # top_k × the length; a padding row's is 0
        weight = inputs.sequence_weight / choices
        factor = self.moe.balance_loss * self.share * logits.shape[-1] * top_k**2
        loss = (probabilities * (counts * factor * weight / choices).unsqueeze(1)).sum()
        if self.moe.router_z_loss:
            by_token = weight * (self.moe.router_z_loss * self.share * top_k) * inputs.padding_mask
            loss = loss + (logits.logsumexp(-1).square() * by_token).sum()
        return loss


def _normalized(sigmoids: Tensor) -> Tensor:
    """All of a token's sigmoids may underflow to 0. The constant is that of DeepSeek-V3 and transformers."""
    return sigmoids / (sigmoids.sum(-1, keepdim=True) + 1e-20)
