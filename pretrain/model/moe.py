"""The sparse feed-forward layer: each token visits a few of many experts."""

from torch import Tensor, nn

from pretrain import kernels
from pretrain.arch.feed_forward import MOST_SENT
from pretrain.model.activations import activation
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts
from pretrain.model.router import Router, Routing
from pretrain.parallel.expert import Buffers


class MixtureOfExperts(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.moe = parts.config.model.moe
        self.tp = parts.axes.tp
        self.ep = parts.axes.ep
        self.ep_buffers = Buffers()  # the engine sets them for a training step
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
        results, slots, shared, most_sent = self.ep.dispatch(
            self.to_latent(x),
            self._choices(routing, inputs),
            self.moe.experts,
            routing.most_kept,
            self.ep_buffers,
            self._routed,
            lambda: self._shared(x),
        )
        mixed = self.from_latent(kernels.combine(results, slots, routing.gates))
        inputs.extras.add_loss(routing.aux_loss)
        inputs.extras.statistics["moe"] = routing.statistics
        if most_sent is not None:
            inputs.extras.statistics[MOST_SENT] = most_sent
        return self.tp.reduce_scatter_seq(mixed if shared is None else mixed + shared)

    def _choices(self, routing: Routing, inputs: Inputs) -> Tensor:
        """[tokens, top_k]: the chosen experts' places in the stacks, or -1 for a choice that is dropped."""
        experts = routing.experts
        if self.logical_to_physical is not None:
            experts = self.logical_to_physical[experts]
        if routing.kept is not None:
            return experts.where(routing.kept, -1)
        if self.ep.group.size > 1:  # padding tokens are alike, and would all crowd into one rank's buffer
            return experts.where(inputs.padding_mask.reshape(-1, 1), -1)
        return experts

    def _routed(self, x: Tensor, counts: Tensor) -> Tensor:
        return self.down.grouped(self.activation(self.gate_up.grouped(x, counts)), counts)

    def _shared(self, x: Tensor) -> Tensor | None:
        if not self.moe.shared_experts:
            return None
        out = self.shared_down.local(self.activation(self.shared_gate_up.local(x)))
        if self.shared_gate is None:
            return out
        return out * kernels.linear(x, self.shared_gate.to(x.dtype)).sigmoid()
