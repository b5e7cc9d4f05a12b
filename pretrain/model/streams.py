"""How the residual stream travels from unit to unit. A method may give a token several streams."""

from torch import Tensor, nn

from pretrain.arch.method import methods_of
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts


class ResidualStream(nn.Module):
    """One stream, of [tokens, dim]. A subclass carries [tokens, streams × dim]. Each unit builds one."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.dim = parts.config.model.dim

    def expand(self, embedding: Tensor) -> Tensor:
        """The embedding -> the streams that enter the first block."""
        return embedding

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor | None]:
        """A block's input, and whatever `write` needs besides its output."""
        return streams, None

    def write(self, output: Tensor, rest: Tensor | None) -> Tensor:
        """The streams after a block."""
        return output

    def reduce(self, streams: Tensor) -> Tensor:
        """The streams -> [tokens, dim], as the head reads them."""
        return streams


def residual_stream(parts: Parts, layer: int) -> ResidualStream:
    for method in methods_of(parts.config.model):
        if method.residual_stream:
            stream = parts.build(method.residual_stream, method, f"layers.{layer}.{method.name}.")
            assert isinstance(stream, ResidualStream)
            return stream
    return ResidualStream(parts)


class OnStreams(nn.Module):
    """Runs a block, which knows only one stream, on several."""

    def __init__(self, block: nn.Module, stream: ResidualStream) -> None:
        super().__init__()
        self.block = block
        self.stream = stream

    def forward(self, streams: Tensor, inputs: Inputs) -> Tensor:
        x, rest = self.stream.read(streams)
        return self.stream.write(self.block(x, inputs), rest)
