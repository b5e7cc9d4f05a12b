"""The learning rate, as a function of the config and the step alone."""

import math

from pretrain.config import Config
from pretrain.data.length import total_steps
from pretrain.optim.peak import peak_rate
from pretrain.registry import SCHEDULES


def in_steps(duration: int | float, total: int) -> int:
    return duration if isinstance(duration, int) else round(duration * total)


def learning_rate(config: Config, step: int, total: int | None = None, tokens: int | None = None) -> float:
    """Steps count from 1. `total` and `tokens` are the run's length, if it had other settings before.

    The warm-up's last step has the peak rate. A decay reaches its end just after the run's last step, so
    that no step is wasted on a rate of 0.
    """
    schedule = config.schedule
    total = total or total_steps(config)
    warmup = in_steps(schedule.warmup, total)
    peak = peak_rate(config, total, tokens)
    if step <= warmup:
        return peak * step / warmup
    left = SCHEDULES.find("schedule.name", schedule.name)(config, step, warmup, total)
    return peak * (1 - (1 - schedule.final_ratio) * (1 - left))


# A schedule gives a step after the warm-up its share of the way from the final rate (0) up to the peak (1).


@SCHEDULES.register("wsd")
def wsd(config: Config, step: int, warmup: int, total: int) -> float:
    decay = min(in_steps(config.schedule.decay, total), total - warmup)
    left = min(1.0, max(0, total + 1 - step) / (max(decay, 0) + 1)) if decay else 1.0
    shapes = {"linear": left, "sqrt": 1 - math.sqrt(1 - left), "cosine": (1 - math.cos(math.pi * left)) / 2}
    return shapes[config.schedule.shape]


@SCHEDULES.register("cosine")
def cosine(config: Config, step: int, warmup: int, total: int) -> float:
    return (1 + math.cos(math.pi * (step - warmup - 1) / max(total - warmup, 1))) / 2


@SCHEDULES.register("constant")
def constant(config: Config, step: int, warmup: int, total: int) -> float:
    return 1.0
