"""Gated DeltaNet, KDA, Mamba-2 and LFM2's gated convolution: mixers with a state of constant size.

Under `tp` a rank computes its own heads for all tokens. The thin projections, with a row for each head, are
not split: a rank applies them to its part of the stream, and their few outputs are gathered.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain import kernels
from pretrain.kernels.backends import fla
from pretrain.kernels.precision import upcast
from pretrain.model.cache import State
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts
from pretrain.model.short_conv import ShortConv, earlier_in_document
from pretrain.parallel.recurrent import recurrence_across_ranks


class Recurrent(nn.Module):
    """What the three recurrent layers share. Heads are [tokens, this rank's heads, features]."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.tp = parts.axes.tp
        self.cp = parts.axes.cp.group
        self.rule = parts.spec.rule
        self.all = parts.spec.sizes
        self.own = self.all.on_rank(self.tp.group.size)
        first_head = parts.first_row("a_log")
        self.own_heads = slice(first_head, first_head + self.own.heads)
        self.copies = self.tp.group.size * self.own.heads // self.all.heads  # ranks with the same heads
        self.key_head_of = self._key_heads_in_use(parts.first_row("key") // self.own.key_dim)

        self.conv = ShortConv(parts, "query_conv", "key_conv", "value_conv", silu=True)
        self.a_log = parts["a_log"]
        self.dt_bias = parts["dt_bias"]
        self.output_norm = parts["output_norm"]
        self.eps = parts.config.model.norm_eps
        self.output = parts.linear("output")
        if self.a_log.is_cuda:
            fla.say_if_missing()

    def _key_heads_in_use(self, first_key: int) -> list[int] | None:
        """Where `tp` cuts through groups of heads: the key head that each of this rank's heads reads."""
        group = self.all.heads // self.all.key_heads
        if self.own.key_heads == 1 or self.own.heads == self.own.key_heads * group:
            return None
        return [head // group - first_key for head in range(self.own_heads.start, self.own_heads.stop)]

    def by_head(self, thin: Tensor) -> Tensor:
        """A thin projection's output -> [all tokens, its matrices, this rank's heads], in fp32."""
        gathered = self.tp.all_gather_seq(thin).unflatten(1, (-1, self.all.heads))
        return upcast(gathered[..., self.own_heads])

    def convolved_heads(self, qkv: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        own = self.own
        q, k, v = self.conv(qkv, inputs).split([own.keys, own.keys, own.values], 1)
        q, k = (x.unflatten(1, (own.key_heads, -1)) for x in (q, k))
        if self.key_head_of:
            q, k = (torch.stack([x[:, head] for head in self.key_head_of], 1) for x in (q, k))
        return q, k, v.unflatten(1, (own.heads, -1))

    def time_step(self, projected: Tensor) -> Tensor:
        """Δ, for [tokens, heads, 1 or key_dim]."""
        return F.softplus(projected + upcast(self.dt_bias).view(self.own.heads, -1))

    def scan(self, q: Tensor, k: Tensor, v: Tensor, step: Tensor, beta: Tensor, inputs: Inputs) -> Tensor:
        by_token = q, k, v, step * -self.a_log.exp()[:, None], beta
        if inputs.cache is not None:
            return inputs.cache.recur_rows(self, self._continued, *by_token)
        q, k, v, log_decay, beta = (x.unflatten(0, inputs.tokens.shape) for x in by_token)
        earlier = earlier_in_document(inputs)
        resets = None if earlier is None else earlier == 0
        if self.cp.size > 1:
            out = recurrence_across_ranks(self.cp, self.rule, q, k, v, log_decay, beta, resets)
        else:
            out, _ = kernels.recurrence(self.rule, q, k, v, log_decay, beta, resets)
        return out.flatten(0, 1)

    def _continued(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: State
    ) -> tuple[Tensor, Tensor]:
        return kernels.recurrence(self.rule, q, k, v, log_decay, beta, None, state)

    def project_out(self, heads: Tensor) -> Tensor:
        """The ranks' terms are summed, so those with the same heads each give a share."""
        return self.output((heads if self.copies == 1 else heads / self.copies).flatten(1))


class GatedDeltaNet(Recurrent):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.inputs = parts.linear("query", "key", "value", "gate")
        self.gates = parts.linear("decay", "beta")
        self.eps = parts.spec.keys.norm_eps
        self.doubles_beta = parts.spec.keys.negative_eigenvalues

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        qkv, gate = self.inputs(x).split([self.own.channels, self.own.values], 1)
        decay, beta = self.by_head(self.gates(x)).unbind(1)
        beta = 2 * beta.sigmoid() if self.doubles_beta else beta.sigmoid()
        out = self.scan(*self.convolved_heads(qkv, inputs), self.time_step(decay[..., None]), beta, inputs)
        return self.project_out(
            kernels.gated_norm(out, gate.view_as(out), self.output_norm, self.eps, "silu")
        )


class KimiDeltaAttention(Recurrent):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.inputs = parts.linear("query", "key", "value")
        self.down = parts.linear("decay_down", "gate_down")
        self.decay = parts.linear("decay")
        self.gate = parts.linear("gate")
        self.beta = parts.linear("beta")

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        q, k, v = self.convolved_heads(self.inputs(x), inputs)
        for_decay, for_gate = (half.contiguous() for half in self.down(x).chunk(2, 1))
        step = self.time_step(self.decay(for_decay).view_as(k))
        out = self.scan(q, k, v, step, self.by_head(self.beta(x))[:, 0].sigmoid(), inputs)
        gate = self.gate(for_gate).view_as(out)
        return self.project_out(kernels.gated_norm(out, gate, self.output_norm, self.eps, "sigmoid"))


class Mamba2(Recurrent):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.inputs = parts.linear("query", "key", "value", "gate")
        self.decay = parts.linear("decay")
        self.skip = parts["skip"]
        self.min_step = parts.spec.keys.min_step
        self.max_step = parts.spec.keys.max_step
        self.group_heads = self.all.heads // self.all.key_heads

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        qkv, gate = self.inputs(x).split([self.own.channels, self.own.values], 1)
        q, k, v = self.convolved_heads(qkv, inputs)
        step = self.time_step(self.by_head(self.decay(x)).transpose(1, 2))
        if self.min_step or self.max_step:
            step = step.clamp(self.min_step, self.max_step)
        out = torch.addcmul(self.scan(q, k, v, step, step[..., 0], inputs), v, self.skip[:, None])
        if self.own.heads != self.own.key_heads * self.group_heads:
            return self.project_out(self._norm_across_ranks(out, gate))
        groups = len(out), self.own.key_heads, -1
        weight = self.output_norm.view(groups[1:])
        normed = kernels.gated_norm(out.reshape(groups), gate.view(groups), weight, self.eps, "silu_first")
        return self.project_out(normed)

    def _norm_across_ranks(self, out: Tensor, gate: Tensor) -> Tensor:
        """For groups whose heads lie on several ranks."""
        gated = kernels.joined_swiglu(torch.cat([gate, out.flatten(1)], 1)).view_as(out)
        unit = kernels.split_rms_norm(gated, out.new_ones(out.shape[2]), self.eps, self._mean_in_group)
        return unit.flatten(1) * self.output_norm

    def _mean_in_group(self, own: Tensor) -> Tensor:
        """A value for each token and each of this rank's heads -> the mean over that head's group."""
        others = self.own_heads.start, self.all.heads - self.own_heads.stop
        everyone = self.tp.all_reduce(F.pad(own.flatten(1), others)) / self.copies
        means = everyone.unflatten(1, (-1, self.group_heads)).mean(2, keepdim=True)
        return means.expand(-1, -1, self.group_heads).flatten(1)[:, self.own_heads].reshape(own.shape)


class GatedConv(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.inputs = parts.linear("key", "gate", "value")
        self.conv = ShortConv(parts, "conv")
        self.output = parts.linear("output")

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        key, gate, value = self.inputs(x).chunk(3, 1)
        return self.output(gate * self.conv(key * value, inputs))
