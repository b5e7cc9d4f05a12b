"""The sparse feed-forward layer: each token visits a few of many experts."""

import torch
from torch import Tensor, nn

from pretrain import kernels
from pretrain.model.activations import activation
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts
from pretrain.model.router import Router, Routing


class MixtureOfExperts(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.moe = parts.config.model.moe
        self.tp = parts.axes.tp
        self.ep = parts.axes.ep
        matrices, self.activation = activation(parts.config.model)
        self.router = Router(parts)
        self.prefix = parts.prefix
        self.logical_to_physical: Tensor | None = (
            None  # each expert's place in the stacks: see engine/placement.py
        )
        self.gate_up = parts.linear(*(f"experts.{name}" for name in matrices))
        self.down = parts.linear("experts.down")
        if self.moe.shared_experts:
            self.shared_gate_up = parts.linear(*(f"shared.{name}" for name in matrices))
            self.shared_down = parts.linear("shared.down")
        self.shared_gate = parts.get("shared_gate")
        # Both are linear, so each tp rank applies them to its own term of the sum.
        self.to_latent = parts.linear("to_latent") if self.moe.latent_dim else nn.Identity()
        self.from_latent = parts.linear("from_latent") if self.moe.latent_dim else nn.Identity()

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        x = self.tp.all_gather_seq(x)
        routing = self.router(x, inputs)
        slots, counts, rows = self._sort_by_expert(routing)
        sorted_x = kernels.permute(self.to_latent(x), slots, rows)
        results, shared = self.ep.dispatch(sorted_x, counts, self._routed, lambda: self._shared(x))
        mixed = self.from_latent(kernels.combine(results, slots, routing.gates))
        inputs.extras.add_loss(routing.aux_loss)
        inputs.extras.statistics["moe"] = routing.statistics
        return self.tp.reduce_scatter_seq(mixed if shared is None else mixed + shared)

    def _sort_by_expert(self, routing: Routing) -> tuple[Tensor, Tensor, int]:
        """Each choice's row among the sorted ones (-1 if dropped), each expert's rows, and their total."""
        dropped = self.moe.experts  # sorts after every expert
        experts = (
            routing.experts if self.logical_to_physical is None else self.logical_to_physical[routing.experts]
        )
        experts = experts if routing.kept is None else experts.where(routing.kept, dropped)
        choices = experts.flatten()
        ordered, order = choices.sort(stable=True)
        edges = torch.searchsorted(ordered, torch.arange(dropped + 1, device=order.device))
        counts = edges.diff()
        slots = torch.empty_like(order)
        slots = slots.scatter_(0, order, torch.arange(len(order), device=order.device)).view_as(experts)
        if routing.kept is None:
            return slots, counts, slots.numel()
        return slots.where(routing.kept, -1), counts, int(counts.sum())

    def _routed(self, x: Tensor, counts: Tensor) -> Tensor:
        return self.down.grouped(self.activation(self.gate_up.grouped(x, counts)), counts)

    def _shared(self, x: Tensor) -> Tensor | None:
        if not self.moe.shared_experts:
            return None
        out = self.shared_down.local(self.activation(self.shared_gate_up.local(x)))
        if self.shared_gate is None:
            return out
        return out * kernels.linear(x, self.shared_gate.to(x.dtype)).sigmoid()
