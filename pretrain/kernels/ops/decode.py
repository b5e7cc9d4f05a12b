"""Decodes the weights of a compressed all-gather. `comm/coding.py` has the code."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pretrain.comm import coding
from pretrain.comm.coding import encode_
from pretrain.kernels.registry import Call, no_result, primitive
from pretrain.kernels.samples import Samples, samples
from pretrain.sharding.code_layout import code_sizes


@primitive("bits", fake=no_result)
def decode_weights_(bits: Tensor, codes: Tensor) -> None:
    """codes [shards, bytes] -> the bits of bf16 weights, as int16 [shards, weights]. Both are contiguous."""
    coding.decode_(bits, codes)


@samples("decode_weights_")
def _codes_samples(make: Samples) -> Iterator[Call]:
    """Three shards, whose blocks differ in their scale, and so in their windows."""
    runs = -(-make.rows * make.width // 64)
    scales = 2.0 ** (torch.arange(runs) // 8 % 40 - 20)
    shards = (torch.randn(3, runs, 64, generator=make.generator) * scales[:, None]).bfloat16().flatten(1)
    codes = torch.empty(3, sum(code_sizes(64 * runs)), dtype=torch.uint8)
    for code, shard in zip(codes, shards, strict=True):
        encode_(code, shard)
    bits = torch.zeros(shards.shape, dtype=torch.int16, device=make.device)
    yield "decode_weights_", bits, codes.to(make.device)
