"""The raw steps that ops are made of, in plain torch and without autograd.

A backend replaces any of these by name. It takes the same positional arguments, with any strides and size,
0 included; computes in fp32; and returns new contiguous tensors, or NotImplemented to decline a call.
`grad_weight` is a contiguous fp32 sum that is added to. Options come last and default to None, so that a
model without them neither compiles nor checks them.
"""

import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.comm import coding
from pretrain.kernels import reference
from pretrain.kernels.reference import Dropout, accumulation_dtype, upcast
from pretrain.kernels.registry import primitive

_QUERY_BLOCK = 128


def _new(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _nothing(*arguments: object) -> None:
    """The fake of a primitive that only writes to its arguments."""


# Matrix products


@primitive()
def matmul(a: Tensor, b: Tensor, add: Tensor | None, alpha: float, beta: float) -> Tensor:
    """alpha * a @ b + beta * add, where `add` is one row or a whole matrix."""
    if add is None:
        return a @ b if alpha == 1 else (a @ b).mul_(alpha)
    return torch.addmm(add, a, b, alpha=alpha, beta=beta).contiguous()


@primitive()
def symmetric_matmul(a: Tensor, b: Tensor, add: Tensor | None, alpha: float, beta: float) -> Tensor:
    """`matmul` for stacks of matrices whose results are symmetric: one triangle is enough to compute."""
    if add is None:
        return a @ b if alpha == 1 else (a @ b).mul_(alpha)
    return torch.baddbmm(add, a, b, alpha=alpha, beta=beta).contiguous()


@primitive("out", fake=_nothing)
def matmul_into_(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """out = a @ b, or out += a @ b. `out` has contiguous rows, and may be fp32 where a and b are bf16."""
    if out.dtype == a.dtype:
        out.addmm_(a, b, beta=int(accumulate))
    elif accumulate:
        out.add_(a @ b)
    else:
        out.copy_(a @ b)


# Grouped products. The next counts[e] rows belong to expert e. Joined weights lie end to end, as
# [parts × experts, out, in], and their outputs side by side, as [rows, parts × out].


def _grouped_output(x: Tensor, weight: Tensor, counts: Tensor, backward: bool, *bias: object) -> Tensor:
    parts = weight.shape[0] // counts.shape[0]
    return x.new_empty(x.shape[0], weight.shape[2] if backward else parts * weight.shape[1])


def _groups(weight: Tensor, counts: Tensor) -> Iterator[tuple[Tensor, slice, slice]]:
    """Each matrix, with its rows and its columns of the output."""
    edges, height = [0, *itertools.accumulate(counts.tolist())], weight.shape[1]
    for index, matrix in enumerate(weight):
        part, expert = divmod(index, len(counts))
        yield matrix, slice(edges[expert], edges[expert + 1]), slice(part * height, (part + 1) * height)


@primitive(fake=_grouped_output)
def grouped_matmul(
    x: Tensor, weight: Tensor, counts: Tensor, backward: bool, bias: Tensor | None = None
) -> Tensor:
    """Each expert's rows @ weight[e].T + bias[e], or, with `backward`, their gradients @ weight[e]."""
    out = _grouped_output(x, weight, counts, backward)
    for index, (matrix, rows, columns) in enumerate(_groups(weight, counts)):
        if backward:
            matmul_into_(out[rows], x[rows, columns], matrix, columns.start > 0)
        else:
            if bias is not None:
                out[rows, columns] = bias[index % len(counts), columns]
            matmul_into_(out[rows, columns], x[rows], matrix.T, bias is not None)
    return out


@primitive("grad_weight", fake=_nothing)
def grouped_weight_gradient_(grad_weight: Tensor, grad: Tensor, x: Tensor, counts: Tensor) -> None:
    """grad_weight[e] += grad[rows of e].T @ x[rows of e]"""
    for total, rows, columns in _groups(grad_weight, counts):
        matmul_into_(total, grad[rows, columns].T, x[rows], True)


# The embedding


@primitive("grad_weight", fake=_nothing)
def embedding_backward_(grad_weight: Tensor, grad: Tensor, ids: Tensor) -> None:
    inside = (ids >= 0) & (ids < len(grad_weight))
    grad_weight.index_add_(0, ids * inside, torch.where(inside[:, None], grad, 0).to(grad_weight.dtype))


# Norms and element-wise steps. With `keys` None, nothing is dropped.


@primitive()
def dropout_add(branch: Tensor, residual: Tensor | None, rate: float, keys: Tensor | None) -> Tensor:
    kept = reference.dropped(branch, None if keys is None else Dropout(rate, keys))
    return _new(kept if residual is None else residual + kept, branch.dtype)


@primitive()
def row_dots(a: Tensor, b: Tensor, weight: Tensor | None = None) -> Tensor:
    """The sum of a * b * weight along the last axis, in fp32."""
    return (upcast(a) * b if weight is None else upcast(a) * b * weight).sum(-1).contiguous()


@primitive()
def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None) -> Tensor:
    """`scale` is given where x is a part of each row: the whole row's inverse RMS, in fp32."""
    if scale is None:
        return reference.rms_norm(x, weight, eps).contiguous()
    return _new(x * scale[..., None] * weight, x.dtype)


@primitive()
def add_rms_norm_forward(
    residual: Tensor, branch: Tensor, weight: Tensor, eps: float, rate: float, keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The total, and the norm of that total as it was rounded."""
    total = dropout_add(branch, residual, rate, keys)
    return total, rms_norm_forward(total, weight, eps)


def _norm_gradient(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad_weight: Tensor,
    scale: Tensor | None = None,
    along: Tensor | None = None,
) -> Tensor:
    scale = reference.inverse_rms(x, eps) if scale is None else scale[..., None]
    unit, weighted = x * scale, upcast(grad) * weight
    grad_weight.add_((grad * unit).flatten(0, -2).sum(0))
    along = (weighted * unit).mean(-1) if along is None else along
    return scale * (weighted - unit * along[..., None])


@primitive("grad_weight")
def rms_norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad_weight: Tensor,
    scale: Tensor | None = None,
    along: Tensor | None = None,
) -> Tensor:
    """The gradient to x: that through the norm, plus `grad_total`, which came past it.

    With `scale` comes `along`, the whole row's mean of grad * weight * x * scale.
    """
    grad_x = _norm_gradient(grad, x, weight, eps, grad_weight, scale, along)
    return (grad_x if grad_total is None else grad_x + grad_total).to(x.dtype).contiguous()


@primitive()
def layer_norm_forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return reference.layer_norm(x, weight, bias, eps).contiguous()


@primitive()
def add_layer_norm_forward(
    residual: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    rate: float,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor]:
    total = dropout_add(branch, residual, rate, keys)
    return total, layer_norm_forward(total, weight, bias, eps)


@primitive("grad_weight", "grad_bias")
def layer_norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad_weight: Tensor,
    grad_bias: Tensor,
) -> Tensor:
    (unit, scale), weighted = reference.standardised(x, eps), upcast(grad) * weight
    grad_weight.add_((grad * unit).flatten(0, -2).sum(0))
    grad_bias.add_(upcast(grad).flatten(0, -2).sum(0))
    along = unit * (weighted * unit).mean(-1, keepdim=True)
    grad_x = scale * (weighted - weighted.mean(-1, keepdim=True) - along)
    return _new(grad_x if grad_total is None else grad_x + grad_total, x.dtype)


# `out` and `grad_x` are [batch, tokens, heads, size], and may be some heads of a joined projection: a token's
# heads are contiguous, and all the tokens are evenly spaced. `out` may be `x` itself.
# `rotary` is given where the tables cover only that many features of a head.


@primitive("out", fake=_nothing)
def norm_rope_forward_(
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    cos: Tensor | None,
    sin: Tensor | None,
    rotary: int | None = None,
) -> None:
    out.copy_(reference.norm_rope(x, weight, eps, cos, sin))


@primitive("grad_x", "grad_weight", fake=_nothing)
def norm_rope_backward_(
    grad_x: Tensor,
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    eps: float,
    cos: Tensor | None,
    sin: Tensor | None,
    grad_weight: Tensor,
    rotary: int | None = None,
) -> None:
    """`x` and `weight` are given together. Without them, `grad_weight` is empty."""
    turned = reference.norm_rope(upcast(grad), None, eps, cos, None if sin is None else -sin)
    if x is not None and weight is not None:
        turned = _norm_gradient(turned, x, weight, eps, grad_weight)
    grad_x.copy_(turned)


@primitive()
def swiglu_forward(joined: Tensor) -> Tensor:
    """[tokens, gate | up] -> [tokens, width]"""
    return reference.joined_swiglu(joined).contiguous()


@primitive()
def swiglu_backward(grad: Tensor, joined: Tensor) -> Tensor:
    gate, up = joined.tensor_split(2, -1)
    sigmoid = upcast(gate).sigmoid()
    silu = gate * sigmoid
    return _new(torch.cat([(sigmoid + silu * (1 - sigmoid)) * grad * up, silu * grad], -1), joined.dtype)


@primitive()
def activation_forward(x: Tensor, kind: str, limit: float) -> Tensor:
    return reference.activate(x, kind, limit).contiguous()


@primitive()
def activation_backward(grad: Tensor, x: Tensor, kind: str, limit: float) -> Tensor:
    grad, (gate, *up) = upcast(grad), upcast(x).tensor_split(1 + (kind in reference.GATED), -1)
    if kind == "clamped_glu":
        clamped = gate.clamp_max(limit)
        steep = reference.CLAMPED_GLU_ALPHA * clamped
        slope = torch.ops.aten.silu_backward(grad, steep) * (gate <= limit)
        grads = [
            slope * (up[0].clamp(-limit, limit) + 1),
            grad * clamped * steep.sigmoid() * (up[0].abs() <= limit),
        ]
    elif kind == "relu2":
        grads = [2 * grad * gate.relu()]
    else:
        form = "none" if kind == "gelu_exact" else "tanh"
        slope = torch.ops.aten.gelu_backward(grad, gate, approximate=form)
        grads = [slope * up[0], grad * F.gelu(gate, approximate=form)] if up else [slope]
    return torch.cat(grads, -1).to(x.dtype).contiguous()


@primitive()
def gate_forward(x: Tensor, gate: Tensor) -> Tensor:
    return reference.sigmoid_gate(x, gate).contiguous()


@primitive()
def gate_backward(grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = upcast(gate).sigmoid()
    return _new(grad * sigmoid, x.dtype), _new(grad * sigmoid * (1 - sigmoid) * x, x.dtype)


@primitive()
def blend_forward(streams: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """[tokens, x | x₀] -> a x + b x₀, where a and b have one entry."""
    return reference.blend(streams, a, b)[0]


@primitive("grad_a", "grad_b")
def blend_backward(
    grad: Tensor, grad_first: Tensor, streams: Tensor, a: Tensor, b: Tensor, grad_a: Tensor, grad_b: Tensor
) -> Tensor:
    """The gradient to the streams. `grad_first` came past the blend, to x₀."""
    grad = upcast(grad)
    for total, stream in zip((grad_a, grad_b), streams.tensor_split(2, -1), strict=True):
        total.add_((grad * stream).sum())
    return _new(torch.cat([grad * a, grad * b + grad_first], -1), streams.dtype)


@primitive()
def gated_rows_forward(v: Tensor, gates: Tensor, ids: Tensor, table: Tensor, scale: float) -> Tensor:
    return reference.add_gated_rows(v, gates, ids, table, scale).contiguous()


@primitive()
def gated_rows_backward(
    grad: Tensor, gates: Tensor, ids: Tensor, table: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The gradients to each token's row, in the shape of `grad`, and to the gates."""
    sigmoid, rows = upcast(gates).sigmoid(), reference.embedding(ids, table).view(grad.shape)
    passed = scale * sigmoid[..., None] * grad
    return _new(passed, grad.dtype), _new((passed * rows).sum(-1) * (1 - sigmoid), grad.dtype)


# Attention. q is [batch, queries, heads, size]; k and v are [batch, keys, key heads, size].
# Query i sees the keys first[batch, i] <= j <= i + offset, and `first` never decreases along i.
# With `block`, `first` is [batch, heads, choices, queries] instead, in any order. Query i then sees `block`
# keys from each of its choices, up to i + offset. They do not overlap, and one of `keys` or more is empty.
# Scores are multiplied by `scale`, which defaults to size ** -0.5, then soft-capped, then masked.
# `value_size` is given where v's heads, and so the output's, are narrower than k's.


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """[batch, tokens, heads, size] -> [batch, key heads, heads of each, tokens, size]"""
    return upcast(x).unflatten(2, (key_heads, -1)).permute(0, 2, 3, 1, 4)


def _by_token(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _new(x.flatten(1, 2).transpose(1, 2), dtype)


def _block_scores(
    q: Tensor,
    k: Tensor,
    first: Tensor | None,
    offset: int,
    rows: slice,
    scale: float,
    softcap: float | None,
    block: int | None,
) -> Tensor:
    """Masked scores of a block of queries, against the keys up to the last that it sees."""
    q, k = q[..., rows, :], k[..., : rows.stop + offset, :]
    first = None if first is None else first[..., rows]
    seen = reference.visible(q.shape[3], k.shape[3], first, rows.start + offset, q.device, block)
    seen = seen.unflatten(1, (1, 1) if block is None else q.shape[1:3])
    return reference.soft_cap((q * scale) @ k.mT, softcap).masked_fill_(~seen, -math.inf)


def _cap_slope(capped: Tensor, cap: float) -> Tensor:
    """The soft-cap's derivative, from its result. It is 0 where that was masked."""
    return (1 - (capped / cap).square()).clamp_min_(0)


def _query_blocks(q: Tensor) -> list[slice]:
    return [slice(start, start + _QUERY_BLOCK) for start in range(0, q.shape[1], _QUERY_BLOCK)]


def _probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    return scores.sub_(lse.masked_fill(lse == -math.inf, 0)[..., None]).exp_()


def _attention_results(q: Tensor, k: Tensor, v: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(
        q.shape[0], q.shape[2], q.shape[1], dtype=accumulation_dtype(q.dtype)
    )


@primitive(fake=_attention_results)
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor | None,
    offset: int,
    scale: float | None = None,
    softcap: float | None = None,
    block: int | None = None,
    value_size: int | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp [batch, heads, queries]: 0 and -inf for a query that sees nothing."""
    blocks, dtype, scale = _query_blocks(q), q.dtype, scale or q.shape[3] ** -0.5
    q, k, v = (_by_key_head(x, k.shape[2]) for x in (q, k, v))
    out, lse = q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(q.shape[:-1])
    for rows in blocks:
        scores = _block_scores(q, k, first, offset, rows, scale, softcap, block)
        lse[..., rows] = scores.logsumexp(-1)
        if sinks is not None:
            lse[..., rows] = lse[..., rows].logaddexp(sinks.to(lse.dtype).view(*q.shape[1:3], 1))
        out[..., rows, :] = _probabilities(scores, lse[..., rows]) @ v[..., : scores.shape[-1], :]
    return _by_token(out, dtype), lse.flatten(1, 2)


@primitive(fake=lambda grad, q, k, v, *others: tuple(x.new_empty(x.shape) for x in (q, k, v)))
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    first: Tensor | None,
    offset: int,
    scale: float | None = None,
    softcap: float | None = None,
    block: int | None = None,
    value_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients to q, k and v. `out` and `lse` may cover more keys than these, as in ring attention."""
    blocks, dtype, lse = _query_blocks(q), q.dtype, lse.unflatten(1, (k.shape[2], -1))
    grad, q, k, v, out = (_by_key_head(x, k.shape[2]) for x in (grad, q, k, v, out))
    expected, scale = (grad * out).sum(-1, keepdim=True), scale or q.shape[4] ** -0.5
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape) for x in (q, k, v))
    for rows in blocks:
        scores = _block_scores(q, k, first, offset, rows, scale, softcap, block)
        slope = scale if softcap is None else scale * _cap_slope(scores, softcap)
        p = _probabilities(scores, lse[..., rows])
        keys = slice(p.shape[-1])
        grad_p = grad[..., rows, :] @ v[..., keys, :].mT
        grad_scores = grad_p.sub_(expected[..., rows, :]).mul_(p).mul_(slope)
        grad_q[..., rows, :] = grad_scores @ k[..., keys, :]
        grad_k[..., keys, :] += (grad_scores.mT @ q[..., rows, :]).sum(2, keepdim=True)
        grad_v[..., keys, :] += (p.mT @ grad[..., rows, :]).sum(2, keepdim=True)
    return _by_token(grad_q, dtype), _by_token(grad_k, dtype), _by_token(grad_v, dtype)


# The head. `logits` has contiguous rows; a target outside its columns belongs to another rank, or to none.
# With `softcap`, statistics are those of the capped logits, and gradients go back through the cap.


def _statistics_of(logits: Tensor, *others: object) -> Tensor:
    return logits.new_empty(3, logits.shape[0], dtype=accumulation_dtype(logits.dtype))


@primitive(fake=_statistics_of)
def logit_statistics(logits: Tensor, targets: Tensor, softcap: float | None = None) -> Tensor:
    """[3, tokens] fp32: the largest logit, the log-sum-exp, and the target's logit or 0."""
    return reference.logit_statistics(reference.soft_cap(logits, softcap), targets)


@primitive("logits", fake=_nothing)
def logit_gradient_(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    softmax_scale: Tensor,
    target_scale: Tensor,
    softcap: float | None = None,
) -> None:
    """logits = softmax_scale * exp(logits - lse) - target_scale * one_hot(targets). The rest are per row."""
    inside = (targets >= 0) & (targets < logits.shape[1])
    capped = upcast(reference.soft_cap(logits, softcap))
    slope = None if softcap is None else _cap_slope(capped, softcap)
    grad = capped.sub_(lse[:, None]).exp_().mul_(softmax_scale[:, None])
    grad.scatter_add_(1, (targets * inside)[:, None], (-target_scale * inside)[:, None])
    logits.copy_(grad if slope is None else grad.mul_(slope))


@primitive("logits", fake=_statistics_of)
def loss_and_gradient_(
    logits: Tensor,
    vocabulary: int,
    targets: Tensor,
    scale: Tensor,
    z_loss: float,
    softcap: float | None = None,
) -> Tensor:
    """Both of the above, where one rank has the whole vocabulary. The columns after it are 0, and stay 0."""
    statistics = logit_statistics(logits[:, :vocabulary], targets, softcap)
    lse = statistics[1]
    logit_gradient_(logits[:, :vocabulary], targets, lse, scale * (1 + 2 * z_loss * lse), scale, softcap)
    return statistics


# Experts. slots [tokens, k] names each row exactly once; -1 is a dropped choice. `gates` is fp32.


@primitive()
def permute(x: Tensor, slots: Tensor, rows: int) -> Tensor:
    return reference.permute(x, slots, rows)


@primitive()
def combine(y: Tensor, slots: Tensor, gates: Tensor | None) -> Tensor:
    """With `gates` None, a plain sum: the gradient of `permute`."""
    return reference.combine(y, slots, gates)


@primitive()
def combine_backward(grad: Tensor, y: Tensor, slots: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """Gradients to y and to the gates."""
    grad_y = reference.scatter_rows((grad[:, None] * gates[..., None]).to(y.dtype), slots, y.shape[0])
    return grad_y, (upcast(reference.gather_rows(y, slots)) * grad[:, None]).sum(-1).to(gates.dtype)


# Updates, on flat contiguous fp32 tensors. `copy` is the bf16 weight to refresh. `rates` is float64:
# [clip, lr, 1 / (1 - beta1 ** count), 1 / (1 - beta2 ** count), count].


@primitive("grad", "momentum", fake=_nothing)
def muon_momentum_(grad: Tensor, momentum: Tensor, rates: Tensor, nesterov: bool) -> None:
    """Advance the momentum, and turn `grad` into Newton-Schulz's input."""
    beta, share = rates[5:].to(grad.dtype)
    momentum.lerp_(grad.mul_(rates[0]), share)
    grad.lerp_(momentum, beta) if nesterov else grad.copy_(momentum)


@primitive("master", "copy", fake=_nothing)
def apply_update_(
    master: Tensor,
    update: Tensor,
    rates: Tensor,
    lr_scale: float,
    scale: float,
    decay: float,
    copy: Tensor | None,
) -> None:
    """master -= lr * (decay * master + scale * update), with lr = lr_scale * rates[1]. Takes bf16 too."""
    lr = lr_scale * rates[1]
    master.mul_(1 - lr * decay).addcmul_(update.to(master.dtype), lr * scale, value=-1)
    if copy is not None:
        copy.copy_(master)


@primitive("master", "mean", "variance", "copy", fake=_nothing)
def adamw_(
    master: Tensor,
    grad: Tensor,
    mean: Tensor,
    variance: Tensor,
    rates: Tensor,
    lr_scale: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    copy: Tensor | None,
) -> None:
    clipped = grad * rates[0]
    mean.mul_(beta1).add_(clipped, alpha=1 - beta1)
    variance.mul_(beta2).addcmul_(clipped, clipped, value=1 - beta2)
    spread = torch.mul(variance, rates[3], out=clipped).sqrt_().add_(eps)
    apply_update_(
        master, torch.div(mean, spread, out=spread).mul_(rates[2]), rates, lr_scale, 1.0, decay, copy
    )


@primitive(fake=lambda flat: flat.new_empty((), dtype=torch.float64))
def sum_of_squares(flat: Tensor) -> Tensor:
    """A float64 scalar. In parts, since a float64 copy of a whole bucket would be large."""
    return torch.stack([part.double().square().sum() for part in flat.split(2**22)]).sum()


# Coded gathers


@primitive("bits", fake=_nothing)
def decode_weights_(bits: Tensor, codes: Tensor) -> None:
    """codes [shards, bytes] -> the bits of bf16 weights, as int16 [shards, weights]. Both are contiguous."""
    coding.decode_(bits, codes)
