"""The GPU kernels that torch ships: cuDNN and flash attention, and cuBLAS's fp32 sums and fp8 products.

`scaled_dot_product_attention` hides the log-sum-exp, which ring attention needs. So this asks torch which
kernel it would choose, and calls that one itself, as torch's own context parallelism does.

cuDNN builds a plan for each new shape, which costs far more than the call. So where lengths vary, as in
evaluation and sampling, attention goes to Triton, whose one binary serves them all.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from pretrain.kernels.backends.strides import head_spacing
from pretrain.kernels.ops.attention import KernelOptions, add_sinks
from pretrain.kernels.registry import Backend, current, plans_each_shape

VENDOR = Backend()
aten = torch.ops.aten
_choices: dict[tuple, SDPBackend] = {}


def load(device: torch.device) -> Backend:
    return VENDOR


@VENDOR.kernel
def matmul_into_(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> Any:
    if out.dtype != torch.float32 or a.dtype == out.dtype or not (a.numel() and b.numel()):
        return NotImplemented
    torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(accumulate), out=out)


@VENDOR.kernel
def scaled_matmul_(out: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, fast: bool) -> Any:
    if not (a.numel() and b.numel()):
        return NotImplemented
    torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=out.dtype, use_fast_accum=fast, out=out)


def _packed(x: Tensor) -> Tensor:
    """Contiguous, on an aligned address. cuDNN's cached plans assume that of all but q, k and v."""
    return x.clone(memory_format=torch.contiguous_format) if x.storage_offset() % 8 else x.contiguous()


def _by_head(x: Tensor) -> Tensor:
    """Heads of a joined projection stay where they are. 8 divides their size, and so their strides."""
    return (x if head_spacing(x) and x.storage_offset() % 8 == 0 else _packed(x)).transpose(1, 2)


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous()


def _is_plain(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, offset: int) -> bool:
    """Square and causal, or with no mask at all. A single query or key is left to Triton."""
    queries = q.shape[1]
    keys = k.shape[1]
    whole = offset >= keys - 1 or (offset == 0 and queries == keys)
    aligned = q.shape[3] % 8 == v.shape[3] % 8 == 0
    return first is None and whole and min(queries, keys) > 1 and len(q) > 0 and aligned


def choice(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> SDPBackend:
    cuda = torch.backends.cuda
    settings = (
        cuda.cudnn_sdp_enabled(),
        cuda.flash_sdp_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    )
    key = q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, q.device, causal, settings
    if key not in _choices:
        with torch.enable_grad():  # so that the choice has a backward too
            q = q.detach().requires_grad_()
            _choices[key] = SDPBackend(torch._fused_sdp_choice(q, k, v, is_causal=causal, enable_gqa=True))
    return _choices[key]


@VENDOR.kernel
@plans_each_shape
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor | None,
    options: KernelOptions,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    offset, scale, softcap, _, _ = options
    if softcap is not None or not _is_plain(q, k, v, first, offset):
        return NotImplemented
    (q, k, v) = map(_by_head, (q, k, v))
    causal = offset == 0
    match choice(q, k, v, causal):
        case SDPBackend.CUDNN_ATTENTION:
            out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
                q, k, v, None, True, 0.0, causal, scale=scale
            )
        case SDPBackend.FLASH_ATTENTION:
            out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
        case _:
            return NotImplemented
    return add_sinks(_by_token(out), lse.reshape(q.shape[:3]).contiguous(), sinks)


@VENDOR.kernel
@plans_each_shape
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    first: Tensor | None,
    options: KernelOptions,
) -> tuple[Tensor, ...]:
    offset, scale, softcap, _, _ = options
    # Both sum q's gradient with atomics, and neither has a soft-cap.
    if current().deterministic or softcap is not None or not _is_plain(q, k, v, first, offset):
        return NotImplemented
    (q, k, v) = map(_by_head, (q, k, v))
    causal = offset == 0
    grad = _packed(grad).transpose(1, 2)
    out = _packed(out).transpose(1, 2)
    lse = _packed(lse)
    mask = None, None, q.shape[2], k.shape[2], 0.0, causal  # no packed lengths, and no dropout
    seed = q.new_empty((), dtype=torch.int64)  # read only for dropout
    match choice(q, k, v, causal):
        case SDPBackend.CUDNN_ATTENTION:
            backward = aten._scaled_dot_product_cudnn_attention_backward
            grads = backward(grad, q, k, v, out, lse[..., None], seed, seed, None, *mask, scale=scale)
        case SDPBackend.FLASH_ATTENTION:
            state = seed if torch.version.hip else q.new_empty(2, dtype=torch.uint64)
            grads = aten._scaled_dot_product_flash_attention_backward(
                grad, q, k, v, out, lse, *mask, state, seed, scale=scale
            )
        case _:
            return NotImplemented
    return tuple(map(_by_token, grads))
