"""The ops that models are built of. Activations are [tokens, features] unless an op says otherwise.

ops/         one file an op, with its
             - reference: plain torch, differentiated by autograd, which `train.kernels=reference` runs;
             - primitives: the raw forward and backward steps, in plain torch;
             - op: an autograd function over those primitives;
             - sample calls of the primitives.
backends/    faster versions of some primitives: C++, Triton, and the GPU kernels that torch ships
choice.py    offers an engine those for its device, and checks each on its samples before it is trusted
"""

import importlib
import pkgutil

from pretrain.kernels import ops
from pretrain.kernels.blocks import Sparsity
from pretrain.kernels.choice import choose, has_fast_bf16
from pretrain.kernels.ops.activations import gelu, gelu_exact, joined_clamped_glu, joined_geglu, relu2
from pretrain.kernels.ops.attention import AttentionOptions, attention, document_mask
from pretrain.kernels.ops.blend import blend
from pretrain.kernels.ops.decode import decode_weights_
from pretrain.kernels.ops.dropout import Dropout, dropout_add
from pretrain.kernels.ops.embedding import embedding
from pretrain.kernels.ops.gate import sigmoid_gate
from pretrain.kernels.ops.gated_norm import gated_norm
from pretrain.kernels.ops.gated_rows import add_gated_rows
from pretrain.kernels.ops.grouped_linear import grouped_linear, joined_grouped_linear
from pretrain.kernels.ops.head import HeadLoss, head_loss
from pretrain.kernels.ops.linear import joined_linear, linear
from pretrain.kernels.ops.losses import ChunkLoss, CrossEntropy, TokenLoss, VocabularyShard
from pretrain.kernels.ops.newton_schulz import newton_schulz_
from pretrain.kernels.ops.norms import (
    add_layer_norm,
    add_rms_norm,
    fork_layer_norm,
    fork_rms_norm,
    layer_norm,
    rms_norm,
    split_rms_norm,
)
from pretrain.kernels.ops.recurrence import recurrence
from pretrain.kernels.ops.rope import norm_rope, split_heads
from pretrain.kernels.ops.routing import combine, permute
from pretrain.kernels.ops.short_conv import short_conv
from pretrain.kernels.ops.soft_cap import soft_cap
from pretrain.kernels.ops.swiglu import joined_swiglu
from pretrain.kernels.ops.updates import sum_of_squares
from pretrain.kernels.transfer import to_device

__all__ = [
    "AttentionOptions",
    "ChunkLoss",
    "CrossEntropy",
    "Dropout",
    "HeadLoss",
    "Sparsity",
    "TokenLoss",
    "VocabularyShard",
    "add_gated_rows",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "blend",
    "choose",
    "combine",
    "decode_weights_",
    "document_mask",
    "dropout_add",
    "embedding",
    "fork_layer_norm",
    "fork_rms_norm",
    "gated_norm",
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
    "newton_schulz_",
    "norm_rope",
    "permute",
    "recurrence",
    "relu2",
    "rms_norm",
    "short_conv",
    "sigmoid_gate",
    "soft_cap",
    "split_heads",
    "split_rms_norm",
    "sum_of_squares",
    "to_device",
]

# A backend offers all its kernels, so every primitive must be declared, whether or not it is listed here.
for _op in pkgutil.iter_modules(ops.__path__):
    importlib.import_module(f"{ops.__name__}.{_op.name}")
