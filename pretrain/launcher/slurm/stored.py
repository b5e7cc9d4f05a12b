"""A run directory's `slurm` keys are commands. Those of somebody else's run need consent, as plugins do."""

import os
from pathlib import Path

from pretrain.config import Config
from pretrain.config.private import COMMAND_KEYS
from pretrain.errors import UserError
from pretrain.plugins.trust import consent
from pretrain.run.directory import RunDirectory


def check_stored_commands(config: Config, overridden: set[str]) -> None:
    """Refuse commands that come only from a run that this user did not start where it lies now."""
    if consent.get().trusted:
        return
    for folder in filter(None, (config.run.dir, config.checkpoint.load)):
        directory = RunDirectory(folder)
        if not directory.config_file.is_file():
            continue
        stored = directory.config_as_saved()
        is_in_place = Path(stored.run.dir).resolve() == directory.path.resolve()
        if is_in_place and directory.config_file.stat().st_uid == os.getuid():
            continue
        for name, empty in COMMAND_KEYS.items():
            value = getattr(config.slurm, name)
            if value and value == getattr(stored.slurm, name) and f"slurm.{name}" not in overridden:
                raise UserError(
                    f"{directory.config_file} was saved in another place or by another user, and the job "
                    f"would run what its slurm.{name} says. If you trust it, add --trust-plugins. Or give "
                    f"your own, such as 'slurm.{name}={'null' if empty is None else '[]'}'."
                )
