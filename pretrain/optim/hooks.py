"""A method's part in the optimizer's step, and sums over rows and matrices that are exact on any layout."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pretrain.arch.specs import TensorSpec, matrix_shape
from pretrain.engine.engine import Engine
from pretrain.optim.offload import Offload
from pretrain.optim.rules.base import ShardState
from pretrain.sharding.boxes import Box


class OptimizerHooks:
    """Every rank calls each hook, also one that holds none of the tensors.

    Master weights and slots may be offloaded. Reach them through `reading_weights`, `editing_weights` and
    `editing_slots`, and not through `states`.
    """

    def __init__(self, engine: Engine, states: list[ShardState], offload: Offload) -> None:
        self._offload = offload
        self.engine = engine
        self.config = engine.config
        self.specs = [spec for spec in engine.plan.specs.values() if self.concerns(spec) and not spec.frozen]
        self.states = [state for state in states if self.concerns(state.shard.spec)]

    def concerns(self, spec: TensorSpec) -> bool:
        return spec.rule(self.config) == "muon"

    def edit_gradients(self, clip: Tensor) -> None:
        """Before anything else. The gradients will be multiplied by `clip`."""

    def edit_updates(self) -> None:
        """Muon's orthogonalised updates lie in the gradients' place, not yet scaled."""

    def edit_weights(self) -> None:
        """After the update."""

    def reading_weights(self) -> Iterator[ShardState]:
        return self._offload.states(self.states, master=True, write_back=False)

    def editing_weights(self) -> Iterator[ShardState]:
        """Each master weight is rounded to the compute dtype afterwards."""
        for state in self._offload.states(self.states, master=True):
            yield state
            if state.shard.bf16_copy is not None:
                state.shard.bf16_copy.copy_(state.shard.master)

    def editing_slots(self, *slots: str) -> Iterator[ShardState]:
        return self._offload.states(self.states, slots_of=lambda state: slots)

    def row_squares(self, flat_of: Callable[[ShardState], Tensor]) -> dict[str, Tensor]:
        """Each row's sum of squares, as [..., rows, 1], whole on every rank."""
        shapes = [Box.whole((*spec.shape[:-1], 1)) for spec in self.specs]
        flat = torch.zeros(
            sum(box.size for box in shapes), dtype=self.engine.state_dtype, device=self.engine.world.device
        )
        parts = flat.split([box.size for box in shapes])
        sums = {
            spec.name: part.view(box.shape) for spec, box, part in zip(self.specs, shapes, parts, strict=True)
        }
        for state in self.reading_weights() if flat_of is weights else self.states:
            if state.shard.primary:
                for data, rows in by_rows(state, flat_of(state), sums):
                    rows += data.square().sum(-1, keepdim=True)
        self.engine.everyone.all_reduce(flat).wait()
        return sums

    def matrix_norms(self, row_squares: dict[str, Tensor]) -> dict[str, Tensor]:
        """For each row, the Frobenius norm of its matrix: an expert or a head counts alone."""
        norms = {}
        for spec in self.specs:
            rows = row_squares[spec.name].view(-1, matrix_shape(spec, self.config)[0])
            norms[spec.name] = rows.sum(1, keepdim=True).sqrt().expand_as(rows).reshape(*spec.shape[:-1], 1)
        return norms

    def scale_rows(self, flat_of: Callable[[ShardState], Tensor], factors: dict[str, Tensor]) -> None:
        for state in self.editing_weights() if flat_of is weights else self.states:
            for data, rows in by_rows(state, flat_of(state), factors):
                data *= rows


def by_rows(state: ShardState, flat: Tensor, per_row: dict[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each box of a shard, beside its rows of a whole [..., rows, 1] tensor."""
    spec = state.shard.spec
    for piece in state.shard.pieces(spec.name, flat):
        index = piece.box.within(Box.whole(spec.shape))
        yield piece.data, per_row[spec.name][index[:-1] if len(index) > 1 else index]


def weights(state: ShardState) -> Tensor:
    return state.shard.master


def gradients(state: ShardState) -> Tensor:
    return state.shard.gradient
