"""The command that resumes a run, for messages."""

import shlex
from pathlib import Path

from pretrain.config import Config


def resume_advice(command: str, path: Path | str, config: Config) -> str:
    trust = " --trust-plugins" if config.plugins else ""
    return f"Resume with: pretrain {command} --resume {shlex.quote(str(path))}{trust}"
