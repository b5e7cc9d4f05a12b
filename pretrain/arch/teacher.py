"""The teacher of `train.distill`, as a second model on the student's layout."""

import functools
import json
from collections.abc import Callable

from pretrain.config import Config
from pretrain.config.distill import DistillConfig
from pretrain.config.model import ModelConfig
from pretrain.config.optim import OptimConfig
from pretrain.config.run import LogConfig


def teacher_config(config: Config) -> Config | None:
    """A run of the frozen teacher, with the student's batches and ranks. None if there is no teacher.

    It takes the student's size of vocabulary, so that `tp` gives a rank the same ids of both heads.
    """
    distill = config.train.distill
    if not (distill.teacher and distill.resolved):
        return None
    model = _frozen_model(json.dumps(distill.resolved.model), config.model.vocab_size)
    precision = "bf16" if config.train.precision == "fp8" else config.train.precision
    forward_only = {"distill": _NO_TEACHER, "loss": "cross_entropy", "recompute": "none"}
    return config.model_copy(
        update={
            "model": model,
            "train": config.train.model_copy(update=forward_only | {"precision": precision}),
            "parallel": config.parallel.model_copy(update={"compress_gathers": False}),
            "optim": _PLAIN_OPTIMIZER,  # here and in `log`, some keys add modules to a block
            "log": _PLAIN_LOG,
        }
    )


def with_changed_teacher(config: Config, change: Callable[[Config], Config]) -> Config:
    """For `verify`, which draws the weights of both models, and changes the two alike."""
    if not (teacher := teacher_config(config)):
        return config
    model = change(teacher).model.model_dump(mode="json", exclude_defaults=True)
    return config.derive({"train.distill.resolved.model": model})


def compared_ids(config: Config) -> int:
    """The ids over which the two distributions are taken. Tables of unequal sizes end in padding."""
    resolved = config.train.distill.resolved
    assert resolved, "preflight resolves the teacher"
    sizes = {config.model.vocabulary, resolved.model["vocab_size"]}
    return min(*sizes, resolved.ids) if len(sizes) > 1 and resolved.ids else min(sizes)


@functools.lru_cache(maxsize=8)
def _frozen_model(keys: str, vocab_size: int | None) -> ModelConfig:
    """Cached, since the planner asks for each of thousands of layouts."""
    values = json.loads(keys)
    return ModelConfig.model_validate(
        values | {"vocab_size": vocab_size or values["vocab_size"], "freeze": ["*"]}
    )


_NO_TEACHER = DistillConfig()
_PLAIN_OPTIMIZER = OptimConfig()
_PLAIN_LOG = LogConfig()
