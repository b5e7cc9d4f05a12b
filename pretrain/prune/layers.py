"""Prunes a model block by block. Each is calibrated on what the pruned blocks before it give."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from pretrain.arch.specs import state_name
from pretrain.console import log, progress_bar
from pretrain.engine.engine import Engine
from pretrain.errors import Failure
from pretrain.model.inputs import Inputs
from pretrain.model.projection import Projection
from pretrain.prune.methods import CALIBRATED, Sparsity, magnitude

Moments = dict[str, list[Tensor]]  # by matrix: one sum, or one for each expert


@contextmanager
def _watching(unit: nn.Module, measure: Callable[[Tensor], Tensor], sums: Moments) -> Iterator[None]:
    """Adds up a measure of every projection's inputs. torch's hooks would see only `forward`."""

    def watched(names: Sequence[str], call: Callable[..., Tensor], x: Tensor, *counts: Tensor) -> Tensor:
        wide = x.flatten(0, -2).to(torch.promote_types(x.dtype, torch.float32))
        sizes = counts[0].tolist() if counts else [len(wide)]  # padding may follow the experts' rows
        terms = [measure(part) for part in wide[: sum(sizes)].split(sizes)]
        for term, earlier in zip(terms, sums.get(names[0], ()), strict=False):
            term += earlier
        sums.update(dict.fromkeys(names, terms))
        return call(x, *counts)

    calls = [
        (layer, name)
        for layer in unit.modules()
        if isinstance(layer, Projection)
        # Where nothing is split, `forward` is `local`.
        for name in ("local", "grouped", *["forward"] * (layer.splits_inputs or layer.splits_outputs))
    ]
    for layer, name in calls:
        setattr(layer, name, functools.partial(watched, layer.names, getattr(layer, name)))
    try:
        yield
    finally:
        for layer, name in calls:
            delattr(layer, name)


@torch.no_grad()
def prune_layers(engine: Engine, method: str, sparsity: Sparsity, batches: Sequence[Inputs]) -> None:
    """In place, in one process. What is kept is rounded to bf16, as it will be stored."""
    calibrated = CALIBRATED.get(method)
    weights = {piece.name: piece.data for piece in engine.pieces()}
    matrices = [spec for spec in engine.plan.specs.values() if spec.kind == "matrix"]
    *units, _ = engine.units.items()
    hidden: list[Tensor | None] = [None] * len(batches)
    sums: Moments = {}
    unreached = []
    with engine.outside_training(), progress_bar("Pruning", len(units)) as advance:
        for index, unit in units:
            if calibrated:
                with _watching(unit, calibrated.moments, sums):
                    for x, inputs in zip(hidden, batches, strict=True):
                        unit(x, inputs)
            for spec in (spec for spec in matrices if max(spec.units) == index):  # shared ones at their last
                stack = weights[state_name(spec.name)].view(-1, *spec.shape[-2:])
                for matrix, moments in itertools.zip_longest(stack, sums.pop(spec.name, [])):
                    if not all(tensor.isfinite().all() for tensor in (matrix, moments) if tensor is not None):
                        raise Failure(f"{spec.name} or its inputs are not finite: the model has diverged.")
                    if calibrated and moments is not None and moments.any():
                        calibrated.prune(matrix, moments, sparsity)
                    else:
                        magnitude(matrix, sparsity)
                        unreached.append(spec.name)
                    matrix.copy_(matrix.bfloat16())
            engine.copy_master_to_params()
            for at, inputs in enumerate(batches):
                hidden[at] = unit(hidden[at], inputs)
            advance(1)
    if calibrated and unreached:
        log.warning(
            "No calibration token was seen to reach %d matrices, first %s, so they were pruned by magnitude.",
            len(unreached),
            unreached[0],
        )
