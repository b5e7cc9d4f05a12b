"""When a config may resume a run, or branch from a checkpoint."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping

from pretrain.arch.model import model_specs
from pretrain.arch.state import state_specs
from pretrain.arch.traits import MULTIPLIERS, differing_traits
from pretrain.checkpoint.manifest import Manifest
from pretrain.config import Config
from pretrain.config.changes import RECORDED_KEYS, Changes, changes, covers, describe, validation_changes
from pretrain.config.schema import all_keys
from pretrain.config.training import LENGTH_KEYS
from pretrain.console import log
from pretrain.convert.init_from import as_arguments, contradictions
from pretrain.data.corpus import Corpus
from pretrain.data.length import global_batch, sequence_length, total_steps
from pretrain.errors import UserError, suggest
from pretrain.optim.peak import peak_rate
from pretrain.optim.schedules import learning_rate
from pretrain.registry import OPTIONS
from pretrain.run.history import Progress, changed_files

_LENGTH = [f"train.{key}" for key in LENGTH_KEYS]
_PACE = ("train.global_batch", "data.seq_len", "data.stages")  # they turn a budget of tokens into steps
LONGEST_TIMEOUT_S = 1e11
ALWAYS_A_BATCH = 2**16  # sequences that a stage may take at once, however small the data
RATE_JUMP = 0.05  # of the larger rate


def check_allowed_keys(config: Config) -> None:
    known = list(all_keys())
    for name in OPTIONS:
        group = f"{OPTIONS[name].prefix}.{name}"
        known += [group, *all_keys(OPTIONS[name], f"{group}.")]
    for key in config.run.allow_change:
        if key not in known and not key.startswith(("data.mix.", "optim.groups.")):
            raise UserError(f"run.allow_change names {key}, which is not a config key. {suggest(key, known)}")


def check_profile(config: Config, world_size: int) -> None:
    if config.profile.steps and not any(rank < world_size for rank in config.profile.ranks):
        raise UserError(
            f"profile.ranks={config.profile.ranks} names none of the {world_size} ranks. "
            "Use profile.ranks=[0]."
        )


def check_limits(config: Config) -> None:
    """Not in the schema, so that a stored run that has such a value still opens, and can be given another."""
    if (timeout := config.guard.timeout) > LONGEST_TIMEOUT_S:
        raise UserError(
            f"guard.timeout={timeout:g} is more seconds than a timer holds. For never, use guard.timeout=1e9."
        )
    for step in (1, *(stage.start for stage in config.data.stages)):
        global_batch(config, step)


def check_stages(config: Config, corpus: Corpus) -> None:
    for stage in config.data.stages:
        length = sequence_length(config, stage.start)
        samples = sum(stream.samples(length) for stream in corpus.training.values())
        if (stage.global_batch or 0) > max(samples, ALWAYS_A_BATCH):
            raise UserError(
                f"data.stages gives step {stage.start} a batch of {stage.global_batch:,} sequences, and all "
                f"the training data makes {samples:,}. Give that stage a global_batch of {samples} or less."
            )


def check_changes(old: Config, new: Config, step: int, tokens: int = 0, flops: int = 0) -> None:
    """Refuse a config that would not be the same run, unless `run.allow_change` says so."""
    changed = changes(old, new)
    before, after = totals = total_steps(old, step, tokens, flops), total_steps(new, step, tokens, flops)
    if _shapes(old) != _shapes(new) or contradictions(new.model, old.model) or "data.tokenizer" in changed:
        raise _refusal(
            new, step, describe(changed), "Its weights and optimizer state cannot take this change."
        )
    if after < step:
        raise UserError(
            f"{new.run.dir} is at step {step}, beyond this config's {after} steps. "
            f"Use train.steps={step} 'run.allow_change=[{','.join([*new.run.allow_change, 'train.steps'])}]' "
            "or more steps, or choose another run.dir."
        )
    allowed = [*new.run.allow_change, *RECORDED_KEYS]
    hint = ""
    is_repaced = any(covers((*_PACE, "model") if new.train.flops else _PACE, key) for key in changed)
    if before == after or covers(allowed, "train") or set(allowed) & set(_LENGTH):
        allowed += _LENGTH
    elif _same_rates(old, new, step, totals):
        if after > before:
            allowed += [*_LENGTH, "schedule.warmup"]
        if is_repaced:
            allowed += ["schedule.warmup"]
    else:
        hint = _why_not_longer(old, new, step, totals) if after > before or is_repaced else ""
        if is_repaced and not set(changed) & set(_LENGTH):
            key = next(
                (f"train.{key}" for key in LENGTH_KEYS if getattr(new.train, key)),
                "train.tokens_per_parameter",
            )
            changed[key] = f"{before} steps", f"{after} steps"
    if refused := {key: pair for key, pair in changed.items() if not covers(allowed, key)}:
        raise _refusal(new, step, describe(refused), hint + _allowing(new, _names(refused)))


def check_queued_plugins(saved: Config, new: Config) -> None:
    """Before its first checkpoint, a run has only its saved config to be held to."""
    changed = {key: pair for key, pair in changes(saved, new).items() if key == "plugins"}
    if changed and "plugins" not in new.run.allow_change:
        raise _refusal(new, 0, describe(changed), _allowing(new, ["plugins"]))


def check_files(
    old: Mapping[str, str], new: Mapping[str, str], config: Config, step: int, causes: Iterable[str] = ()
) -> None:
    """`causes` tell of files that are the same, but are read otherwise."""
    key = "data.mix" if config.data.mix else "data.train"
    allowed = any(
        name == "data" or covers(["data.train", "data.mix"], name) for name in config.run.allow_change
    )
    if (differences := changed_files(old, new)) and not allowed:
        raise _refusal(config, step, [*causes, *differences], _allowing(config, [key]))
    for cause in causes:
        log.warning("%s", cause)


def check_branch(source: Manifest, config: Config) -> None:
    where = f"checkpoint.load={config.checkpoint.load}"
    reset = config.checkpoint.reset
    weights = [
        {name: spec.shape for name, spec in model_specs(c.model).items()} for c in (source.config, config)
    ]
    if weights[0] != weights[1]:
        lines = describe(
            {key: pair for key, pair in changes(source.config, config).items() if covers(["model"], key)}
        )
        raise UserError(
            f"{where} holds a model of another shape:\n  " + "\n  ".join(lines) + "\n"
            "Give the checkpoint's values, or take its shape and weights with model.init_from."
        )
    if fixed := contradictions(config.model, source.config.model):  # as other heads of the same total width
        raise UserError(
            f"{as_arguments(config.model, fixed)} contradicts the weights of {where}. "
            f"Leave it out, or use {as_arguments(source.config.model, fixed)}"
        )
    if set(differing_traits(source.config.model, config.model)) & set(MULTIPLIERS):
        source_keys = " ".join(
            f"model.{key}={json.dumps(getattr(source.config.model, key))}" for key in MULTIPLIERS
        )
        raise UserError(f"{where} was trained with other multipliers on its weights. Use {source_keys}.")
    was_frozen = {name for name, spec in model_specs(source.config.model).items() if spec.frozen}
    needed = {name for name, spec in state_specs(config).items() if spec.name not in was_frozen}
    if "optimizer" not in reset and needed - set(source.tensors):
        resets = ",".join([*reset, "optimizer"])
        raise UserError(
            f"{where} has no state for optim={config.optim.name}. Add checkpoint.reset=[{resets}]."
        )
    steps = Progress.of(source).total_steps(config)
    if "progress" not in reset and steps < source.step:
        raise UserError(
            f"{where} is at step {source.step}, beyond this config's {steps} steps. "
            f"Use a train.steps above {source.step}, or count from 1 with checkpoint.reset=[progress]."
        )


def resume_warnings(old: Config, new: Config, progress: Progress) -> Iterator[str]:
    """Warnings for a run that goes on under `new`: a branch, or an accepted change."""
    step = progress.step
    if changed := validation_changes(old, new):
        yield (
            "From here on val_loss covers other tokens, so it cannot be compared with the earlier one:\n  "
            + "\n  ".join(describe(changed))
            + (
                "\nThe steps so far may have trained on what is now held out."
                if new.data.holdout and not new.data.validation
                else ""
            )
            + "\nFor the same tokens in every run, give data.validation and keep eval.tokens."
        )
    before = progress.total_steps(old)
    after = progress.total_steps(new)
    if not 0 < step < after:
        return
    try:
        last = learning_rate(old, step, before, progress.total_tokens(old))
    except UserError:  # a schedule of a plugin that this run does without
        return
    # A new optim.lr asks for its jump, so the old peak is tried too.
    peaks = (new, new.replace({"optim.lr": old.optim.lr}))
    tokens = progress.total_tokens(new)
    rates = [learning_rate(config, at, after, tokens) for config in peaks for at in (step, step + 1)]
    if not any(math.isclose(rate, last, rel_tol=RATE_JUMP) for rate in rates):
        lr = last / peak_rate(new.replace({"optim.lr": 1.0}), after, tokens)
        keys = f"schedule=wsd schedule.warmup=0 schedule.decay={after - step}"
        yield (
            f"The learning rate jumps from {last:.3g} at step {step} to {rates[1]:.3g}, "
            f"since this schedule would have given the steps so far other rates. To decay from here on, use "
            f"{keys} optim.lr={lr:.3g}."
        )


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """As if nothing were frozen: a tensor that thaws starts its optimizer state from zero."""
    return {name: spec.shape for name, spec in state_specs(config.derive({"model.freeze": []})).items()}


def _same_rates(old: Config, new: Config, step: int, totals: tuple[int, int]) -> bool:
    """Schedules are smooth but for two corners, so a thousand steps at each scale speak for all."""
    longer = old.replace({"schedule.warmup": new.schedule.warmup})
    steps = {*range(1, min(step, 1000) + 1), *range(step, 0, -max(1, step // 1000))}
    return all(learning_rate(old, at, totals[0]) == learning_rate(longer, at, totals[1]) for at in steps)


def _why_not_longer(old: Config, new: Config, step: int, totals: tuple[int, int]) -> str:
    if isinstance(share := old.schedule.warmup, float):
        steps = round(share * totals[0])
        if _same_rates(old, new.replace({"schedule.warmup": steps}), step, totals):
            return f"The warm-up is a fraction of the run; schedule.warmup={steps} keeps it as it was. "
    return "At this length, the steps so far would have had other learning rates. "


def _names(refused: Changes) -> list[str]:
    """A new length replaces the old, so one key is enough for it."""
    return [key for key, (_, new) in refused.items() if key not in _LENGTH or new is not None] or list(
        refused
    )


def _allowing(config: Config, keys: list[str]) -> str:
    allowed = ",".join([*config.run.allow_change, *keys])
    return f"To change this run from here on, add 'run.allow_change=[{allowed}]'."


def _refusal(config: Config, step: int, differences: list[str], advice: str) -> UserError:
    return UserError(
        f"{config.run.dir} holds a run at step {step} that differs from this one:\n  "
        + "\n  ".join(differences)
        + f"\nFor a new run, choose another run.dir. {advice}"
    )
