"""FlashAttention-2 (Dao, 2023) where query i sees the keys first[i] <= j <= i + offset.

That one rule gives document masks, windows, a key cache and the blocks of ring attention. `first` never
decreases, so a block of queries meets one range of keys and a block of keys one range of queries: nothing
outside them is read. Backward is two kernels, one for each, and so needs no atomics.

Sparse attention gives each query several choices of `reach` keys. Sorted by their nth choice, the queries
follow the same rule. So there is one launch for each n, which reads its queries through that order and goes
on from the last launch's sums. Without an order, all of that compiles away.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pretrain.kernels.backends.results import by_query, starting_lse
from pretrain.kernels.backends.strides import spaced, spaced_with_gaps
from pretrain.kernels.backends.triton import TRITON
from pretrain.kernels.backends.triton.tiles import (
    block_for,
    blocks,
    cap_slope,
    dot,
    has_room,
    load_fp32,
    optional,
    packed,
    soft_cap,
    span,
)
from pretrain.kernels.ops.attention import KernelOptions

LARGEST_HEAD = 256
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2, the hardware's exponential
_NOTHING = tl.constexpr(-math.inf)
_COUNTS = ["queries", "keys", "offset", "heads", "key_heads", "q_spacing", "k_spacing", "v_spacing"]
_COUNTS += ["reach", "choices"]


@functools.cache
def _tile(size: int, value_size: int, itemsize: int, roomy: bool, backward: bool) -> dict[str, int]:
    """A program owns OWN tokens, and walks over those on the other side STEP at a time."""
    padded = max(block_for(size, LARGEST_HEAD), 16)
    if itemsize > 2:
        held = 32 if padded <= 128 else 16
        step = 16
        warps = 8
        stages = 1
    elif padded > 128:
        held, step, warps, stages = (64, 32, 8, 2) if roomy else (32, 16, 4, 1)
    elif roomy:
        held = 64
        step = 32 if backward else 64
        warps = 4
        stages = 3
    else:
        held = 64
        step = 32
        warps = 4
        stages = 2
    return {
        "SIZE": size,
        "PADDED": padded,
        "V_SIZE": value_size,
        "V_PADDED": max(block_for(value_size, LARGEST_HEAD), 16),
        "OWN": held,
        "STEP": step,
        "num_warps": warps,
        "num_stages": stages,
    }


@triton.jit
def _place(tokens, heads, OWN: tl.constexpr):
    """This program's sequence, head, and block of tokens."""
    count = tl.cdiv(tokens, OWN)
    pair = (tl.program_id(0) // count).to(tl.int64)
    return pair // heads, pair % heads, tl.program_id(0) % count


@triton.jit
def _head(sequence, head, tokens, length, heads, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """The offsets and mask of [sequence, tokens, head, :] in a contiguous [batch, length, heads, SIZE]."""
    features = tl.arange(0, PADDED)[None, :]
    at = ((sequence * length + tokens[:, None]) * heads + head) * SIZE + features
    return at, (tokens[:, None] < length) & (features < SIZE)


@triton.jit
def _read(X, spacing, sequence, head, tokens, length, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """X may be some heads of a projection that has `spacing` of them."""
    at, inside = _head(sequence, head, tokens, length, spacing, SIZE, PADDED)
    return tl.load(X + at, inside, other=0.0)


@triton.jit
def _seen(First, sequence, i, queries, keys, offset):
    """The first and last key of each query. Rows past the end repeat the last, and so widen no range."""
    i = tl.minimum(i, queries - 1)
    low = tl.zeros_like(i) if First is None else tl.maximum(tl.load(First + sequence * queries + i), 0)
    return low, tl.minimum(i + offset, keys - 1)


@triton.jit
def _chosen(First, Order, row, places, queries, keys, offset, reach):
    """The queries at these places of a sorted row, and the first and last key that each sees there."""
    i = tl.load(Order + row * queries + places, places < queries, other=queries)
    low = tl.load(First + row * queries + places, places < queries, other=keys)
    return i, low, tl.where(low < keys, tl.minimum(tl.minimum(low + reach, keys) - 1, i + offset), -1)


@triton.jit
def _scores(q, k, scale, cap, start, low, high, all_from, all_to):
    """Only a block that reaches outside the keys that all these queries see needs a mask."""
    scores = dot(q, tl.trans(k)) * (scale * _LOG2_E)
    if cap is not None:
        scores = soft_cap(scores, cap * _LOG2_E)
    if (start < all_from) | (start + k.shape[0] - 1 > all_to):
        j = start + tl.arange(0, k.shape[0])[None, :]
        scores = tl.where((j >= low[:, None]) & (j <= high[:, None]), scores, _NOTHING)
    return scores


@triton.jit
def _finite(x):
    """What to subtract from a row of scores, which may all be -inf."""
    return tl.where(x == _NOTHING, 0.0, x)


@triton.jit(do_not_specialize=[*_COUNTS, "choice", "k_gap", "v_gap"])
def _forward(
    Q, K, V, First, Order, Before, Out, Lse, queries, keys, offset, heads, key_heads, scale,
    q_spacing, k_spacing, v_spacing, cap, reach, choices, choice, k_gap, v_gap,
    SIZE: tl.constexpr, PADDED: tl.constexpr, V_SIZE: tl.constexpr, V_PADDED: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A gap is the number of unused heads between two sequences, as in a key-value cache."""
    sequence, head, block = _place(queries, heads, OWN)
    K += sequence * k_gap * SIZE
    V += sequence * v_gap * V_SIZE
    i = span(tl.cdiv(queries, OWN) - 1 - block, OWN)  # the longest rows start first
    if Order is not None:
        row = (sequence * heads + head) * choices + choice
        i, low, high = _chosen(First, Order, row, i, queries, keys, offset, reach)
    at, inside = _head(sequence, head, i, queries, heads, V_SIZE, V_PADDED)
    q = _read(Q, q_spacing, sequence, head, i, queries, SIZE, PADDED)
    if Order is None:
        low, high = _seen(First, sequence, i, queries, keys, offset)
    key_head, all_from, all_to = head // (heads // key_heads), tl.max(low), tl.min(high)
    largest, total = tl.full((OWN,), _NOTHING, tl.float32), tl.zeros((OWN,), tl.float32)
    out = tl.zeros((OWN, V_PADDED), tl.float32) if Order is None else load_fp32(Out + at, inside)
    if Before is not None:  # the log-sum-exp of the sink and the earlier launches
        largest = load_fp32(Before + (sequence * heads + head) * queries + i, i < queries) * _LOG2_E
        total = tl.where(largest == _NOTHING, 0.0, 1.0)
    for start in range(tl.min(low) // STEP * STEP, tl.max(high) + 1, STEP):
        k = _read(K, k_spacing, sequence, key_head, start + tl.arange(0, STEP), keys, SIZE, PADDED)
        v = _read(V, v_spacing, sequence, key_head, start + tl.arange(0, STEP), keys, V_SIZE, V_PADDED)
        scores = _scores(q, k, scale, cap, start, low, high, all_from, all_to)
        larger = tl.maximum(largest, tl.max(scores, 1))
        p, shrink = tl.exp2(scores - _finite(larger)[:, None]), tl.exp2(largest - _finite(larger))
        out = dot(p.to(v.dtype), v, out * shrink[:, None])
        largest, total = larger, total * shrink + tl.sum(p, 1)
    total = tl.where(total == 0, 1.0, total)
    if Before is not None:
        tl.debug_barrier()  # every thread has read what the stores replace
    tl.store(Out + at, out / total[:, None], inside)
    tl.store(Lse + (sequence * heads + head) * queries + i, (largest + tl.log2(total)) / _LOG2_E, i < queries)


@triton.jit(do_not_specialize=[*_COUNTS, "choice"])
def _query_gradient(
    Grad, Q, K, V, Lse, First, Order, Expected, Out, GradQ, queries, keys, offset, heads, key_heads, scale,
    q_spacing, k_spacing, v_spacing, cap, reach, choices, choice,
    SIZE: tl.constexpr, PADDED: tl.constexpr, V_SIZE: tl.constexpr, V_PADDED: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also leaves each query's grad · out in Expected, for the keys' kernel."""
    sequence, head, block = _place(queries, heads, OWN)
    i = span(tl.cdiv(queries, OWN) - 1 - block, OWN)
    if Order is not None:
        pair = sequence * heads + head
        i, low, high = _chosen(First, Order, pair * choices + choice, i, queries, keys, offset, reach)
    at, inside = _head(sequence, head, i, queries, heads, V_SIZE, V_PADDED)
    q = _read(Q, q_spacing, sequence, head, i, queries, SIZE, PADDED)
    grad = tl.load(Grad + at, inside, other=0.0)
    row = (sequence * heads + head) * queries + i
    expected = tl.sum(grad.to(tl.float32) * load_fp32(Out + at, inside), 1)
    tl.store(Expected + row, expected, i < queries)
    lse = _finite(load_fp32(Lse + row, i < queries)) * _LOG2_E
    if Order is None:
        low, high = _seen(First, sequence, i, queries, keys, offset)
    key_head, all_from, all_to = head // (heads // key_heads), tl.max(low), tl.min(high)
    grad_q = tl.zeros((OWN, PADDED), tl.float32)
    for start in range(tl.min(low) // STEP * STEP, tl.max(high) + 1, STEP):
        k = _read(K, k_spacing, sequence, key_head, start + tl.arange(0, STEP), keys, SIZE, PADDED)
        v = _read(V, v_spacing, sequence, key_head, start + tl.arange(0, STEP), keys, V_SIZE, V_PADDED)
        scores = _scores(q, k, scale, cap, start, low, high, all_from, all_to)
        p = tl.exp2(scores - lse[:, None])
        if cap is not None:
            p *= cap_slope(scores, cap * _LOG2_E)
        grad_scores = p * (dot(grad, tl.trans(v)) - expected[:, None])
        grad_q = dot(grad_scores.to(k.dtype), k, grad_q)
    grad_q *= scale
    at, inside = _head(sequence, head, i, queries, heads, SIZE, PADDED)
    if Order is not None:
        grad_q += load_fp32(GradQ + at, inside)
        tl.debug_barrier()
    tl.store(GradQ + at, grad_q, inside)


@triton.jit(do_not_specialize=_COUNTS)
def _key_gradient(
    Grad, Q, K, V, Lse, First, Order, Expected, Begins, Ends, GradK, GradV, queries, keys, offset, heads,
    key_heads, scale, q_spacing, k_spacing, v_spacing, cap, reach, choices,
    SIZE: tl.constexpr, PADDED: tl.constexpr, V_SIZE: tl.constexpr, V_PADDED: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Scores are transposed here: [keys, queries]. Queries past the end have no gradient, and add nothing."""
    sequence, key_head, block = _place(keys, key_heads, OWN)
    j = span(block, OWN)
    key_at, present = _head(sequence, key_head, j, keys, key_heads, SIZE, PADDED)
    k = _read(K, k_spacing, sequence, key_head, j, keys, SIZE, PADDED)
    v = _read(V, v_spacing, sequence, key_head, j, keys, V_SIZE, V_PADDED)
    if Order is None:
        begin = tl.maximum(block * OWN - offset, 0) // STEP * STEP
        # Key j is seen by the queries j - offset <= i < ends[j]. That stays the same throughout the loop,
        # where loading each query's `first` would spill registers.
        if First is None:
            end = queries
        else:
            ends = tl.load(Ends + sequence * keys + j, j < keys, other=0)
            end = tl.max(ends)
    grad_k, grad_v = tl.zeros((OWN, PADDED), tl.float32), tl.zeros((OWN, V_PADDED), tl.float32)
    for member in range(heads // key_heads if Order is None else heads // key_heads * choices):
        head = key_head * (heads // key_heads) + (member if Order is None else member // choices)
        if Order is not None:
            listed = (sequence * heads + head) * choices + member % choices
            bounds = listed * tl.cdiv(keys, OWN) + block
            begin, end = tl.load(Begins + bounds), tl.load(Ends + bounds)
        for start in range(begin, end, STEP):
            i = start + tl.arange(0, STEP)
            if Order is not None:
                i, low, high = _chosen(First, Order, listed, i, queries, keys, offset, reach)
            at, inside = _head(sequence, head, i, queries, heads, V_SIZE, V_PADDED)
            q = _read(Q, q_spacing, sequence, head, i, queries, SIZE, PADDED)
            grad = tl.load(Grad + at, inside, other=0.0)
            row = (sequence * heads + head) * queries + i
            lse, expected = load_fp32(Lse + row, i < queries), load_fp32(Expected + row, i < queries)
            scores = dot(k, tl.trans(q)) * (scale * _LOG2_E)
            if cap is not None:
                scores = soft_cap(scores, cap * _LOG2_E)
            p = tl.exp2(scores - (lse * _LOG2_E)[None, :])
            if Order is None:
                seen = i[None, :] >= (j - offset)[:, None]
                if First is not None:
                    seen &= i[None, :] < ends[:, None]
            else:
                seen = (j[:, None] >= low[None, :]) & (j[:, None] <= high[None, :])
            p = tl.where(seen, p, 0.0)
            grad_v = dot(p.to(grad.dtype), grad, grad_v)
            if cap is not None:
                p *= cap_slope(scores, cap * _LOG2_E)
            grad_scores = p * (dot(v, tl.trans(grad)) - expected[None, :])
            grad_k = dot(grad_scores.to(q.dtype), q, grad_k)
    tl.store(GradK + key_at, grad_k * scale, present)
    value_at, has_value = _head(sequence, key_head, j, keys, key_heads, V_SIZE, V_PADDED)
    tl.store(GradV + value_at, grad_v, has_value)


def _sizes(q: Tensor, k: Tensor, offset: int, scale: float | None) -> tuple[float, ...]:
    """The numbers that every kernel takes after its tensors."""
    _, queries, heads, size = q.shape
    _, keys, key_heads, _ = k.shape
    return queries, keys, min(offset, keys), heads, key_heads, float(scale or size**-0.5)


def _sorted(first: Tensor | None, block: int | None) -> tuple[Tensor | None, Tensor | None, int | None]:
    """`first` as the kernels read it, the queries' order in each choice, and the number of choices."""
    if first is None or block is None:
        return packed(first)[0], None, None
    starts, order = first.int().contiguous().sort(stable=True)
    return starts, order.int(), first.shape[2]


def _query_ranges(
    first: Tensor | None, keys: int, block: int | None, tile: int
) -> tuple[Tensor | None, Tensor | None]:
    """Where the queries that see each key begin and end. In sparse attention, for each tile of keys."""
    if first is None:
        return None, None

    def count_starting_before(limits: Tensor) -> Tensor:
        return torch.searchsorted(first, limits.repeat(*first.shape[:-1], 1), out_int32=True)

    if block is None:  # the causal rule gives the beginning
        return None, count_starting_before(torch.arange(1, keys + 1, dtype=first.dtype, device=first.device))
    tile_starts = torch.arange(0, keys, tile, dtype=first.dtype, device=first.device)
    tile_ends = (tile_starts + tile).clamp(max=keys)
    return count_starting_before(tile_starts - (block - 1)), count_starting_before(tile_ends)


def _grid(x: Tensor, tile: dict[str, int]) -> tuple[int]:
    return (x.shape[0] * x.shape[2] * blocks(x.shape[1], tile["OWN"]),)


@TRITON.kernel
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor | None,
    options: KernelOptions,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    offset, scale, softcap, block, _ = options
    batch, queries, heads, size = q.shape
    if size > LARGEST_HEAD:
        return NotImplemented
    tile = _tile(size, v.shape[3], q.dtype.itemsize, has_room(q.device), False)
    q, q_spacing = spaced(q)
    k, k_spacing, k_gap = spaced_with_gaps(k)
    v, v_spacing, v_gap = spaced_with_gaps(v)
    first, order, choices = _sorted(first, block)
    sizes = *_sizes(q, k, offset, scale), q_spacing, k_spacing, v_spacing, optional(softcap), block, choices
    out = by_query(q, v.shape[3], block)
    before = starting_lse(q, sinks) if choices or sinks is not None else None
    lse = q.new_empty(batch, heads, queries, dtype=torch.float32) if before is None else before
    for choice in range(choices) if choices else [None]:
        _forward[_grid(q, tile)](
            q, k, v, first, order, before, out, lse, *sizes, choice, k_gap, v_gap, **tile
        )
    return out.to(q.dtype), lse


@TRITON.kernel
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    first: Tensor | None,
    options: KernelOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    offset, scale, softcap, block, _ = options
    if q.shape[3] > LARGEST_HEAD:
        return NotImplemented
    tile = _tile(q.shape[3], v.shape[3], q.dtype.itemsize, has_room(q.device), True)
    q, q_spacing = spaced(q)
    k, k_spacing = spaced(k)
    v, v_spacing = spaced(v)
    first, order, choices = _sorted(first, block)
    sizes = *_sizes(q, k, offset, scale), q_spacing, k_spacing, v_spacing, optional(softcap), block, choices
    begins, ends = _query_ranges(first, k.shape[1], block, tile["OWN"])
    shared = grad.contiguous(), q, k, v, lse.contiguous(), first, order, lse.new_empty(lse.shape)
    out = out.contiguous()
    grad_q = by_query(q, q.shape[3], block)
    grad_k = k.new_empty(k.shape)
    grad_v = v.new_empty(v.shape)
    for choice in range(choices) if choices else [None]:
        _query_gradient[_grid(q, tile)](*shared, out, grad_q, *sizes, choice, **tile)
    _key_gradient[_grid(k, tile)](*shared, begins, ends, grad_k, grad_v, *sizes, **tile)
    return grad_q.to(q.dtype), grad_k, grad_v
