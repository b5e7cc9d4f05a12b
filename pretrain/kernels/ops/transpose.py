"""Transposes a matrix of bytes: an fp8 matmul wants the weight in another layout in backward."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pretrain.kernels.registry import Call, primitive
from pretrain.kernels.samples import Samples, samples


@primitive(fake=lambda matrix: matrix.new_empty(matrix.shape[::-1]), slack=0)
def transpose_bytes(matrix: Tensor) -> Tensor:
    """uint8 [rows, columns] -> [columns, rows]. Both are contiguous."""
    return matrix.T.clone(memory_format=torch.contiguous_format)


@samples("transpose_bytes")
def _bytes_samples(make: Samples) -> Iterator[Call]:
    yield "transpose_bytes", make.integers(0, 256, make.rows, make.width).to(torch.uint8)
