"""The `checkpoint` and `eval` keys."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from pretrain.config.roles import Role
from pretrain.config.section import Count, NonNegative, Section, Size, Text, Texts, as_list
from pretrain.config.urls import is_url


class CheckpointConfig(Section):
    every: Annotated[Count, Role.LASTING] = 0
    """Save at every Nth step. 0: not by steps. The last step is always saved."""
    every_minutes: Annotated[NonNegative, Role.LASTING] = 30.0
    """Save when this long has passed since the last save. 0: not by time."""
    keep: Annotated[Count, Role.LASTING] = 3
    """How many of the newest checkpoints stay, besides those that are
    [never deleted](checkpoints.md#what-is-kept). 0: all."""
    keep_every: Annotated[Count, Role.LASTING] = 0
    """Save at every Nth step, and never delete these checkpoints. 0: none."""
    load: Text | None = None
    """A checkpoint, or a run's newest, to branch from. It decides the model, the tokenizer and `optim.lr`,
    unless you set them."""
    reset: Annotated[list[Literal["progress", "data", "optimizer"]], BeforeValidator(as_list)] = []
    """What a branch starts afresh: `progress` (the step and the schedule), `data` (the place in the data)
    or `optimizer` (momentum and moments)."""
    compress: Annotated[bool, Role.LASTING] = False
    """Compress checkpoints, without loss."""
    mirror: Annotated[Text | None, Role.LASTING] = None
    """A URL such as `s3://bucket/run`, to which each checkpoint is [copied](storage.md#mirroring-a-run) in
    the background. A run that has no checkpoint of its own resumes from there."""

    @field_validator("mirror")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url and not is_url(url):
            raise ValueError(f"checkpoint.mirror={url} is no URL. Write s3://BUCKET/NAME, or file:///FOLDER.")
        return url

    def mirror_for(self, name: str) -> str | None:
        """For one run of a sweep."""
        return self.mirror and f"{self.mirror.rstrip('/')}/{name}"

    @model_validator(mode="after")
    def _reset_needs_load(self) -> Self:
        if self.reset and not self.load:
            raise ValueError(
                "checkpoint.reset applies to the checkpoint that a run branches from. "
                "Give checkpoint.load=CKPT, or checkpoint.reset=[]."
            )
        return self


class EvalConfig(Section):
    every: Annotated[Count, Role.ONLY_TRAINING_READS | Role.IN_PRESETS] = 1000
    """Evaluate before the first step, at every Nth, and at the last. 0: never."""
    tokens: Annotated[Size | None, Role.IN_PRESETS] = 2**20
    """The most validation tokens to score. null: all."""
    tasks: Texts = []
    """lm-evaluation-harness tasks, by name or as the path of a task's YAML file. Needs the `tasks` extra."""
    num_fewshot: Count | None = None
    """Solved examples before each question, except in zero-shot tasks. Default: each task's own."""
    truncate_fewshot: bool = False
    """Cut the start off few-shot prompts that are longer than `data.seq_len`, instead of refusing them."""
    limit: Size | Annotated[float, Field(gt=0, lt=1)] | None = None
    """Score only this many first examples of each task, or below 1, this share of them. Default: all."""
