"""What every layer is built from."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from pretrain.arch.layer import LayerSpec
from pretrain.arch.method import methods_of
from pretrain.arch.model import prefix_of
from pretrain.arch.specs import TensorSpec
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.kernels.ops.fp8 import Fp8Linear
from pretrain.model import own_parameters
from pretrain.model.inputs import Inputs
from pretrain.model.partly_frozen import PartlyFrozen
from pretrain.model.projection import Projection
from pretrain.model.residual import Norm
from pretrain.parallel.axes import Axes
from pretrain.registry import resolve
from pretrain.sharding.boxes import Box
from pretrain.sharding.cuts import padding_rows


@dataclass(frozen=True)
class Parts:
    """A layer owns no memory. It looks its weights up here, by the names that its description gave them."""

    config: Config
    axes: Axes
    weights: dict[str, nn.Parameter]
    boxes: dict[str, Box]  # the part of each weight that this rank computes with
    specs: dict[str, TensorSpec]
    joined: dict[tuple[str, ...], nn.Parameter] = field(default_factory=dict)  # views of several weights
    fp8: Callable[[tuple[str, ...]], Fp8Linear | None] = lambda names: None  # by a matmul's matrices
    spec: Any = None  # the description of the layer that is being built
    prefix: str = ""

    def __getitem__(self, name: str) -> nn.Parameter:
        if (weight := self.get(name)) is None:
            raise UserError(
                f"{type(self.spec).__name__} has no tensor {name}. Add it to the method `tensors`."
            )
        return weight

    def get(self, name: str) -> nn.Parameter | None:
        return self.weights.get(self.prefix + name)

    def linear(self, *names: str) -> Projection | PartlyFrozen:
        """One matmul with these matrices and their `NAME_bias`, split over the ranks as their axes say."""
        runs = itertools.groupby(names, lambda name: self[name].requires_grad)
        projections = [self._projection(*run) for _, run in runs]
        return projections[0] if len(projections) == 1 else PartlyFrozen(projections)

    def _projection(self, *names: str) -> Projection:
        weights = [self[name] for name in names]
        biases = [self.get(f"{name}_bias") for name in names]
        full = [self.prefix + name for name in names]
        projection = Projection(
            [self.specs[name] for name in full], weights, biases, self.axes.tp, self.fp8(tuple(full))
        )
        whole = self.joined.get(tuple(full))
        bias = self.joined.get(tuple(f"{name}_bias" for name in full))
        if whole is not None and (bias is not None or not projection.biases):
            projection.weights = (whole,)
            projection.biases = () if bias is None else (bias,)
        return projection

    def norm(self, name: str, eps: float | None = None) -> Norm:
        """RMSNorm, or LayerNorm if there is a `NAME_bias`."""
        weight = self[name]
        bias = self.get(f"{name}_bias")
        eps = eps or self.config.model.norm_eps
        return Norm(weight, bias, eps, self.specs[self.prefix + name].zero_centered)

    def layer(self, spec: LayerSpec) -> nn.Module:
        """A block's sequence mixer or feed-forward layer."""
        return self.build(spec.module, spec, prefix_of(spec, methods_of(self.config.model)))

    def build(self, module: Any, spec: Any, prefix: str, *first: object) -> nn.Module:
        """A module that a description names. It gets `first`, and then the parts under `prefix`."""
        if module is None:
            raise UserError(f"{type(spec).__name__} has no `module`. Set that to its nn.Module.")
        parts = replace(self, spec=spec, prefix=prefix)
        if isinstance(spec, LayerSpec) and spec.plugin_code is not None:
            return own_parameters.build(parts)
        return resolve(module)(*first, parts)

    def token_weights(self, inputs: Inputs) -> Tensor:
        """[the tokens of `x`]. All ranks' sums of these × a token's value add up to the batch's mean."""
        tp = self.axes.tp
        copies = 1 if tp.splits_tokens else tp.group.size  # ranks that hold each token
        return tp.own_tokens((inputs.targets >= 0).flatten()) * (inputs.token_weight / copies)

    def first_row(self, name: str) -> int:
        return self.boxes[self.prefix + name].start[0]

    def padding_rows(self, name: str) -> int:
        return padding_rows(self.specs[self.prefix + name], self.boxes[self.prefix + name])
