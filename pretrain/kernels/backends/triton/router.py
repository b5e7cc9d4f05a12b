"""The router in one pass each way. A program takes a few tokens of one sequence, with all their experts."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import (
    GRID_HEIGHT,
    block_for,
    blocks,
    load_fp32,
    packed,
    program,
    span,
)
from pretrain.kernels.ops.router import TINY, RouterOptions

_TINY = tl.constexpr(TINY)
_TILE = 2048  # logits in a program
# The options are no constants, so that the start-up check compiles few binaries.
_VARYING = ["positions", "experts", "top_k", "softmax", "normalize", "z_loss"]
_LOWEST = tl.constexpr(float("-inf"))


@triton.jit
def _scores(Logits, tokens, is_token, experts, softmax, EXPERTS: tl.constexpr):
    """The logits, their log-sum-exp, and the scores, which are 0 past the last expert."""
    columns = tl.arange(0, EXPERTS)[None, :]
    logits = load_fp32(Logits + tokens * experts + columns, is_token & (columns < experts))
    logits = tl.where(columns < experts, logits, _LOWEST)
    largest = tl.max(logits, 1, keep_dims=True)
    powers = tl.exp(logits - largest)
    total = tl.sum(powers, 1, keep_dims=True)
    scores = powers / total if softmax else tl.sigmoid(logits)
    return logits, largest + tl.log(total), scores


@triton.jit
def _best(merits, is_open, EXPERTS: tl.constexpr):
    """Each token's largest open merit, and the first column that has it."""
    largest = tl.max(tl.where(is_open, merits, _LOWEST), 1, keep_dims=True)
    columns = tl.arange(0, EXPERTS)[None, :]
    return largest, tl.min(tl.where(is_open & (merits == largest), columns, EXPERTS), 1, keep_dims=True)


@triton.jit
def _in_best_groups(merits, is_expert, groups, top_groups, group_size, EXPERTS: tl.constexpr):
    """Which experts lie in a token's best groups. A group's merit is the sum of its two best."""
    columns = tl.arange(0, EXPERTS)[None, :]
    group_of = columns // group_size
    group_merits = tl.zeros_like(merits)
    for group in range(groups):
        first, column = _best(merits, group_of == group, EXPERTS)
        second, _ = _best(merits, (group_of == group) & (columns != column), EXPERTS)
        group_merits = tl.where(group_of == group, first + second, group_merits)
    group_merits = tl.where(group_merits == group_merits, group_merits, _LOWEST)

    is_open = is_expert
    for _group in range(top_groups):
        _, column = _best(group_merits, is_open, EXPERTS)
        is_open &= group_of != column // group_size
    return is_expert & ~is_open


@triton.jit
def _gates(logits, scores, chosen, softmax, normalize):
    """In the chosen experts' columns, and 0 elsewhere. Then what they were divided by."""
    if softmax & normalize:
        own = tl.where(chosen, logits, _LOWEST)
        shares = tl.exp(own - tl.max(own, 1, keep_dims=True))
    else:
        shares = tl.where(chosen, scores, 0.0)
    total = tl.sum(shares, 1, keep_dims=True) + _TINY
    return shares / total if normalize else shares, total


