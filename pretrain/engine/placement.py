"""Records the experts' loads, and places the experts by them.

Inside the engine and the optimizer, a stack of experts is in physical order. The router's logical
choices are mapped to physical ones. Whatever initializes, saves or loads the tensors sees logical order.
"""

import statistics
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from pretrain.arch.block import BlockSpec
from pretrain.arch.method import methods_of
from pretrain.arch.model import prefix_of, statistics_of, unit_specs
from pretrain.arch.state import state_specs
from pretrain.engine.metrics import StepMetrics
from pretrain.engine.pieces import Piece
from pretrain.model.moe import MixtureOfExperts
from pretrain.sharding.placement import busiest_load, place_experts
from pretrain.sharding.plan import Plan

Loads = Mapping[str, Sequence[float]]  # by layer: each expert's recent share of the choices
MEMORY_STEPS = 100  # of the moving average


class Placement:
    def __init__(self, plan: Plan, units: Iterable[nn.Module], device: torch.device) -> None:
        config = plan.config
        methods = methods_of(plan.config.model)
        self._ranks = plan.mesh.ep
        self._experts = config.model.moe.experts
        measured = statistics_of(config)
        self._prefixes = {  # layers that share their experts have one
            unit.layer: prefix_of(unit.feed_forward, methods)
            for unit in unit_specs(config.model)
            if isinstance(unit, BlockSpec) and ("moe", unit.layer) in measured
        }
        self._plan = plan
        self._layers = [
            module for unit in units for module in unit.modules() if isinstance(module, MixtureOfExperts)
        ]
        self._loads = torch.zeros(len(self._prefixes), self._experts, dtype=torch.float64, device=device)
        self._physical_to_logical: dict[str, list[int]] = {}  # by the name of a weight, or of its state

    def record(self, metrics: StepMetrics) -> None:
        if self._prefixes:
            counts = torch.stack([metrics.total("moe", layer)[: self._experts] for layer in self._prefixes])
            self._loads.lerp_(counts / counts.sum(1, keepdim=True).clamp(min=1), 1 / MEMORY_STEPS)

    @property
    def loads(self) -> dict[str, list[float]]:
        return dict(zip(map(str, self._prefixes), self._loads.tolist(), strict=True))

    def restore(self, loads: Loads) -> None:
        self._loads.copy_(torch.tensor(self._rows(loads), dtype=torch.float64).view_as(self._loads))

    def _rows(self, loads: Loads) -> list[Sequence[float]]:
        rows = [loads.get(str(layer), ()) for layer in self._prefixes]
        return [row if len(row) == self._experts else [0.0] * self._experts for row in rows]

    def place(self, loads: Loads) -> tuple[float, float]:
        """Before the state is drawn or loaded. Returns the layers' mean `busiest_load`, before and after."""
        rows = dict(zip(self._prefixes, self._rows(loads), strict=True))
        before = []
        after = []
        specs = self._plan.specs
        weights = {name: spec.name for name, spec in (specs | state_specs(self._plan.config)).items()}
        stacks = {name: weight for name, weight in weights.items() if specs[weight].axes[0] == "expert"}
        for prefix in dict.fromkeys(self._prefixes.values()):
            unit_rows = [
                rows[layer] for layer, layer_prefix in self._prefixes.items() if layer_prefix == prefix
            ]
            physical_to_logical = place_experts(list(map(sum, zip(*unit_rows, strict=True))), self._ranks)
            before += [busiest_load(row, range(self._experts), self._ranks) for row in unit_rows]
            after += [busiest_load(row, physical_to_logical, self._ranks) for row in unit_rows]
            for layer in (layer for layer in self._layers if layer.prefix == prefix):
                layer.logical_to_physical = torch.tensor(
                    physical_to_logical, device=self._loads.device
                ).argsort()
                self._physical_to_logical |= {
                    name: physical_to_logical for name, weight in stacks.items() if weight.startswith(prefix)
                }
        return statistics.fmean(before or [1]), statistics.fmean(after or [1])

    def by_expert(self, pieces: Iterable[Piece]) -> list[Piece]:
        """The same memory, in boxes that count logical experts, not physical ones."""
        named = []
        for piece in pieces:
            if (physical_to_logical := self._physical_to_logical.get(piece.name)) is None:
                named.append(piece)
                continue
            experts = physical_to_logical[piece.box.start[0] : piece.box.stop[0]]
            for expert, data in zip(experts, piece.data.split(1), strict=True):
                named.append(piece._replace(box=piece.box.narrow(0, range(expert, expert + 1)), data=data))
        return named
