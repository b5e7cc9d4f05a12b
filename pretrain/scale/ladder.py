"""A ladder: each of several sizes, trained to each of several budgets.

Under `wsd`, a size's runs take the same steps until the shorter one decays. So each run keeps the checkpoint
before its decay, and the next branches from it. The steps at the peak rate are trained only once.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pretrain.checkpoint.catalog import checkpoint_dir
from pretrain.config import Config
from pretrain.config.training import LENGTH_KEYS
from pretrain.console import log
from pretrain.data.length import total_steps
from pretrain.errors import UserError
from pretrain.optim.schedules import in_steps
from pretrain.scale.check_sizes import at_width


def check_base(config: Config) -> None:
    for problem in _problems(config):
        raise UserError(problem)


def _problems(config: Config) -> Iterator[str]:
    if config.schedule.name != "wsd" or not config.schedule.decay:
        yield "A ladder's runs share their steps before the decay. Use schedule=wsd schedule.decay=0.2."
    if config.optim.transfer.base_tokens:
        yield (
            "With optim.transfer.base_tokens each budget has a rate of its own, so the runs can share no "
            "steps. Set it to null, or sweep train.flops with --multirun."
        )
    if config.model.init_from or config.checkpoint.load:
        yield "A ladder's models start from scratch. Use model.init_from=null checkpoint.load=null."
    if config.train.stop_at is not None:
        yield "A ladder needs finished runs. Leave train.stop_at out."
    if not config.eval.every or not (config.data.validation or config.data.holdout):
        yield "A ladder needs val_loss. Give data.validation or data.holdout=0.01, and eval.every above 0."


def rungs(base: Config, dim: int, layers: int, budgets: Sequence[float]) -> list[Config]:
    """One size's runs, shortest first. A fractional warm-up is that share of the shortest."""
    lengths = {f"train.{key}": None for key in LENGTH_KEYS}
    sized = base.replace(at_width(base.model, dim) | {"model.layers": layers} | lengths)
    runs: list[Config] = []
    for budget in sorted(set(budgets)):
        config = sized.replace({"train.flops": budget})
        steps = total_steps(config)
        before = runs[-1] if runs else None
        warmup = in_steps((before or config).schedule.warmup, steps)
        stable = steps - in_steps(config.schedule.decay, steps)
        name = f"dim-{dim}_layers-{layers}_flops-{budget:g}".replace("+", "")
        if stable < max(warmup, before.checkpoint.every + 1 if before else 1):
            log.warning("%s is left out: its %d steps add none at the peak rate.", name, steps)
            continue
        changes = {
            "run.dir": str(Path(base.run.dir, name)),
            # With other budgets, a run may have begun from another checkpoint on the same trajectory.
            "run.allow_change": [*base.run.allow_change, "checkpoint.load"],
            "schedule.warmup": warmup,
            "checkpoint.mirror": base.checkpoint.mirror_for(name),
            "checkpoint.every": stable,
            "checkpoint.keep_every": stable if config.checkpoint.keep else 0,
            "checkpoint.load": before and str(checkpoint_dir(before.run.dir, before.checkpoint.every)),
        }
        runs.append(config.replace(changes))
    return runs
