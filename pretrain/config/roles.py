"""What a key means to the rest of the code, stated on its field: `keep: Annotated[Count, Role.FREE]`."""

import enum
import functools

from pydantic import BaseModel


class Role(enum.Flag):
    """A key with no role defines the run, and a key of `model` also its logits. So a new key is guarded."""

    FREE = enum.auto()  # it leaves the result alone, and may change when a run resumes
    LASTING = enum.auto()  # free, but it describes the run and not one start, so a repeated command keeps it
    RECORDED = enum.auto()  # in a free group, yet it moves the result: a change is allowed, and recorded
    ONLY_TRAINING_READS = enum.auto()  # `eval`, `generate` and `prune` do not
    GENERATE_READS = enum.auto()  # of the `data` keys
    IN_PRESETS = enum.auto()  # our presets set it, and a run that builds on one may well leave it unused

    SIZE = enum.auto()  # trained weights fix it, also where two values give the same shapes
    MULTIPLIER = enum.auto()  # muP's: trained weights expect it
    NO_LOGIT = enum.auto()  # a key of `model` that changes no logit of given weights
    INITIALIZATION = enum.auto()  # a branch does not take it from its parent

    LENGTH = enum.auto()  # one of the ways to give a run's length
    TOKENS = enum.auto()  # it decides which tokens a file gives
    COMMAND = enum.auto()  # it holds shell commands or their arguments, and so perhaps a credential


@functools.cache
def keys_with(role: Role, section: type[BaseModel]) -> tuple[str, ...]:
    """Dotted keys within the section. A group that has the role stands for all its keys."""
    keys = []
    for name, field in section.model_fields.items():
        if any(isinstance(mark, Role) and role in mark for mark in field.metadata):
            keys.append(name)
        elif isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += [f"{name}.{key}" for key in keys_with(role, field.annotation)]
    return tuple(keys)
