"""Triton versions of the primitives, for NVIDIA and AMD GPUs.

All compute in fp32 and reach past 2**31 elements. None uses autotuning, or atomics whose order matters,
so each repeats bit for bit, and none makes the host wait. Attention and RoPE read the heads of a joined
projection where they lie, and the grouped products and the head follow strides. Any other strided input is
copied: a model gives none. copy_engine.py is a backend of its own, which is tried before this one.
"""

import torch

from pretrain.kernels.backends.triton import (
    attention,
    coding,
    elementwise,
    fp8,
    grouped,
    head,
    norms,
    rope,
    rows,
    symmetric,
)
from pretrain.kernels.registry import Kernel


def load(device: torch.device) -> dict[str, Kernel]:
    kernels: list[Kernel] = [
        attention.attention_forward,
        attention.attention_backward,
        coding.decode_weights_,
        elementwise.swiglu_forward,
        elementwise.swiglu_backward,
        elementwise.swiglu_forward_with_maxima,
        elementwise.swiglu_backward_with_maxima,
        elementwise.activation_forward,
        elementwise.activation_backward,
        elementwise.gate_forward,
        elementwise.gate_backward,
        elementwise.blend_forward,
        elementwise.blend_backward,
        elementwise.add_into_,
        fp8.quantize,
        elementwise.muon_momentum_,
        elementwise.apply_update_,
        elementwise.adamw_,
        elementwise.sum_of_squares,
        head.logit_statistics,
        head.logit_gradient_,
        head.loss_and_gradient_,
        norms.dropout_add,
        norms.row_dots,
        norms.rms_norm_forward,
        norms.add_rms_norm_forward,
        norms.rms_norm_backward,
        norms.layer_norm_forward,
        norms.add_layer_norm_forward,
        norms.layer_norm_backward,
        symmetric.symmetric_matmul,
        symmetric.orthogonalize_,
        grouped.grouped_matmul,
        grouped.grouped_weight_gradient_,
        rope.norm_rope_forward_,
        rope.norm_rope_backward_,
        rows.permute,
        rows.combine,
        rows.combine_backward,
        rows.gated_rows_forward,
        rows.gated_rows_backward,
        rows.embedding_backward_,
    ]
    return {kernel.__name__: kernel for kernel in kernels}
