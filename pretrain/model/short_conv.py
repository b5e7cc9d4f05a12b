"""A short causal convolution that knows of documents, context parallelism and generation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain import kernels
from pretrain.model.cache import State
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts
from pretrain.parallel.recurrent import chunks_as_rows, preceding


def earlier_in_document(inputs: Inputs) -> Tensor | None:
    """[rows, positions] int32: how many tokens of its own document precede each. None without masks."""
    return None if inputs.document_starts is None else inputs.positions - inputs.document_starts


class ShortConv(nn.Module):
    """[tokens, channels] -> the same. It needs all of a row's tokens, as a column-split projection gives.

    `names` are taps of `arch.recurrent.conv_tensors`, whose channels lie side by side.
    """

    def __init__(self, parts: Parts, *names: str, silu: bool = False) -> None:
        super().__init__()
        self.cp = parts.axes.cp.group
        self.silu = silu
        self.weights = [parts[name] for name in names]
        self.biases = [bias for name in names if (bias := parts.get(f"{name}_bias")) is not None]
        self.history = self.weights[0].shape[1] - 1  # earlier positions that a token sees
        for name in names:
            self.register_parameter(name, parts[name])
            self.register_parameter(f"{name}_bias", parts.get(f"{name}_bias"))

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        if inputs.cache is not None:
            return inputs.cache.recur_rows(self, self._continued, x)
        rows = x.unflatten(0, inputs.tokens.shape)
        reach = earlier_in_document(inputs)
        if self.cp.size == 1 or not self.history:
            return self._convolve(rows, reach).flatten(0, 1)
        rows = chunks_as_rows(rows)
        joined = torch.cat([preceding(self.cp, rows, self.history), rows], 1)
        reach = None if reach is None else F.pad(chunks_as_rows(reach), (self.history, 0))
        return self._convolve(joined, reach)[:, self.history :].flatten(0, 1)

    def _convolve(self, x: Tensor, reach: Tensor | None) -> Tensor:
        return kernels.short_conv(x, self.weights, self.biases, reach, self.silu)

    def _continued(self, x: Tensor, before: State) -> tuple[Tensor, Tensor]:
        """The state is the last inputs."""
        joined = F.pad(x, (0, 0, self.history, 0)) if before is None else torch.cat([before, x], 1)
        return self._convolve(joined, None)[:, self.history :], joined[:, x.shape[1] :].clone()