@triton.jit(do_not_specialize=[*_VARYING, "groups", "top_groups"])
def _forward(
    Logits, Bias, Mask, Chosen, Gates, Totals, Tallies,
    positions, experts, top_k, gate_scale, groups, top_groups,
    softmax, normalize, z_loss,
    TOKENS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Totals and Tallies get a row of partial sums from each program."""
    position = span(program(0), TOKENS)[:, None]
    tokens = program(1) * positions + position
    is_token = position < positions
    columns = tl.arange(0, EXPERTS)[None, :]
    logits, log_sum, scores = _scores(Logits, tokens, is_token, experts, softmax, EXPERTS)

    merits = scores
    if Bias is not None:
        merits += load_fp32(Bias + columns, columns < experts)
    merits = tl.where(merits == merits, merits, _LOWEST)  # a run that has diverged still needs valid choices
    is_open = tl.broadcast_to(columns < experts, (TOKENS, EXPERTS))
    if top_groups < groups:
        is_open = _in_best_groups(merits, is_open, groups, top_groups, experts // groups, EXPERTS)

    order = tl.full((TOKENS, EXPERTS), -1, tl.int32)  # of the chosen experts, best first
    for choice in range(top_k):
        _, column = _best(merits, is_open & (order < 0), EXPERTS)
        order = tl.where(columns == column, choice, order)
    chosen = order >= 0
    gates, _total = _gates(logits, scores, chosen, softmax, normalize)
    tl.store(Chosen + tokens * top_k + order, tl.broadcast_to(columns, (TOKENS, EXPERTS)), is_token & chosen)
    tl.store(Gates + tokens * top_k + order, gates * gate_scale, is_token & chosen)

    counted = tl.load(Mask + tokens, is_token, other=0).to(tl.float32)
    probabilities = scores if softmax else scores / (tl.sum(scores, 1, keep_dims=True) + _TINY)
    probabilities *= counted
    entropy = tl.where(probabilities == 0, 0.0, -probabilities * tl.log(probabilities))
    row = (program(1) * tl.num_programs(0) + program(0)) * (experts + 1)
    tl.store(Totals + row + columns, tl.sum(probabilities, 0, keep_dims=True), columns < experts)
    tl.store(Totals + row + experts, tl.where(z_loss != 0, tl.sum(log_sum * log_sum * counted), 0.0))
    tl.store(
        Tallies + row + columns, tl.sum(tl.where(chosen, counted, 0.0), 0, keep_dims=True), columns < experts
    )
    tl.store(Tallies + row + experts, tl.sum(entropy))


def _flags(options: RouterOptions) -> tuple[int, int, int]:
    return int(options.softmax), int(options.normalize), int(options.z_loss)


def _tile(experts: int) -> tuple[int, int]:
    """Tokens and columns."""
    columns = max(block_for(experts, 2**20), 16)
    return max(_TILE // columns, 1), columns


@TRITON.kernel
def route_forward(logits: Tensor, bias: Tensor | None, mask: Tensor, options: RouterOptions) -> Any:
    sequences, positions, experts = logits.shape
    if sequences > GRID_HEIGHT:
        return NotImplemented
    tile = _tile(experts)
    programs = blocks(positions, tile[0])
    chosen = logits.new_empty(sequences, positions, options.top_k, dtype=torch.int64)
    gates = logits.new_empty(chosen.shape)
    totals = logits.new_empty(sequences, programs, experts + 1)
    tallies = torch.empty_like(totals)
    _forward[programs, sequences](
        *packed(logits, bias, mask), chosen, gates, totals, tallies,
        positions, experts, options.top_k, float(options.gate_scale), options.groups, options.top_groups,
        *_flags(options), *tile,
        num_warps=8,
    )  # fmt: skip
    return chosen, gates, totals.sum(1), tallies.sum(1)


@triton.jit
def _centred(grad, shares):
    return grad - tl.sum(grad * shares, 1, keep_dims=True)


@triton.jit(do_not_specialize=_VARYING)
def _backward(
    Logits, Chosen, Mask, GradGates, GradTotals, GradLogits, positions, experts, top_k, gate_scale,
    softmax, normalize, z_loss,
    TOKENS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    position = span(program(0), TOKENS)[:, None]
    tokens = program(1) * positions + position
    is_token = position < positions
    columns = tl.arange(0, EXPERTS)[None, :]
    logits, log_sum, scores = _scores(Logits, tokens, is_token, experts, softmax, EXPERTS)

    # The gates' gradients, in their experts' columns.
    chosen = tl.zeros((TOKENS, EXPERTS), tl.int1)
    grad_gates = tl.zeros((TOKENS, EXPERTS), tl.float32)
    for choice in range(top_k):
        is_choice = columns == tl.load(Chosen + tokens * top_k + choice, is_token, other=0)
        grad_gate = gate_scale * load_fp32(GradGates + tokens * top_k + choice, is_token)
        grad_gates = tl.where(is_choice, grad_gate, grad_gates)
        chosen |= is_choice
    gates, gate_total = _gates(logits, scores, chosen, softmax, normalize)

    counted = tl.load(Mask + tokens, is_token, other=0).to(tl.float32)
    of_sequence = GradTotals + program(1) * (experts + 1)
    grad_probabilities = load_fp32(of_sequence + columns, columns < experts) * counted
    if softmax & normalize:
        grad = scores * _centred(grad_probabilities, scores) + gates * _centred(grad_gates, gates)
    elif softmax:
        grad = scores * _centred(grad_probabilities + grad_gates, scores)
    else:
        if normalize:
            grad_gates = tl.where(chosen, _centred(grad_gates, gates) / gate_total, 0.0)
        total = tl.sum(scores, 1, keep_dims=True) + _TINY
        grad = (_centred(grad_probabilities, scores / total) / total + grad_gates) * scores * (1 - scores)
    if z_loss:
        grad += 2 * log_sum * tl.load(of_sequence + experts) * counted * tl.exp(logits - log_sum)
    tl.store(GradLogits + tokens * experts + columns, grad, is_token & (columns < experts))


@TRITON.kernel
def route_backward(
    logits: Tensor,
    chosen: Tensor,
    mask: Tensor,
    grad_gates: Tensor,
    grad_totals: Tensor,
    options: RouterOptions,
) -> Any:
    sequences, positions, experts = logits.shape
    if sequences > GRID_HEIGHT:
        return NotImplemented
    tile = _tile(experts)
    grad_logits = logits.new_empty(logits.shape)
    _backward[blocks(positions, tile[0]), sequences](
        *packed(logits, chosen, mask, grad_gates, grad_totals), grad_logits,
        positions, experts, options.top_k, float(options.gate_scale),
        *_flags(options), *tile, num_warps=8,
    )  # fmt: skip
    return grad_logits
