"""Allocates each primitive's results, and puts its arguments in the form that the C++ reads."""

from typing import Any, overload

import torch
from torch import Tensor

from pretrain.kernels.backends.cpu.build import call
from pretrain.kernels.backends.results import by_query, starting_lse
from pretrain.kernels.ops.activations import ACTIVATIONS, GATED
from pretrain.kernels.ops.attention import KernelOptions
from pretrain.kernels.ops.gated_norm import GATINGS
from pretrain.kernels.ops.newton_schulz import NORM_FLOOR, restart_span
from pretrain.kernels.ops.recurrence import RULES, new_gradients, new_results
from pretrain.kernels.registry import Backend

KERNELS = Backend()
_AMX = torch.cpu._is_amx_tile_supported()


@overload
def _rows(x: Tensor) -> Tensor: ...
@overload
def _rows(x: None) -> None: ...
def _rows(x: Tensor | None) -> Tensor | None:
    """With its last dimension contiguous."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def _table(x: Tensor | None) -> Tensor | None:
    return None if x is None else _rows(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _partial_sums(x: Tensor) -> Tensor:
    """A row for each task that adds to a norm weight's gradient."""
    return torch.zeros(min(1 + x.numel() // 2**15, 128), x.shape[-1], dtype=torch.float32, device=x.device)


# Matmuls


def _torch_is_better(a: Tensor, b: Tensor) -> bool:
    """oneDNN has the AMX instructions, and a matmul of a few rows does not repay packing b."""
    return a.shape[0] < 6 or (_AMX and a.dtype == torch.bfloat16) or not (a.numel() and b.numel())


def _multiply(out: Tensor, a: Tensor, b: Tensor, add: Tensor | None, alpha: float, beta: float) -> None:
    assert a.dtype == b.dtype and out.itemsize >= a.itemsize, "fp32 tiles would overrun a bf16 tensor"
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    call("matmul", out, a, b, add, float(alpha), float(beta))


@KERNELS.kernel
def matmul(a: Tensor, b: Tensor, add: Tensor | None, alpha: float, beta: float) -> Any:
    if _torch_is_better(a, b):
        return NotImplemented
    out = a.new_empty(a.shape[0], b.shape[1])
    add = None if add is None else _rows(add.float()).expand(out.shape)
    _multiply(out, a, b, add, alpha, beta)
    return out


@KERNELS.kernel
def matmul_into_(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> Any:
    if _torch_is_better(a, b):
        if not (accumulate and out.dtype != a.dtype and out.is_contiguous()):
            return NotImplemented
        # out += a bf16 product. torch would first copy it to fp32.
        return call("apply_update", out.view(-1), (a @ b).reshape(-1), 1.0, -1.0, None)
    return _multiply(out, a, b, out.float() if accumulate else None, 1.0, 1.0)


@KERNELS.kernel
def orthogonalize_(matrices: list[Tensor], coefficients: list[float], dtype: torch.dtype) -> Any:
    if dtype == torch.bfloat16 and _AMX:  # there a whole matmul of oneDNN's beats half of one of ours
        return NotImplemented
    costs = sorted(((min(x.shape) * x.numel(), index) for index, x in enumerate(matrices)), reverse=True)
    ordered = [matrices[index] for _, index in costs]
    # All threads share a matrix that would hold up the others alone, or whose copies would take much memory.
    even_share = sum(cost for cost, _ in costs) / torch.get_num_threads()
    shared = sum(cost > min(even_share / 2, 2**31) for cost, _ in costs)
    steps = torch.tensor(coefficients, dtype=torch.float64)
    span = restart_span(dtype)
    call("orthogonalize", ordered, len(ordered), shared, steps, span, dtype == torch.bfloat16, NORM_FLOOR)
    return None


# Norms and element-wise steps


@KERNELS.kernel
def dropout_add_forward(branch: Tensor, residual: Tensor | None, rate: float, keys: Tensor | None) -> Tensor:
    total = _like(branch)
    call("dropout_add", _table(total), _table(branch), _table(residual), rate, keys)
    return total


@KERNELS.kernel
def row_dots(a: Tensor, b: Tensor, weight: Tensor | None = None) -> Tensor:
    dots = a.new_empty(a.shape[:-1], dtype=torch.float32)
    call("row_dots", dots.view(-1), _table(a), _table(b), _rows(weight))
    return dots


@KERNELS.kernel
def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None) -> Tensor:
    normed = _like(x)
    whole = None if scale is None else scale.flatten()
    call("rms_norm_forward", _table(normed), _table(x), None, None, _rows(weight), eps, 0.0, None, whole)
    return normed


@KERNELS.kernel
def add_rms_norm_forward(
    residual: Tensor, branch: Tensor, weight: Tensor, eps: float, rate: float, keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    total = _like(branch)
    normed = _like(branch)
    tables = map(_table, (normed, total, residual, branch))
    call("rms_norm_forward", *tables, _rows(weight), eps, rate, keys, None)
    return total, normed


@KERNELS.kernel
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
    grad_x = _like(x)
    partial = _partial_sums(x)
    pairs = None if scale is None or along is None else _table(torch.stack([scale, along], -1))
    call("rms_norm_backward", *map(_table, (grad_x, partial, grad, grad_total, x)), _rows(weight), eps, pairs)
    grad_weight.add_(partial.sum(0))
    return grad_x


@KERNELS.kernel
def layer_norm_forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    normed = _like(x)
    call(
        "layer_norm_forward",
        *map(_table, (normed, x, None, None)),
        _rows(weight),
        _rows(bias),
        eps,
        0.0,
        None,
    )
    return normed


@KERNELS.kernel
def add_layer_norm_forward(
    residual: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    rate: float,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor]:
    total = _like(branch)
    normed = _like(branch)
    tables = map(_table, (normed, total, residual, branch))
    call("layer_norm_forward", *tables, _rows(weight), _rows(bias), eps, rate, keys)
    return total, normed


@KERNELS.kernel
def layer_norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad_weight: Tensor,
    grad_bias: Tensor,
) -> Tensor:
    grad_x = _like(x)
    partial = _partial_sums(x).repeat(1, 2)  # [parts, weight | bias]
    call("layer_norm_backward", *map(_table, (grad_x, partial, grad, grad_total, x)), _rows(weight), eps)
    for total, sums in zip((grad_weight, grad_bias), partial.sum(0).tensor_split(2), strict=True):
        total.add_(sums)
    return grad_x


def _angles(cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if cos is None or sin is None else (_rows(cos.float()), _rows(sin.float()))


@KERNELS.kernel
def norm_rope_forward_(
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    cos: Tensor | None,
    sin: Tensor | None,
    rotary: int | None = None,
) -> None:
    call("norm_rope_forward", out, _rows(x), _rows(weight), eps, *_angles(cos, sin))


@KERNELS.kernel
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
    partial = _partial_sums(grad)
    call("norm_rope_backward", grad_x, partial, _rows(grad), _rows(x), _rows(weight), eps, *_angles(cos, sin))
    if weight is not None:
        grad_weight.add_(partial.sum(0))


def _halves(joined: Tensor) -> tuple[Tensor, ...]:
    return _rows(torch.atleast_2d(joined).flatten(0, -2)).tensor_split(2, 1)


@KERNELS.kernel
def swiglu_forward(joined: Tensor) -> Tensor:
    y = joined.new_empty(*joined.shape[:-1], joined.shape[-1] // 2)
    call("swiglu_forward", _table(y), *_halves(joined))
    return y


@KERNELS.kernel
def swiglu_backward(grad: Tensor, joined: Tensor) -> Tensor:
    grad_joined = _like(joined)
    call("swiglu_backward", *_halves(grad_joined), _table(grad), *_halves(joined))
    return grad_joined


@KERNELS.kernel
def activation_forward(x: Tensor, kind: str, limit: float) -> Tensor:
    y = x.new_empty(*x.shape[:-1], x.shape[-1] // (1 + (kind in GATED)))
    call("activation", _table(y), None, _table(x), ACTIVATIONS.index(kind), limit)
    return y


@KERNELS.kernel
def activation_backward(grad: Tensor, x: Tensor, kind: str, limit: float) -> Tensor:
    grad_x = _like(x)
    call("activation", *map(_table, (grad, grad_x, x)), ACTIVATIONS.index(kind), limit)
    return grad_x


@KERNELS.kernel
def gate_forward(x: Tensor, gate: Tensor) -> Tensor:
    y = _like(x)
    call("gate_forward", *map(_table, (y, x, gate)))
    return y


@KERNELS.kernel
def gate_backward(grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    grads = _like(x), _like(gate)
    call("gate_backward", *map(_table, (*grads, grad, x, gate)))
    return grads


@KERNELS.kernel
def blend_forward(streams: Tensor, a: Tensor, b: Tensor) -> Tensor:
    y = streams.new_empty(*streams.shape[:-1], streams.shape[-1] // 2)
    call("blend_forward", _table(y), *_halves(streams), a.item(), b.item())
    return y


@KERNELS.kernel
def blend_backward(
    grad: Tensor, grad_first: Tensor, streams: Tensor, a: Tensor, b: Tensor, grad_a: Tensor, grad_b: Tensor
) -> Tensor:
    grad_streams = _like(streams)
    partial = _partial_sums(grad)[:, :1].repeat(1, 2)
    inputs = _table(grad), _table(grad_first), *_halves(streams), a.item(), b.item()
    call("blend_backward", *_halves(grad_streams), partial, *inputs)
    for total, sums in zip((grad_a, grad_b), partial.sum(0), strict=True):
        total.add_(sums)
    return grad_streams


@KERNELS.kernel
def gated_rows_forward(v: Tensor, gates: Tensor, ids: Tensor, table: Tensor, scale: float) -> Tensor:
    y = _like(v)
    call("gated_rows", y, None, _rows(v), gates, ids, _rows(table), scale)
    return y


@KERNELS.kernel
def gated_rows_backward(
    grad: Tensor, gates: Tensor, ids: Tensor, table: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    grads = _like(grad), _like(gates)
    call("gated_rows", *grads, _rows(grad), gates, ids, _rows(table), scale)
    return grads


# Attention


def _attention_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    assert k.dtype == v.dtype, "fp32 tiles would overrun a bf16 tensor"
    return _rows(q), _rows(k), _rows(v)


def _options(*values: float | None) -> list[float]:
    """The C++ reads 0 as not given."""
    return [float(value or 0) for value in values]


def _first_keys(first: Tensor | None, q: Tensor, block: int | None) -> Tensor | None:
    if first is None:
        return None
    return _rows(first.int()) if block else first.int().expand(q.shape[:2])


@KERNELS.kernel
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor | None,
    options: KernelOptions,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    offset, scale, softcap, block, _ = options
    out = by_query(q, v.shape[3], block)
    lse = starting_lse(q, sinks)
    inputs = *_attention_inputs(q, k, v), _first_keys(first, q, block)
    call("attention_forward", out, lse, *inputs, offset, *_options(scale, softcap), block or 0)
    return out.to(q.dtype), lse


@KERNELS.kernel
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
    batch, keys, key_heads, size = k.shape
    # A task is one key head, unless that would leave threads idle. Then it is one query head.
    split = (
        batch * key_heads < 4 * torch.get_num_threads() and batch * key_heads % torch.get_num_threads() != 0
    )
    heads, dtype = (q.shape[2], torch.float32) if split else (key_heads, k.dtype)
    grad_k, grad_v = (x.new_empty(batch, keys, heads, x.shape[3], dtype=dtype) for x in (k, v))
    grad_q = by_query(q, size, block)
    inputs = _rows(grad), *_attention_inputs(q, k, v), _rows(out), lse.float(), _first_keys(first, q, block)
    call("attention_backward", grad_q, grad_k, grad_v, *inputs, offset, *_options(scale, softcap), block or 0)
    if split:
        grad_k, grad_v = (x.unflatten(2, (key_heads, -1)).sum(3).to(k.dtype) for x in (grad_k, grad_v))
    return grad_q.to(q.dtype), grad_k, grad_v


# The head and experts


@KERNELS.kernel
def logit_statistics(logits: Tensor, targets: Tensor, softcap: float | None = None) -> Tensor:
    statistics = logits.new_empty(3, len(targets), dtype=torch.float32)
    call("logit_statistics", statistics, logits, targets.long(), *_options(softcap))
    return statistics


@KERNELS.kernel
def logit_gradient_(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    softmax_scale: Tensor,
    target_scale: Tensor,
    softcap: float | None = None,
) -> None:
    by_row = targets.long(), lse.float(), softmax_scale.float(), target_scale.float()
    call("logit_gradient", logits, *by_row, *_options(softcap))


@KERNELS.kernel
def permute_forward(x: Tensor, slots: Tensor, rows: int) -> Tensor:
    out = x.new_empty(rows, x.shape[1])
    call("spread", out, None, _rows(x), None, slots.long(), None)
    return out


@KERNELS.kernel
def combine_forward(y: Tensor, slots: Tensor, gates: Tensor | None) -> Tensor:
    out = y.new_empty(len(slots), y.shape[1])
    call("combine", out, _rows(y), slots.long(), None if gates is None else gates.float())
    return out


@KERNELS.kernel
def combine_backward(grad: Tensor, y: Tensor, slots: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    grad_y = _like(y)
    grad_gates = gates.new_empty(gates.shape, dtype=torch.float32)
    call("spread", grad_y, grad_gates, _rows(grad), _rows(y), slots.long(), gates.float())
    return grad_y, grad_gates.to(gates.dtype)


# Updates


def _update(name: str, *arguments: Any) -> None:
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    assert all(x.shape == (tensors[0].numel(),) and x.is_contiguous() for x in tensors), "flat, of one size"
    call(name, *arguments)


@KERNELS.kernel
def muon_momentum_(grad: Tensor, momentum: Tensor, rates: Tensor, nesterov: bool) -> None:
    clip, *_, beta, _ = rates.tolist()
    _update("muon_momentum", grad, momentum, clip, beta, nesterov)


@KERNELS.kernel
def apply_update_(
    master: Tensor,
    update: Tensor,
    rates: Tensor,
    lr_scale: float,
    scale: float,
    decay: float,
    copy: Tensor | None,
) -> None:
    lr = lr_scale * rates.tolist()[1]
    _update("apply_update", master, update, 1 - lr * decay, lr * scale, copy)


@KERNELS.kernel
def adamw_(
    master: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, rates: Tensor, *constants: Any
) -> None:
    (clip, lr, _, _, count, *_) = rates.tolist()
    (lr_scale, *averaging_and_decay, copy) = constants
    state = master, grad, mean, variance
    _update("adamw", *state, clip, lr_scale * lr, *map(float, averaging_and_decay), int(count), copy)


@KERNELS.kernel
def sum_of_squares(flat: Tensor) -> Tensor:
    partial = flat.new_empty(1 + flat.numel() // 2**16, dtype=torch.float64)
    call("sum_of_squares", partial, flat.reshape(-1).contiguous())
    return partial.sum()


# Recurrent layers


def _declare_recurrence(rule: str) -> None:
    delta = rule != "mamba2"

    def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
        results = new_results(*inputs)
        call("recurrence_forward", *results, *map(_rows, inputs), delta)
        return results

    def backward(grad: Tensor, grad_state: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        grad_q, grad_k, *others = new_gradients(grad, grad_state, *inputs)
        rows, length, key_heads, key_dim = grad_q.shape
        shares_keys = grad.shape[2] > key_heads
        by_head: Any = grad_q, grad_k
        if shares_keys:
            by_head = grad_state.new_empty(2, rows, length, grad.shape[2], key_dim)
        call("recurrence_backward", *by_head, *others, *map(_rows, (grad, grad_state, *inputs)), delta)
        if shares_keys:
            grad_q[:], grad_k[:] = by_head.unflatten(3, (key_heads, -1)).sum(4)
        return grad_q, grad_k, *others

    KERNELS[f"{rule}_forward"] = forward
    KERNELS[f"{rule}_backward"] = backward


for _rule in RULES:
    _declare_recurrence(_rule)


@KERNELS.kernel
def short_conv_forward(
    x: Tensor, taps: Tensor, bias: Tensor | None, reach: Tensor | None, silu: bool
) -> Tensor:
    y = _like(x)
    call("short_conv_forward", y, _rows(x), _rows(taps), _rows(bias), reach, silu)
    return y


@KERNELS.kernel
def short_conv_backward(
    grad: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None, reach: Tensor | None, silu: bool
) -> Any:
    if len(taps) > 16:
        return NotImplemented
    grad_x = _like(x)
    partial = taps.new_zeros(min(1 + x.shape[:2].numel() // 64, 128), len(taps) + 1, x.shape[2])
    call("short_conv_backward", grad_x, partial, *map(_rows, (grad, x, taps)), _rows(bias), reach, silu)
    return grad_x, partial.sum(0)


@KERNELS.kernel
def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, gating: str) -> Tensor:
    y = _like(x)
    by_group = _rows(weight).expand(x.shape[1:])
    call("gated_norm_forward", y, _rows(x), _rows(gate), by_group, eps, GATINGS.index(gating))
    return y


@KERNELS.kernel
def gated_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gating: str
) -> tuple[Tensor, Tensor, Tensor]:
    grads = _like(x), _like(x)
    partial = _partial_sums(grads[0].flatten(1))
    inputs = *map(_rows, (grad, x, gate)), _rows(weight).expand(x.shape[1:])
    call("gated_norm_backward", *grads, partial, *inputs, eps, GATINGS.index(gating))
    return *grads, partial.view(-1, *weight.shape).sum(0)
