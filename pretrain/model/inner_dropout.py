"""torch's attention and RNNs draw their dropout inside one kernel. These take it from a function instead."""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Drop = Callable[[Tensor, float], Tensor]  # (a tensor whose first axis is the rows, the rate)

# torch hands this function to a `TorchFunctionMode` whole. The copy does not, so the mode sees its steps.
_whole: Any = F.multi_head_attention_forward
multi_head_attention = FunctionType(
    _whole.__code__, _whole.__globals__ | {"has_torch_function": lambda _: False}, argdefs=_whole.__defaults__
)


def attention(
    drop: Drop,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention`. It keeps all [positions, positions] weights for backward."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32))
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -math.inf) if is_boolean else scores + attn_mask
    sees_nothing = scores.isneginf().all(-1, keepdim=True)  # such a query gives 0, as in torch
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return drop(weights.to(value.dtype), dropout_p) @ value


def layer_by_layer(
    rnn: Callable,
    drop: Drop,
    x: Tensor,
    state: Any,
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    rate: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """`torch.gru` and its kin, which drop between their layers. An LSTM's state is two tensors."""
    count = len(weights) // layers
    last_states = []
    for layer in range(layers):
        if layer:
            x = drop(x, rate) if batch_first else drop(x.transpose(0, 1), rate).transpose(0, 1)
        is_lstm = not isinstance(state, Tensor)
        first = [part.chunk(layers)[layer] for part in state] if is_lstm else state.chunk(layers)[layer]
        own = weights[layer * count : (layer + 1) * count]
        x, *last = rnn(x, first, own, has_biases, 1, 0.0, train, bidirectional, batch_first)
        last_states.append(last)
    return x, *(torch.cat(parts) for parts in zip(*last_states, strict=True))
