"""A layer's linear projection. Its tensors' axes decide the collectives, so layers need no sharding code."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from pretrain import kernels
from pretrain.arch.specs import SPLIT_BY, TensorSpec
from pretrain.errors import UserError
from pretrain.kernels.ops.fp8 import Fp8Linear
from pretrain.kernels.ops.grouped_fp8 import Fp8GroupedLinear
from pretrain.kernels.ops.linear import DENSE, Linear
from pretrain.parallel.tensor import TensorParallel


class Projection(nn.Module):
    """[tokens, in] -> [tokens, the weights' outputs side by side]

    With its outputs split over `tp`, it takes the residual stream's tokens and gives all tokens. With its
    inputs split, it does the reverse. Otherwise it is local.
    """

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        weights: Sequence[nn.Parameter],
        biases: Sequence[nn.Parameter | None],
        tp: TensorParallel,
        fp8: Fp8Linear | None,
    ) -> None:
        super().__init__()
        self.tp = tp
        self.weights = tuple(weights)  # or, where they lie end to end, one view of them all
        self.names = tuple(spec.name for spec in specs)
        self.fp8 = fp8
        self.biases = tuple(bias for bias in biases if bias is not None)
        splits = {tuple(SPLIT_BY.get(axis) == "tp" for axis in spec.axes[-2:]) for spec in specs}
        self.splits_outputs, self.splits_inputs = min(splits)
        alone = len(weights) == 1 and not self.splits_outputs
        if len(splits) > 1 or len(self.biases) not in (0, len(weights)) or (self.splits_inputs and not alone):
            raise UserError(
                f"{' and '.join(spec.name for spec in specs)} cannot be one matmul. Its matrices must be "
                "split alike, and all or none have a bias. One with split inputs stands alone."
            )
        for spec, weight, bias in zip(specs, weights, biases, strict=True):
            name = spec.name.rpartition(".")[2]
            self.register_parameter(name, weight)
            self.register_parameter(f"{name}_bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.splits_outputs:
            return self.tp.column_linear(x, self.weights, self.biases, self._linear())
        if self.splits_inputs:
            out = self.tp.row_linear(x, self.weights[0], self._linear())
            return out + self.biases[0] if self.biases else out
        return self.local(x)

    def local(self, x: Tensor) -> Tensor:
        """This rank's term alone, for a layer that does its own collectives."""
        return kernels.joined_linear(x, self.weights, self._own_biases(), self._linear())

    def grouped(self, x: Tensor, counts: Tensor) -> Tensor:
        """For stacks of experts: the next counts[e] rows of x meet this rank's expert e."""
        parts = [part for bias in self._own_biases() for part in bias.split(len(counts))]
        bias = torch.cat(parts, 1) if parts else None
        if isinstance(fp8 := self._linear(), Fp8Linear):
            return kernels.joined_grouped_linear(
                x, self.weights, counts, bias, partial(Fp8GroupedLinear, fp8)
            )
        return kernels.joined_grouped_linear(x, self.weights, counts, bias)

    def _own_biases(self) -> Sequence[Tensor]:
        """Where the ranks' terms will be summed, the first rank's holds the bias."""
        if self.splits_inputs and self.tp.group.size > 1:
            return [bias * (self.tp.group.rank == 0) for bias in self.biases]
        return self.biases

    def _linear(self) -> Linear:
        """Evaluation never uses fp8."""
        return self.fp8 if self.fp8 is not None and torch.is_grad_enabled() else DENSE
