"""The softmax over a chunk of logits: one pass for its statistics, and one that leaves its gradient there.

A vocabulary is often odd, and a mask of odd length forbids vector loads. So only a row's last block has one,
or the mask is that of the padded width.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import (
    blocks,
    cap_slope,
    load_fp32,
    optional,
    packed,
    program,
    soft_cap,
    span,
)

_BLOCK = tl.constexpr(4096)
_FUSED_TILE = {"BLOCK": 8192, "num_warps": 16}


@triton.jit
def _capped(logits, cap):
    logits = logits.to(tl.float32)
    if cap is not None:
        logits = soft_cap(logits, cap)
    return logits


@triton.jit(do_not_specialize=["tokens", "width"])
def _statistics(Logits, Targets, Out, tokens, width, stride, cap):
    token, whole_blocks = program(0), (width - 1) // _BLOCK
    row, columns = Logits + token * stride, span(whole_blocks, _BLOCK)
    logits = tl.load(row + columns, columns < width, other=float("-inf")).to(tl.float32)
    if cap is not None:
        logits = tl.where(columns < width, soft_cap(logits, cap), float("-inf"))
    largest = tl.max(logits)
    total = tl.sum(tl.exp(logits - largest))
    for block in range(whole_blocks):
        logits = _capped(tl.load(row + span(block, _BLOCK)), cap)
        larger = tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(logits - larger))
        largest = larger
    target = tl.load(Targets + token)
    chosen = _capped(tl.load(row + target, (target >= 0) & (target < width), other=0.0), cap)
    tl.store(Out + token, largest)
    tl.store(Out + token + tokens, largest + tl.log(total))
    tl.store(Out + token + tokens + tokens, chosen)


@TRITON.kernel
def logit_statistics(logits: Tensor, targets: Tensor, softcap: float | None = None) -> Tensor:
    out = logits.new_empty(3, len(logits), dtype=torch.float32)
    sizes = *logits.shape, logits.stride(0)
    _statistics[(len(logits),)](logits, *packed(targets), out, *sizes, optional(softcap), num_warps=8)
    return out


@triton.jit
def _replace(row, columns, inside, target, lse, softmax_scale, target_scale, cap):
    logits = _capped(tl.load(row + columns, inside), cap)
    grad = softmax_scale * tl.exp(logits - lse) - tl.where(columns == target, target_scale, 0.0)
    if cap is not None:
        grad *= cap_slope(logits, cap)
    tl.store(row + columns, grad, inside)


@triton.jit(do_not_specialize=["width"])
def _gradient(Logits, Targets, Lse, SoftmaxScale, TargetScale, width, stride, cap):
    token, columns = program(0), span(program(1), _BLOCK)
    row, target, lse = Logits + token * stride, tl.load(Targets + token), tl.load(Lse + token)
    softmax_scale, target_scale = tl.load(SoftmaxScale + token), tl.load(TargetScale + token)
    if program(1) < width // _BLOCK:
        _replace(row, columns, None, target, lse, softmax_scale, target_scale, cap)
    else:
        _replace(row, columns, columns < width, target, lse, softmax_scale, target_scale, cap)


@TRITON.kernel
def logit_gradient_(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    softmax_scale: Tensor,
    target_scale: Tensor,
    softcap: float | None = None,
) -> None:
    (tokens, width) = logits.shape
    by_token = packed(targets, lse, softmax_scale, target_scale)
    grid = tokens, blocks(width, _BLOCK.value)
    _gradient[grid](logits, *by_token, width, logits.stride(0), optional(softcap), num_warps=8)


@triton.jit(do_not_specialize=["tokens", "vocabulary"])
def _loss_and_gradient(
    Logits, Targets, Scale, Statistics, tokens, vocabulary, width, stride, z_loss, cap, BLOCK: tl.constexpr
):
    """The second pass runs backwards, over what the first has just left in L2."""
    token = program(0)
    row, target, scale = Logits + token * stride, tl.load(Targets + token), tl.load(Scale + token)
    chosen = _capped(load_fp32(row + target, (target >= 0) & (target < vocabulary)), cap)
    largest, total = float("-inf"), 0.0
    for start in range(0, vocabulary, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _capped(tl.load(row + columns, columns < width, eviction_policy="evict_last"), cap)
        logits = tl.where(columns < vocabulary, logits, float("-inf"))
        larger = tl.maximum(largest, tl.max(logits))
        total, largest = total * tl.exp(largest - larger) + tl.sum(tl.exp(logits - larger)), larger
    lse = largest + tl.log(total)
    for block in range(tl.cdiv(vocabulary, BLOCK) - 1, -1, -1):
        columns = span(block, BLOCK)
        logits = _capped(tl.load(row + columns, columns < width, eviction_policy="evict_first"), cap)
        grad = scale * (tl.exp(logits - lse) * (1 + 2 * z_loss * lse) - (columns == target).to(tl.float32))
        if cap is not None:
            grad *= cap_slope(logits, cap)
        grad = tl.where(columns < vocabulary, grad, 0.0)
        tl.store(row + columns, grad, columns < width, eviction_policy="evict_first")
    tl.store(Statistics + token, largest)
    tl.store(Statistics + token + tokens, lse)
    tl.store(Statistics + token + tokens + tokens, chosen)


@TRITON.kernel
def loss_and_gradient_(
    logits: Tensor,
    vocabulary: int,
    targets: Tensor,
    scale: Tensor,
    z_loss: float,
    softcap: float | None = None,
) -> Tensor:
    tokens, width = logits.shape
    statistics = logits.new_empty(3, tokens, dtype=torch.float32)
    sizes = tokens, vocabulary, width, logits.stride(0)
    _loss_and_gradient[(tokens,)](
        logits, *packed(targets, scale), statistics, *sizes, float(z_loss), optional(softcap), **_FUSED_TILE
    )
    return statistics
