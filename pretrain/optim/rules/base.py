"""What an update rule works on, and the three moments at which the optimizer calls it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pretrain.arch.mup import settings_of
from pretrain.arch.specs import Shape, TensorSpec
from pretrain.arch.state import sharded_slots
from pretrain.config import Config
from pretrain.engine.pieces import Shard
from pretrain.errors import UserError
from pretrain.kernels.ops import updates
from pretrain.registry import RULES, resolve


class Rates(NamedTuple):
    """What changes from update to update. These are tensors, so that a CUDA graph can replay the step."""

    packed: Tensor  # as the update kernels read them

    @property
    def clip(self) -> Tensor:
        """What gradients are to be multiplied by."""
        return self.packed[0]

    @property
    def lr(self) -> Tensor:
        return self.packed[1]

    @property
    def count(self) -> Tensor:  # type: ignore[override]
        """This update's number, from 1. A tensor that has thawed counts from then."""
        return self.packed[4]

    @property
    def momentum(self) -> Tensor:
        return self.packed[5]


class StepRates(NamedTuple):
    """One update's `Rates`. Tensors that were frozen at first have missed updates, and count fewer."""

    by_missed: dict[int, Rates]
    missed: dict[str, int]  # by tensor, unless it is 0

    def of(self, name: str) -> Rates:
        return self.by_missed[self.missed.get(name, 0)]

    @property
    def clip(self) -> Tensor:
        return self.by_missed[0].clip


class ShardState(NamedTuple):
    """A shard with its rule's slots, all flat and of one length, and its share of the rate and the decay."""

    shard: Shard
    rule: str
    slots: dict[str, Tensor]
    lr_scale: float
    weight_decay: float
    eps: float = 1e-8

    @staticmethod
    def of(shard: Shard, config: Config, zeros: Callable[[list[Shape]], list[Tensor]]) -> "ShardState":
        spec = shard.spec
        names = sharded_slots(spec, config)
        slots = dict(zip(names, zeros([(len(shard.master),)] * len(names)), strict=True))
        return ShardState(shard, spec.rule(config), slots, *settings_of(spec, config))


class UpdateRule:
    """A rule gives `direction`, or `transform` if it needs whole matrices, or a fused `step` of its own.

    Each works in place: the gradient's memory ends up holding the direction, which the weight moves against.
    """

    gather_in_compute_dtype = False  # whether whole matrices go to their owners in the compute dtype

    def __init__(self, config: Config, dtype: torch.dtype) -> None:
        self.config = config
        self.dtype = dtype  # the compute dtype

    def direction(self, gradient: Tensor, slots: dict[str, Tensor], rates: Rates) -> None:
        """Element by element, on a flat shard. The gradient is clipped."""

    def transform(self, matrices: list[Tensor], slots: list[dict[str, Tensor]], rates: Rates) -> None:
        """After `direction`: the whole matrices that this rank owns, each with its own slots."""

    def scale(self, spec: TensorSpec) -> float:
        """Multiplies a tensor's direction."""
        return 1.0

    def slots_in_prepare(self, state: ShardState) -> tuple[str, ...]:
        """Here and in `slots_in_step`: those that the call uses. Offloaded slots are brought in only then."""
        return state.shard.spec.rule_spec(self.config).slots()

    def slots_in_step(self, state: ShardState) -> tuple[str, ...]:
        has_own_step = type(self).step is not UpdateRule.step
        return state.shard.spec.rule_spec(self.config).slots() if has_own_step else ()

    def prepare(self, state: ShardState, rates: Rates) -> None:
        self.direction(state.shard.gradient.mul_(rates.clip), state.slots, rates)

    def step(self, state: ShardState, rates: Rates) -> None:
        """Moves the master weight, with decoupled decay, and refreshes its bf16 copy."""
        shard = state.shard
        factors = (state.lr_scale, float(self.scale(state.shard.spec)), state.weight_decay)
        updates.apply_update_(shard.master, shard.gradient, rates.packed, *factors, shard.bf16_copy)


def build_rule(name: str, config: Config, dtype: torch.dtype) -> UpdateRule:
    """Refuses a rule that would leave its work undone."""
    spec = RULES.find("optim.name", name)
    kind = resolve(spec.module)
    if not (isinstance(kind, type) and issubclass(kind, UpdateRule)):
        raise UserError(
            f"optim.name={name} has no step. Set its `module` to a subclass of pretrain.UpdateRule."
        )
    overridden = {
        method
        for method in ("direction", "transform", "step")
        if getattr(kind, method) is not getattr(UpdateRule, method)
    }
    if not overridden or ("transform" in overridden) != spec.whole_matrices:
        raise UserError(
            f"optim.name={name} cannot take a step. {kind.__name__} needs a method `direction` or `step`; "
            "or else `transform`, with whole_matrices = True in its description."
        )
    return kind(config, dtype)
