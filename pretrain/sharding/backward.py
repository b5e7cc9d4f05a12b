"""Backward ends at the first unit that has a trained tensor. This cuts a pipeline schedule short there."""

from collections.abc import Iterator

from pretrain.sharding.pipeline import Action, Compute, Exchange, Work
from pretrain.sharding.plan import Plan


def without_frozen_backward(actions: list[Action], plan: Plan) -> Iterator[Action]:
    """Stages before that unit only run forward, and are sent no gradient. Both ends drop such a message."""

    def is_needed(work: Work) -> bool:
        is_forward = isinstance(work, Compute) and not work.backward
        return is_forward or plan.stages[work.stage][-1] >= plan.first_trained_unit

    for action in actions:
        if isinstance(action, Exchange):
            sends = list(filter(is_needed, action.sends))
            receives = list(filter(is_needed, action.receives))
            if sends or receives:
                yield Exchange(sends, receives)
        elif is_needed(action):
            yield action
