"""A run directory's `slurm` keys are commands. Those of somebody else's run need consent, as plugins do."""

import os
from pathlib import Path

from pretrain.config import Config
from pretrain.config.origins import Level
from pretrain.config.private import COMMAND_KEYS
from pretrain.errors import UserError
from pretrain.plugins.trust import consent
from pretrain.run.directory import RunDirectory


def check_stored_commands(config: Config) -> None:
    """For `submit`, whose job would run them."""
    if consent.get().trusted or not (foreign := _foreign_command(config)):
        return
    file, name = foreign
    empty = "null" if COMMAND_KEYS[name] is None else "[]"
    raise UserError(
        f"{file} comes from another place or another user, and the job would run what its slurm.{name} "
        f"says. If you trust it, add --trust-plugins. Or give your own, such as 'slurm.{name}={empty}'."
    )


def mark_stored_commands(config: Config) -> None:
    """For `train`, which runs none of them, but is about to save them as if they were this user's."""
    if not consent.get().trusted and _foreign_command(config):
        note = "The slurm commands in config.yaml came with another run, so `pretrain submit` asks first.\n"
        RunDirectory(config.run.dir).untrusted_file.write_text(note)


def _foreign_command(config: Config) -> tuple[Path, str] | None:
    """A command key whose value comes only from a foreign config.yaml, and that file."""
    inherited = [name for name in COMMAND_KEYS if getattr(config.slurm, name)]
    inherited = [name for name in inherited if config.level_of(f"slurm.{name}") < Level.FILE]
    if not inherited:
        return None
    for folder in filter(None, (config.run.dir, config.checkpoint.load, *consent.get().opened_runs)):
        directory = RunDirectory(folder)
        if not directory.config_file.is_file():
            continue
        stored = directory.config_as_saved()
        if _was_saved_here(directory, stored):
            continue
        for name in inherited:
            if getattr(config.slurm, name) == getattr(stored.slurm, name):
                return directory.config_file, name
    return None


def _was_saved_here(directory: RunDirectory, stored: Config) -> bool:
    """By this user, and where it lies now."""
    saved_dir = Path(stored.run.dir)
    # A relative path, or one through /proc/self/cwd, fits wherever an archive is unpacked.
    through_proc = any(parent.resolve().is_relative_to("/proc") for parent in saved_dir.parents)
    if not saved_dir.is_absolute() or through_proc or saved_dir.resolve() != directory.path.resolve():
        return False
    return directory.config_file.stat().st_uid == os.getuid() and not directory.untrusted_file.exists()
