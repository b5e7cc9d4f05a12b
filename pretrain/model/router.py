"""Top-k routing, and three ways to balance it.

Losses and capacity are taken for each sequence, so they depend on neither the layout nor `micro_batch`.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pretrain import kernels
from pretrain.kernels.ops.router import RouterOptions, route
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts


class Routing(NamedTuple):
    experts: Tensor  # [tokens, top_k]
    gates: Tensor  # [tokens, top_k]
    kept: Tensor | None  # [tokens, top_k] bool: within the expert's capacity
    most_kept: int  # a bound on the choices that are kept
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
        self.options = RouterOptions(
            top_k=self.moe.top_k,
            softmax=self.moe.score == "softmax",
            normalize=self.moe.normalize,
            gate_scale=self.moe.gate_scale,
            groups=self.moe.groups,
            top_groups=self.moe.top_groups,
            z_loss=self.moe.router_z_loss > 0,
        )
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
        mask = inputs.padding_mask
        logits = kernels.linear(x.to(weight.dtype), weight, logit_bias).view(*mask.shape, -1)
        choice_bias = None if bias is None else bias.detach()
        experts, gates, totals, tallies = route(logits, choice_bias, mask, self.options._replace(top_k=top_k))
        tally = tallies.sum(0)
        load = tally[:-1]

        counts = self.cp.all_reduce_no_grad_(tallies)[:, :-1]  # [rows, experts], of whole sequences
        aux_loss = (totals * self._loss_weights(counts, inputs, top_k)).sum()
        if bias is not None and self.counts_load:  # makes the bias's gradient each expert's excess load
            aux_loss = aux_loss + (bias * (load * len(load) - load.sum())).sum()

        kept = None
        most_kept = experts.numel()
        dropped = load.new_zeros(1)
        if capacity := self._capacity(inputs, top_k, len(load)):
            kept = self._within(capacity, experts, mask, len(load)).flatten(0, 1)
            most_kept = min(most_kept, len(mask) * len(load) * capacity)
            dropped = (load.sum() - kept.sum()).view(1)
        statistics = torch.cat([tally, dropped, mask.sum(dtype=load.dtype).view(1)])
        return Routing(experts.flatten(0, 1), gates.flatten(0, 1), kept, most_kept, aux_loss, statistics)

    def _capacity(self, inputs: Inputs, top_k: int, expert_count: int) -> int | None:
        """The most choices of a sequence that an expert takes. Generation drops nothing."""
        moe = self.moe
        factor = moe.capacity if torch.is_grad_enabled() else moe.eval_capacity or moe.capacity
        if not factor or inputs.cache is not None:
            return None
        return math.ceil(factor * top_k * self.seq_len / expert_count)

    def _within(self, capacity: int, experts: Tensor, mask: Tensor, expert_count: int) -> Tensor:
        """Capacity fills by position, so no token depends on a later one."""
        is_token = mask.unsqueeze(-1).expand_as(experts)
        chosen = mask.new_zeros(*mask.shape, expert_count).scatter_(-1, experts, is_token)
        return is_token & (self.cp.running_total(chosen).gather(-1, experts) <= capacity)

    def _loss_weights(self, counts: Tensor, inputs: Inputs, top_k: int) -> Tensor:
        """Switch Transformer's balance loss and ST-MoE's z-loss are linear in the router's totals."""
        choices = counts.sum(-1, keepdim=True).clamp_(min=top_k)  # top_k × the length; a padding row's is 0
        weight = inputs.sequence_weight / choices
        balance = self.moe.balance_loss * self.share * counts.shape[-1] * top_k**2
        z_loss = self.moe.router_z_loss * self.share * top_k
        return torch.cat([counts * (balance * weight / choices), z_loss * weight], 1)
