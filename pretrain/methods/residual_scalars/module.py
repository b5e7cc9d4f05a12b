"""The two streams of residual scalars."""

import torch
from torch import Tensor

from pretrain import kernels
from pretrain.model.parts import Parts
from pretrain.model.streams import ResidualStream


class WithEmbedding(ResidualStream):
    """[tokens, x | x₀], where x₀ is the embedding."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.stream = parts.get("stream")
        self.embedding = parts.get("embedding")

    def expand(self, embedding: Tensor) -> Tensor:
        return torch.cat([embedding, embedding], -1)

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.stream is None or self.embedding is None:  # a block after `model.layers` has no scalars
            x, embedding = streams.chunk(2, -1)
        else:
            x, embedding = kernels.blend(streams, self.stream, self.embedding)
        return x.contiguous(), embedding

    def write(self, output: Tensor, rest: Tensor | None) -> Tensor:
        assert rest is not None
        return torch.cat([output, rest], -1)

    def reduce(self, streams: Tensor) -> Tensor:
        return streams[..., : self.dim]
