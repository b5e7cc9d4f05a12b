"""One interface an op. Activations are [tokens, features] unless an op says otherwise.

reference.py   each op in plain torch, differentiated by autograd: `train.kernels=reference`
ops/           each op's own gradient formula, in terms of primitives
primitives.py  the raw forward and backward steps, in plain torch
backends/      faster versions of some primitives: C++, Triton, and the GPU kernels that torch ships
choice.py      offers an engine those for its device, and checks each before it is trusted
"""

from pretrain.kernels.blocks import Sparsity
from pretrain.kernels.choice import choose, configure, has_fast_bf16
from pretrain.kernels.ops.attention import (
    attention,
    attention_backward,
    attention_forward,
    document_mask,
    norm_rope,
    split_heads,
)
from pretrain.kernels.ops.elementwise import (
    add_layer_norm,
    add_rms_norm,
    dropout_add,
    fork_layer_norm,
    fork_rms_norm,
    gelu,
    gelu_exact,
    joined_clamped_glu,
    joined_geglu,
    joined_swiglu,
    layer_norm,
    relu2,
    rms_norm,
    sigmoid_gate,
    split_rms_norm,
    swiglu,
)
from pretrain.kernels.ops.embeddings import add_gated_rows, blend, embedding
from pretrain.kernels.ops.experts import combine, grouped_linear, joined_grouped_linear, permute
from pretrain.kernels.ops.head import head_loss
from pretrain.kernels.ops.linear import joined_linear, linear
from pretrain.kernels.ops.newton_schulz import newton_schulz_
from pretrain.kernels.ops.updates import adamw_, apply_update_, muon_momentum_
from pretrain.kernels.primitives import decode_weights_, sum_of_squares
from pretrain.kernels.reference import Dropout, HeadLoss, soft_cap
from pretrain.kernels.transfer import to_device

__all__ = [
    "Dropout",
    "HeadLoss",
    "Sparsity",
    "adamw_",
    "add_gated_rows",
    "add_layer_norm",
    "add_rms_norm",
    "apply_update_",
    "attention",
    "attention_backward",
    "attention_forward",
    "blend",
    "choose",
    "combine",
    "configure",
    "decode_weights_",
    "document_mask",
    "dropout_add",
    "embedding",
    "fork_layer_norm",
    "fork_rms_norm",
    "gelu",
    "gelu_exact",
    "grouped_linear",
    "has_fast_bf16",
    "head_loss",
    "joined_clamped_glu",
    "joined_geglu",
    "joined_grouped_linear",
    "joined_linear",
    "joined_swiglu",
    "layer_norm",
    "linear",
    "muon_momentum_",
    "newton_schulz_",
    "norm_rope",
    "permute",
    "relu2",
    "rms_norm",
    "sigmoid_gate",
    "soft_cap",
    "split_heads",
    "split_rms_norm",
    "sum_of_squares",
    "swiglu",
    "to_device",
]
