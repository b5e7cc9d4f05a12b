"""Builds a unit from its description, with the methods that the config asks for around it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pretrain.arch.block import BlockSpec
from pretrain.arch.ends import HeadSpec
from pretrain.arch.layer import LayerSpec
from pretrain.arch.method import methods_in
from pretrain.model.inputs import Inputs, Outputs, merged, with_own_extras
from pretrain.model.moe import MixtureOfExperts
from pretrain.model.parts import Parts
from pretrain.model.plain import PlainLayer
from pretrain.model.streams import OnStreams, residual_stream


def build_unit(parts: Parts, spec: LayerSpec) -> nn.Module:
    prefix = f"layers.{spec.layer}."
    is_block = isinstance(spec, BlockSpec)
    unit = parts.build(spec.module, spec, prefix if is_block else "")
    if isinstance(spec, HeadSpec):
        return unit
    if is_block and parts.config.train.compile:
        _compile(unit)
    for method in methods_in(parts.config):
        if not method.wraps(spec.layer):
            continue
        if method.wrapper:
            unit = parts.build(method.wrapper, method, f"{prefix}{method.name}.", unit, spec.layer)
        if method.residual_stream:
            unit = OnStreams(unit, residual_stream(parts, spec.layer))
    return unit


def _compile(block: nn.Module) -> None:
    """A graph for each kind of layer and size of micro-batch, which may be more than torch's usual 8."""
    torch._dynamo.config.recompile_limit = 64
    # Experts' shapes depend on the routing, and Dynamo cannot trace every plain module: no RNN, for one.
    eager = [layer for layer in block.modules() if isinstance(layer, MixtureOfExperts | PlainLayer)]
    for layer in eager:
        layer.forward = torch.compiler.disable(layer.forward)  # type: ignore[method-assign]
    plain = block.forward
    weights = list(block.parameters())

    def pure(x: Tensor, inputs: Inputs) -> Outputs:
        return with_own_extras(plain, x, inputs)

    compiled: Callable[[Tensor, Inputs], Outputs]
    if eager:  # torch 2.11 garbles a named tuple that it has made itself and must carry over a graph break
        compiled = functools.partial(with_own_extras, torch.compile(plain, dynamic=False))
    else:
        compiled = torch.compile(pure, fullgraph=True, dynamic=False)

    def forward(x: Tensor, inputs: Inputs) -> Tensor:
        """Dynamo refuses a bf16 weight with an fp32 `.grad`, which only backward needs."""
        sums = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
        try:
            return merged(compiled(x, inputs._replace(flags={})), inputs)
        finally:
            for weight, total in zip(weights, sums, strict=True):
                weight.grad = total

    block.forward = forward
