"""Defaults that depend on other keys or on the environment.

They are filled in once, as a run begins, and saved with it. So a stored run keeps those of its own release.
"""

import os
import shlex
from collections.abc import Iterator
from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.config.origins import Level
from pretrain.config.schema import Config
from pretrain.console import log
from pretrain.errors import UserError

# Published continued-pretraining runs take 2e-5 to 3e-4, and the low end where the batch is small.
CONTINUED_TRAINING_LR = 5e-5


def with_model_defaults(config: Config) -> Config:
    """For a model that starts from scratch or from `model.init_from`."""
    model = config.model
    changes: dict[str, Any] = {}
    if model.moe.bias_rate and _follows(config, "model.moe.balance_loss", "model.moe.bias_rate"):
        changes["model.moe.balance_loss"] = 0.0
    needs_gate = has_constant_gate(model) and not model.init_from  # trained weights expect their gates' size
    if needs_gate and _follows(config, "model.moe.normalize", "model.moe.top_k"):
        changes["model.moe.normalize"] = False
    config = config.derive(changes)
    return with_rate_for_trained_weights(config, "model.init_from") if model.init_from else config


def with_rate_for_trained_weights(config: Config, source_key: str) -> Config:
    """The default rate, and those of our presets, are for training from scratch."""
    if not config.gives_way("optim.lr", to=source_key):
        return config
    return config.replace({"optim.lr": min(config.optim.lr, CONTINUED_TRAINING_LR)}, Level.SOURCE)


def with_saved_defaults(config: Config, saved: Config) -> Config:
    """A run that resumes keeps what was filled in as it began, by whichever release."""
    moe = config.model.moe
    keys = []
    if moe.bias_rate and _follows(config, "model.moe.balance_loss", "model.moe.bias_rate"):
        keys.append("model.moe.balance_loss")
    if moe.top_k == 1 and _follows(config, "model.moe.normalize", "model.moe.top_k"):
        keys.append("model.moe.normalize")
    if saved.model.hold_zeros and config.level_of("model.hold_zeros") < Level.SAVED:
        keys.append("model.hold_zeros")
    if not saved.model.branch_conv and config.level_of("model.branch_conv") < Level.SAVED:
        keys.append("model.branch_conv")  # `speedrun` once had none
    return config.derive({key: saved.value_of(key) for key in keys})


def with_environment_defaults(config: Config) -> Config:
    variables = {"wandb.project": "WANDB_PROJECT", "wandb.name": "WANDB_NAME"}
    changes = {
        key: os.environ[variable]
        for key, variable in variables.items()
        if os.environ.get(variable) and config.gives_way(key, to="run.dir")
    }
    return config.derive(changes)


def _follows(config: Config, key: str, cause: str) -> bool:
    """Whether nobody can have chosen the key's value with the `cause` key's value in mind."""
    return config.is_unchosen(key) and config.level_of(key) < config.level_of(cause)


def has_constant_gate(model: ModelConfig) -> bool:
    """One score, normalized, is always 1. Then no gradient of the language loss reaches the router."""
    return model.moe.experts > 1 and model.moe.top_k == 1 and model.moe.normalize


def check_router_learns(config: Config, trained: ModelConfig) -> None:
    """For a run that goes on from `trained` weights, where either value of `normalize` has a price."""
    if not has_constant_gate(config.model) or has_constant_gate(trained):
        return
    level = config.level_of("model.moe.normalize")
    was_accepted = level == config.level_of("model.moe.top_k") == Level.SAVED  # as a job that was queued
    if level < Level.FILE and not was_accepted:
        raise UserError(
            "With model.moe.top_k=1, a normalized gate is always 1, so the loss cannot train the router. "
            "Give model.moe.normalize=false, which shrinks the trained experts' output at first, "
            "or model.moe.normalize=true to keep the gate at 1."
        )


def check_zeros_can_move(config: Config) -> None:
    """Not in the schema, so that a stored run with both keys still opens."""
    if _has_dead_blocks(config):
        raise UserError(
            "model.hold_zeros would keep the matrices of model.zero_outputs at 0, so no block could learn. "
            "It is for pruned weights. Use model.hold_zeros=false."
        )


def _has_dead_blocks(config: Config) -> bool:
    is_from_scratch = not (config.model.init_from or config.checkpoint.load)
    return is_from_scratch and config.model.hold_zeros and config.model.zero_outputs


def stuck_weights(config: Config) -> Iterator[str]:
    """Warnings for a run that resumes with keys that a new run would not get."""
    branch = f"To branch away: pretrain train --resume {shlex.quote(config.run.dir)} run.dir=NEW"
    if _has_dead_blocks(config):
        yield f"The blocks' outputs are held at 0, so they never learn. {branch} model.hold_zeros=false"
    if has_constant_gate(config.model) and config.level_of("model.moe.normalize") < Level.FILE:
        yield f"Each gate is 1, so the loss cannot train a router. {branch} model.moe.normalize=false"


def say_if_rate_is_default(config: Config) -> None:
    if config.level_of("optim.lr") < Level.SAVED and config.optim.lr == CONTINUED_TRAINING_LR:
        log.info("The peak rate is %g, which suits trained weights. optim.lr sets another.", config.optim.lr)
