"""Every tensor of a checkpoint: the weights, and the slots of their update rules."""

from dataclasses import replace

from pretrain.arch.method import methods_in
from pretrain.arch.model import model_specs
from pretrain.arch.specs import Shape, TensorSpec, state_name
from pretrain.config import Config
from pretrain.errors import UserError

OWNED = "owned"  # the axes of a slot that lies at its matrix's owner


def sharded_slots(spec: TensorSpec, config: Config) -> tuple[str, ...]:
    """The optimizer's state that has this tensor's shape, and is sharded as it is."""
    slots = spec.rule_spec(config).slots()
    for method in methods_in(config):
        slots = (*slots, *method.slots(spec, config))
    return slots


def matrix_slots(spec: TensorSpec, config: Config) -> dict[str, Shape]:
    """The global shapes of the slots that lie at a weight's owners. A stack of experts has one for each."""
    rule = spec.rule_spec(config)
    slots = rule.matrix_slots(*spec.shape[-2:]) if spec.kind == "matrix" else {}
    for slot, shape in slots.items():
        if not rule.whole_matrices or slot in rule.slots() or not 1 <= len(shape) <= 3 or min(shape) < 1:
            raise UserError(
                f"optim.name={config.optim.name} cannot keep its slot {slot} of shape {list(shape)}. "
                "A matrix's slot needs whole_matrices = True, a name of its own, and one to three axes."
            )
    return {slot: (*spec.shape[:-2], *shape) for slot, shape in slots.items()}


def state_specs(config: Config) -> dict[str, TensorSpec]:
    """By the names in a checkpoint. A slot has its weight's spec, with its own shape if at an owner."""
    specs: dict[str, TensorSpec] = {}
    for spec in model_specs(config.model).values():
        specs |= {state_name(spec.name, slot): spec for slot in (None, *sharded_slots(spec, config))}
        for slot, shape in matrix_slots(spec, config).items():
            specs[state_name(spec.name, slot)] = replace(spec, shape=shape, axes=(OWNED,) * len(shape))
    return specs
