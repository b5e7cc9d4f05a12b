"""From a router's logits to each token's experts and gates, and to the sums that balancing needs.

Logits are [sequences, positions, experts], in at least fp32. The sums are for each sequence, and leave out
the positions that `mask` marks as padding.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain.kernels.gradients import Function
from pretrain.kernels.registry import Call, op, primitive
from pretrain.kernels.samples import Samples, samples

TINY = 1e-20  # all of a token's sigmoids may underflow to 0. DeepSeek-V3 and transformers add the same


class RouterOptions(NamedTuple):
    top_k: int
    softmax: bool = True  # or else sigmoid scores
    normalize: bool = True
    gate_scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    z_loss: bool = False  # whether to sum the squared log-sum-exps


# experts, gates: [sequences, positions, top_k]
# totals: [sequences, experts + 1]: each expert's summed probability, then the summed squared log-sum-exp
# tallies: the same shape, with no gradient: each expert's count of tokens, then the summed entropy
Routed = tuple[Tensor, Tensor, Tensor, Tensor]


# The reference, differentiated by autograd


def plain_route(logits: Tensor, bias: Tensor | None, mask: Tensor, options: RouterOptions) -> Routed:
    """`bias` [experts] takes part only in the choice."""
    mask = mask.unsqueeze(-1)
    scores = _scores(logits, options)
    merits = (scores if bias is None else scores + bias).detach()
    experts = _in_best_groups(merits, options).topk(options.top_k).indices
    gates = _gates(logits, scores, experts, options)
    if options.gate_scale != 1:
        gates = gates * options.gate_scale

    probabilities = (scores if options.softmax else _normalized(scores)) * mask
    if options.z_loss:
        squares = (logits.logsumexp(-1, keepdim=True).square() * mask).sum(1)
    else:
        squares = logits.new_zeros(len(logits), 1)
    totals = torch.cat([probabilities.sum(1), squares], 1)

    chosen = mask.expand_as(experts).flatten(1).to(logits.dtype)
    tallies = logits.new_zeros(totals.shape).scatter_add_(1, experts.flatten(1), chosen)
    shares = probabilities.detach()
    tallies[:, -1] = -(shares * shares.clamp(min=TINY).log_()).sum((1, 2))
    return experts, gates, totals, tallies


def _scores(logits: Tensor, options: RouterOptions) -> Tensor:
    return logits.softmax(-1) if options.softmax else logits.sigmoid()


def _in_best_groups(merits: Tensor, options: RouterOptions) -> Tensor:
    """DeepSeek-V3's group-limited routing: the experts of all other groups get -inf."""
    if options.top_groups == options.groups:
        return merits
    by_group = merits.unflatten(-1, (options.groups, -1))
    group_merits = by_group.topk(2).values.sum(-1)
    best = group_merits.topk(options.top_groups).indices
    closed = torch.ones_like(group_merits, dtype=torch.bool).scatter_(-1, best, False)
    return by_group.masked_fill(closed.unsqueeze(-1), -math.inf).flatten(-2)


def _gates(logits: Tensor, scores: Tensor, experts: Tensor, options: RouterOptions) -> Tensor:
    if not options.normalize:
        return scores.gather(-1, experts)
    if options.softmax:
        return logits.gather(-1, experts).softmax(-1)
    return _normalized(scores.gather(-1, experts))


def _normalized(sigmoids: Tensor) -> Tensor:
    return sigmoids / (sigmoids.sum(-1, keepdim=True) + TINY)


# The primitives


@primitive()
def route_forward(
    logits: Tensor, bias: Tensor | None, mask: Tensor, options: RouterOptions
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return plain_route(logits, bias, mask, options)


def _centred(grad: Tensor, shares: Tensor) -> Tensor:
    """Backward through shares that sum to 1 begins with this."""
    return grad - (grad * shares).sum(-1, keepdim=True)


def _through_normalized(grad: Tensor, sigmoids: Tensor) -> Tensor:
    total = sigmoids.sum(-1, keepdim=True) + TINY
    return _centred(grad, sigmoids / total) / total


@primitive()
def route_backward(
    logits: Tensor,
    experts: Tensor,
    mask: Tensor,
    grad_gates: Tensor,
    grad_totals: Tensor,
    options: RouterOptions,
) -> Tensor:
    """The logits' gradient. It computes the scores again, so that only the logits are kept."""
    mask = mask.unsqueeze(-1)
    scores = _scores(logits, options)
    grad_gates = grad_gates * options.gate_scale
    grad_scores = grad_totals[:, None, :-1] * mask

    if options.softmax and options.normalize:  # the gates are a softmax of their own
        gates = _gates(logits, scores, experts, options)
        grad = scores * _centred(grad_scores, scores)
        grad.scatter_add_(-1, experts, gates * _centred(grad_gates, gates))
    elif options.softmax:
        grad = scores * _centred(grad_scores.scatter_add_(-1, experts, grad_gates), scores)
    else:
        if options.normalize:
            grad_gates = _through_normalized(grad_gates, scores.gather(-1, experts))
        grad_scores = _through_normalized(grad_scores, scores).scatter_add_(-1, experts, grad_gates)
        grad = grad_scores * scores * (1 - scores)

    if options.z_loss:
        log_sum = logits.logsumexp(-1, keepdim=True)
        grad += 2 * log_sum * grad_totals[:, None, -1:] * mask * (logits - log_sum).exp()
    return grad.contiguous()


# The ops


class _Route(Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bias: Tensor | None, mask: Tensor, options: RouterOptions
    ) -> Routed:
        experts, gates, totals, tallies = route_forward(logits, bias, mask, options)
        ctx.save_for_backward(logits, experts, mask)
        ctx.mark_non_differentiable(experts, tallies)
        ctx.options = options
        return experts, gates, totals, tallies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _, grad_gates, grad_totals, _ = grads
        logits, experts, mask = ctx.saved_tensors
        return route_backward(logits, experts, mask, grad_gates, grad_totals, ctx.options), None, None, None


@op(plain_route)
def route(logits: Tensor, bias: Tensor | None, mask: Tensor, options: RouterOptions) -> Routed:
    return _Route.apply(logits, bias, mask, options)


# Sample calls, on which a backend's kernels are checked


@samples("route_forward", "route_backward")
def _router_samples(make: Samples) -> Iterator[Call]:
    """Tokens repeat, since among thousands some near tie would fall otherwise in float64."""
    logits = make.sums(2, 23, 12)[:, torch.arange(make.rows, device=make.device) % 23]
    bias = 0.1 * make.sums(12)
    mask = make.integers(0, 8, 2, make.rows) > 0
    for options in (
        RouterOptions(3, z_loss=True),
        RouterOptions(2, normalize=False, gate_scale=2.5),
        RouterOptions(3, softmax=False, gate_scale=2.5, groups=4, top_groups=2),
        RouterOptions(1, softmax=False, normalize=False, z_loss=True),
    ):
        yield "route_forward", logits, None, mask, options
        yield "route_forward", logits, bias, mask, options
        experts, gates, totals, _ = plain_route(logits, bias, mask, options)
        yield (
            "route_backward",
            logits,
            experts,
            mask,
            make.sums(*gates.shape),
            make.sums(*totals.shape),
            options,
        )
