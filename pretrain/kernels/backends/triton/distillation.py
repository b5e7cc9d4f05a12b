"""Distillation over two chunks of logits: one pass for their statistics, and one that leaves the gradient.

As in head.py, only the blocks at a row's end have a mask, so the others are loaded as vectors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import (
    blocks,
    cap_slope,
    optional,
    packed,
    program,
    soft_cap,
    span,
)

_BLOCK = tl.constexpr(2048)


@triton.jit
def _capped(pointers, inside, cap):
    logits = tl.load(pointers, inside).to(tl.float32)
    if cap is not None:
        logits = soft_cap(logits, cap)
    return logits


@triton.jit(do_not_specialize=["tokens", "width"])
def _soft_statistics(
    Logits, Teacher, Out, tokens, width, stride, teacher_stride, sharpness, cap, teacher_cap
):
    """Two online softmaxes. `gap` is the sum of exp(teacher - its largest) * (teacher - logits)."""
    token = program(0)
    row = Logits + token * stride
    teacher_row = Teacher + token * teacher_stride
    whole_blocks = (width - 1) // _BLOCK

    columns = span(whole_blocks, _BLOCK)
    inside = columns < width
    logits = _capped(row + columns, inside, cap) * sharpness
    teacher = _capped(teacher_row + columns, inside, teacher_cap) * sharpness
    difference = tl.where(inside, teacher - logits, 0.0)
    logits = tl.where(inside, logits, float("-inf"))
    teacher = tl.where(inside, teacher, float("-inf"))
    largest = tl.max(logits)
    total = tl.sum(tl.exp(logits - largest))
    teacher_largest = tl.max(teacher)
    mass = tl.exp(teacher - teacher_largest)
    teacher_total = tl.sum(mass)
    gap = tl.sum(mass * difference)

    for block in range(whole_blocks):
        logits = _capped(row + span(block, _BLOCK), None, cap) * sharpness
        larger = tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(logits - larger))
        largest = larger

        teacher = _capped(teacher_row + span(block, _BLOCK), None, teacher_cap) * sharpness
        larger = tl.maximum(teacher_largest, tl.max(teacher))
        rescale = tl.exp(teacher_largest - larger)
        mass = tl.exp(teacher - larger)
        teacher_total = teacher_total * rescale + tl.sum(mass)
        gap = gap * rescale + tl.sum(mass * (teacher - logits))
        teacher_largest = larger

    tl.store(Out + token, largest + tl.log(total))
    tl.store(Out + token + tokens, teacher_largest + tl.log(teacher_total))
    tl.store(Out + token + tokens + tokens, gap / teacher_total)


@TRITON.kernel
def soft_statistics(
    logits: Tensor,
    teacher: Tensor,
    temperature: float,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> Tensor:
    tokens, width = logits.shape
    if not width:  # a rank that has only padding
        return NotImplemented
    out = logits.new_empty(3, tokens, dtype=torch.float32)
    sizes = tokens, width, logits.stride(0), teacher.stride(0)
    options = 1 / temperature, optional(softcap), optional(teacher_softcap)
    _soft_statistics[(tokens,)](logits, teacher, out, *sizes, *options, num_warps=8)
    return out


@triton.jit
def _replace(
    row, teacher_row, columns, inside, taught, target, Lse, Scales, tokens, sharpness, cap, teacher_cap
):
    """`inside` masks the student's columns, and `taught` the teacher's."""
    logits = _capped(row + columns, inside, cap)
    teacher = _capped(teacher_row + columns, taught, teacher_cap)
    soft = tl.exp(logits * sharpness - tl.load(Lse + tokens))
    soft -= tl.exp(teacher * sharpness - tl.load(Lse + tokens + tokens))
    if taught is not None:
        soft = tl.where(taught, soft, 0.0)
    grad = tl.load(Scales) * tl.exp(logits - tl.load(Lse)) + tl.load(Scales + tokens + tokens) * soft
    grad -= tl.where(columns == target, tl.load(Scales + tokens), 0.0)
    if cap is not None:
        grad *= cap_slope(logits, cap)
    tl.store(row + columns, grad, inside)


@triton.jit(do_not_specialize=["tokens", "width", "compared"])
def _distilled_gradient(
    Logits,
    Teacher,
    Targets,
    Lse,
    Scales,
    tokens,
    width,
    compared,
    stride,
    teacher_stride,
    sharpness,
    cap,
    teacher_cap,
):
    token = program(0)
    columns = span(program(1), _BLOCK)
    row = Logits + token * stride
    teacher_row = Teacher + token * teacher_stride
    target = tl.load(Targets + token)
    lse = Lse + token
    scales = Scales + token
    if program(1) < compared // _BLOCK:
        _replace(
            row, teacher_row, columns, None, None, target, lse, scales, tokens, sharpness, cap, teacher_cap
        )
    else:
        inside = columns < width
        taught = columns < compared
        _replace(
            row,
            teacher_row,
            columns,
            inside,
            taught,
            target,
            lse,
            scales,
            tokens,
            sharpness,
            cap,
            teacher_cap,
        )


@TRITON.kernel
def distilled_gradient_(
    logits: Tensor,
    teacher: Tensor,
    targets: Tensor,
    lse: Tensor,
    scales: Tensor,
    temperature: float,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> None:
    tokens, width = logits.shape
    grid = tokens, blocks(width, _BLOCK.value)
    sizes = tokens, width, teacher.shape[1], logits.stride(0), teacher.stride(0)
    options = 1 / temperature, optional(softcap), optional(teacher_softcap)
    _distilled_gradient[grid](logits, teacher, *packed(targets, lse, scales), *sizes, *options, num_warps=8)
