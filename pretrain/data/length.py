"""How long a run is, in steps, tokens and FLOPs."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable

from pretrain.arch.method import methods_of, model_at_step
from pretrain.arch.model import parameter_count, unit_flops
from pretrain.arch.teacher import teacher_config
from pretrain.config import Config
from pretrain.errors import UserError

DEFAULT_TOKENS_PER_PARAMETER = 20
LARGEST_BATCH = 2**24
MOST_STEPS = 2**62


def _batch_sizes(config: Config) -> list[tuple[int, int]]:
    """(first step, sequences), in order of steps."""
    staged = [(stage.start, stage.global_batch) for stage in config.data.stages if stage.global_batch]
    return [(1, config.train.global_batch), *sorted(staged)]


def global_batch(config: Config, step: int) -> int:
    start, size = [(start, size) for start, size in _batch_sizes(config) if start <= max(step, 1)][-1]
    if size > LARGEST_BATCH:
        key = "train.global_batch" if size == config.train.global_batch else "data.stages"
        raise UserError(
            f"{key} gives step {start} a batch of {size:,}. It counts sequences, not tokens, "
            f"and may be {LARGEST_BATCH:,} at most."
        )
    return size


def length_stage(config: Config, step: int) -> tuple[int, int]:
    """The step since which sequences have had this step's length, and that length."""
    return max(stage for stage in config.data.length_stages.items() if stage[0] <= max(step, 1))


def sequence_length(config: Config, step: int) -> int:
    return length_stage(config, step)[1]


def sequences_through(config: Config, step: int) -> int:
    """Sequences in steps 1 to `step`."""
    sizes = _batch_sizes(config)
    ends = [start for start, _ in sizes[1:]] + [step + 1]
    return sum(
        size * max(0, min(end, step + 1) - start) for (start, size), end in zip(sizes, ends, strict=True)
    )


def _cost_through(config: Config, step: int, per_token: Callable[[int, int], int]) -> int:
    """`per_token` is given the length of the token's sequence, and a step that trains the same model."""
    changes = [step for method in methods_of(config.model) for step in method.change_steps()]
    starts = sorted({*config.data.length_stages, *changes})
    edges = [sequences_through(config, min(start - 1, step)) for start in (*starts, step + 1)]
    spans = zip(
        starts, (sequence_length(config, at) for at in starts), itertools.pairwise(edges), strict=True
    )
    return sum((end - first) * length * per_token(length, at) for at, length, (first, end) in spans)


def tokens_through(config: Config, step: int) -> int:
    return _cost_through(config, step, lambda length, step: 1)


def flops_per_token(config: Config) -> Callable[..., int]:
    """By sequence length and step: the forward and backward passes, and a teacher's, as MFU counts them."""
    teacher = teacher_config(config)
    changes = sorted(step for method in methods_of(config.model) for step in method.change_steps())
    known: dict[tuple[int, int], int] = {}

    def per_token(length: int, step: int = 1) -> int:
        key = (length, bisect.bisect_right(changes, max(step, 1)))
        if key not in known:
            known[key] = sum(unit_flops(model_at_step(config.model, step), length))
            known[key] += sum(unit_flops(teacher.model, length)) if teacher else 0
        return known[key]

    return per_token


def total_steps(config: Config, step: int = 0, trained: int = 0, flops: float = 0) -> int:
    """The first `step` steps have `trained` tokens and `flops`, at whatever batch they had then."""
    train = config.train
    if train.steps:
        return train.steps
    if train.flops:
        cost = functools.partial(_cost_through, config, per_token=flops_per_token(config))
        budget = train.flops
        spent = flops
    else:
        cost = functools.partial(tokens_through, config)
        spent = trained
        multiple = train.tokens_per_parameter or DEFAULT_TOKENS_PER_PARAMETER
        budget = train.tokens or multiple * parameter_count(config.model)
        if not train.tokens and budget >= 2**62:
            raise UserError(
                f"train.tokens_per_parameter={multiple:g} makes too many tokens. Use one such as 20."
            )
    wanted = math.ceil(budget) - int(spent) + (cost(step) if spent else 0)
    if train.flops and wanted > cost(MOST_STEPS):
        raise UserError(f"train.flops={train.flops:g} makes too many steps. Use one such as 1e18.")
    return bisect.bisect_left(range(min(wanted + 1, 2**63 - 1)), wanted, key=cost)
