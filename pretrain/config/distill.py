"""The `train.distill` keys."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator

from pretrain.config.model import ModelConfig
from pretrain.config.roles import Role
from pretrain.config.section import Section, Size, Text


class ResolvedTeacher(Section):
    """With this record, FLOPs, plans and layouts follow from the config alone, as without a teacher."""

    name: Text
    """The value of `teacher` that it stands for."""
    source: Text
    """The one checkpoint, folder or hub commit that the name meant."""
    checksum: Text | None = None
    """Of its weights. Another counts as a change of `teacher`."""
    ids: Size | None = None
    """The size of the tokenizer."""
    model: dict[str, Any]
    """The teacher's `model` keys, where they are not the defaults."""

    @field_validator("model")
    @classmethod
    def _is_a_model(cls, keys: dict[str, Any]) -> dict[str, Any]:
        with suppress(ValidationError):
            if ModelConfig.model_validate(keys).vocab_size:
                return keys
        raise ValueError("train.distill.resolved.model is no model. Give train.distill.resolved=null.")


class DistillConfig(Section):
    teacher: Text | None = None
    """A checkpoint, run or transformers model with the same tokenizer, whose next-token distribution this
    run learns ([distillation](distillation.md))."""
    weight: Annotated[float, Field(ge=0, le=1)] = 0.5
    """α: the loss is (1 − α) × `train.loss` + α × τ² × the KL divergence from the teacher."""
    temperature: Annotated[float, Field(ge=1e-2, le=1e2)] = 1.0
    """τ: it divides both models' logits in that divergence."""
    resolved: Annotated[ResolvedTeacher | None, Role.FREE] = None
    """A record of the teacher, which is filled in at the start."""

    @property
    def checksum(self) -> str | None:
        return self.resolved.checksum if self.teacher and self.resolved else None
