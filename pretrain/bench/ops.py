"""Times each op, forward and backward, tuned and in plain torch, at the sizes of one rank's micro-batch."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from pretrain import kernels
from pretrain.comm.group import Group
from pretrain.config import Config
from pretrain.config.newton_schulz import coefficients
from pretrain.kernels.ops import updates
from pretrain.kernels.ops.fp8 import ROLES, Fp8Linear
from pretrain.kernels.ops.recurrence import RULES
from pretrain.kernels.peak import synchronize
from pretrain.kernels.precision import accumulation_dtype
from pretrain.model.activations import activation
from pretrain.registry import ATTENTIONS

Choice = Literal["auto", "reference"]
CHOICES: tuple[Choice, ...] = ("auto", "reference")
MOST_HEAD_TOKENS = 8192  # the reference holds all the logits, several times over


class Op(NamedTuple):
    name: str
    run: Callable[[], object]
    flops: float = 0  # of the plain algorithm; 0 where memory sets the pace


class OpTime(NamedTuple):
    name: str
    flops: float
    seconds: float
    reference_seconds: float


class _Ops:
    def __init__(self, config: Config, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config
        self.device = device
        self.dtype = dtype
        self.rows = min(config.train.micro_batch_size, config.train.global_batch)
        self.length = -(-config.data.seq_len // config.parallel.cp)
        self.tokens = self.rows * self.length

    def __iter__(self) -> Iterator[Op]:
        yield from self._attention()
        yield from self._recurrences()
        yield from self._dense()
        yield from self._head()
        yield from self._experts() if self.config.model.moe.experts else ()
        yield from self._updates()

    def _part(self, size: int) -> int:
        return -(-size // self.config.parallel.tp)

    def _values(self, *shape: int, wide: bool = False) -> Tensor:
        return torch.randn(
            shape, device=self.device, dtype=accumulation_dtype(self.dtype) if wide else self.dtype
        )

    def _input(self, *shape: int) -> Tensor:
        return self._values(*shape).requires_grad_()

    def _weight(self, *shape: int) -> Tensor:
        weight = nn.Parameter(self._values(*shape) * shape[-1] ** -0.5)
        weight.grad_dtype = accumulation_dtype(self.dtype)
        weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        return weight

    def _both_ways(self, op: Callable[..., Any], *arguments: Any) -> Callable[[], None]:
        seeds: list[Tensor] = []

        def run() -> None:
            results = op(*arguments)
            results = [x for x in ([results] if isinstance(results, Tensor) else results) if x.requires_grad]
            seeds[:] = seeds or [torch.ones_like(x) for x in results]
            torch.autograd.backward(results, seeds)
            for x in arguments:
                if isinstance(x, Tensor) and not isinstance(x, nn.Parameter):
                    x.grad = None

        return run

    def _attention(self) -> Iterator[Op]:
        model = self.config.model
        size = self.config.model.head_size
        q = self._input(self.rows, self.length, self._part(model.heads), size)
        key_heads = self._part(model.key_heads) if model.key_heads % self.config.parallel.tp == 0 else 1
        k, v = (self._input(self.rows, self.length, key_heads, size) for _ in range(2))
        weight = self._weight(size) if model.qk_norm else None
        angles = self._values(self.length, model.rope_size // 2, wide=True)
        yield Op("norm_rope", self._both_ways(kernels.norm_rope, q, weight, 1e-5, angles.cos(), angles.sin()))
        sinks = self._weight(q.shape[2]) if model.attention_sinks else None
        options = kernels.AttentionOptions(model.attention_scale, model.attention_softcap)
        attend = self._both_ways(kernels.attention, q, k, v, None, options, sinks)
        yield Op("attention", attend, 6 * q.numel() * self.length)

    def _recurrences(self) -> Iterator[Op]:
        model = self.config.model
        for rule in (rule for rule in RULES if rule in model.attention_kinds):
            spec = ATTENTIONS[rule](model, 0)
            sizes = spec.sizes.on_rank(self.config.parallel.tp)
            by_token = self.rows, self.length
            q, k = (self._input(*by_token, sizes.key_heads, sizes.key_dim) for _ in range(2))
            v = self._input(*by_token, sizes.heads, sizes.value_dim)
            log_decay = -0.1 * self._values(*by_token, sizes.heads, spec.decays_per_head, wide=True).abs()
            beta = self._values(*by_token, sizes.heads, wide=True).sigmoid()
            gates = log_decay.requires_grad_(), beta.requires_grad_()
            flops = self.tokens * spec.mixing_flops(self.length) * sizes.heads / spec.sizes.heads
            yield Op(rule, self._both_ways(kernels.recurrence, rule, q, k, v, *gates), flops)

    def _dense(self) -> Iterator[Op]:
        model = self.config.model
        tokens = self.tokens
        width = self._part(self.config.model.ffn_dim)
        x = self._input(tokens, model.dim)
        branch = self._input(tokens, model.dim)
        norm = self._weight(model.dim)
        keys = torch.arange(tokens, device=self.device)
        dropout = kernels.Dropout(model.dropout, keys) if model.dropout else None
        if model.norm == "layer":
            yield Op(
                "layer_norm", self._both_ways(kernels.layer_norm, x, norm, self._weight(model.dim), 1e-5)
            )
        else:
            yield Op("add_rms_norm", self._both_ways(kernels.add_rms_norm, x, branch, norm, 1e-5, dropout))
        weight = self._weight(width, model.dim)
        yield Op("linear", self._both_ways(kernels.linear, x, weight), 6 * x.numel() * width)
        if self.config.train.precision == "fp8":
            linear = Fp8Linear(
                {}, "weight", torch.zeros(len(ROLES), 2, dtype=torch.float64, device=self.device)
            )
            yield Op(
                "linear_fp8",
                self._both_ways(kernels.joined_linear, x, [weight], (), linear),
                6 * x.numel() * width,
            )
        matrices, function = activation(model)
        yield Op(model.activation, self._both_ways(function, self._input(tokens, len(matrices) * width)))

    def _head(self) -> Iterator[Op]:
        model = self.config.model
        z_loss = self.config.train.z_loss
        x = self._input(min(self.tokens, MOST_HEAD_TOKENS), model.dim)
        head = self._weight(self._part(model.vocabulary), model.dim)
        targets = torch.randint(len(head), (len(x),), device=self.device)
        scale = self._values(wide=True)
        options = (
            kernels.CrossEntropy(z_loss, model.logit_softcap),
            kernels.VocabularyShard(Group(), len(head)),
            True,
        )
        loss = self._both_ways(kernels.head_loss, x, head, targets, scale, *options)
        yield Op("head_loss", loss, 6 * x.numel() * len(head))

    def _experts(self) -> Iterator[Op]:
        model = self.config.model
        rows = self.tokens * self.config.model.moe.top_k
        experts = model.moe.experts // self.config.parallel.ep
        width = self._part(model.expert_width)
        x = self._input(self.tokens, model.dim)
        y = self._input(rows, model.dim)
        slots = torch.randperm(rows, device=self.device).view(self.tokens, -1)
        yield Op("permute", self._both_ways(kernels.permute, x, slots, rows))
        counts = torch.bincount(slots.flatten() % experts, minlength=experts)
        matmuls = self._both_ways(kernels.grouped_linear, y, self._weight(experts, width, model.dim), counts)
        yield Op("grouped_linear", matmuls, 6 * y.numel() * width)
        gates = self._values(*slots.shape, wide=True).requires_grad_()
        yield Op("combine", self._both_ways(kernels.combine, y, slots, gates))

    def _updates(self) -> Iterator[Op]:
        model = self.config.model
        optim = self.config.optim
        short, long = sorted((model.dim, model.ffn_dim))
        matrix = self._values(model.ffn_dim, model.dim, wide=True)
        steps = coefficients(optim.ns_preset, optim.ns_iterations)
        flops = len(steps) * 2 * short**2 * (2 * long + short)
        yield Op("newton_schulz", lambda: kernels.newton_schulz_(matrix, steps, self.dtype), flops)
        master, grad, mean, variance = (self._values(short * long, wide=True).abs() for _ in range(4))
        copy = None if master.dtype == self.dtype else master.to(self.dtype)

        rates = updates.rates(self.device, clip=1.0, lr=1e-3, count=100, betas=optim.betas, momentum=0.95)

        def muon() -> None:
            updates.muon_momentum_(grad, mean, rates, True)
            updates.apply_update_(master, grad, rates, 1.0, 1.0, 0.1, copy)

        def adamw() -> None:
            updates.adamw_(master, grad, mean, variance, rates, 1.0, 0.9, 0.95, 1e-8, 0.1, copy)

        yield Op("muon_update", muon)
        yield Op("adamw_update", adamw)


def time_ops(config: Config, device: torch.device, dtype: torch.dtype, repeats: int) -> list[OpTime]:
    """Medians, with the two implementations taking turns after one run to warm up."""

    def seconds(op: Op, choice: Choice) -> float:
        with chosen[choice].in_use():
            synchronize(device)
            start = time.perf_counter()
            op.run()
            synchronize(device)
        return time.perf_counter() - start

    chosen = {choice: kernels.choose(choice, device, dtype, config.train.deterministic) for choice in CHOICES}
    times = []
    for op in _Ops(config, device, dtype):
        rounds = [[seconds(op, choice) for choice in CHOICES] for _ in range(1 + repeats)][1:]
        times.append(OpTime(op.name, op.flops, *map(statistics.median, zip(*rounds, strict=True))))
    return times
