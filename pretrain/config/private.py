"""The keys that may hold a credential. They go no further than a run's config.yaml and job.sbatch."""

import re
from typing import Any

from pretrain.config.roles import Role, keys_with
from pretrain.config.schema import Config
from pretrain.config.slurm import SlurmConfig

# The `slurm` keys that hold commands and their arguments, each with its empty value.
COMMAND_KEYS = {key: SlurmConfig.model_fields[key].default for key in keys_with(Role.COMMAND, SlurmConfig)}

_SHELL_VARIABLE = re.compile(r"""(\w+=)?"?\$(\w+|\{\w+\??\})""")  # `A=$B` shows no value
_CREDENTIAL = re.compile(
    r"token(?!s|iz)|secret|passw|key|credential|auth|login"  # named as one
    r"|://\S*@"  # user:password in a URL
    r"|(?=[a-z]*\d)[a-z\d]{16}",  # a long random string
    re.IGNORECASE,
)


def shareable(config: Config) -> Config:
    """The config as checkpoints, histories, reports and wandb get it."""
    emptied = {key: empty for key, empty in COMMAND_KEYS.items() if getattr(config.slurm, key)}
    if not emptied:
        return config
    return config.model_copy(update={"slurm": config.slurm.model_copy(update=emptied)})


def shareable_history(history: dict[str, Any]) -> dict[str, Any]:
    """Likewise for a stored history. Earlier releases wrote these keys into each of its segments."""
    segments = []
    for segment in history["turns"]:
        slurm = segment["config"].get("slurm", {})
        slurm = {key: COMMAND_KEYS.get(key, value) for key, value in slurm.items()}
        segments.append(segment | {"config": segment["config"] | {"slurm": slurm}})
    return history | {"turns": segments}


def may_hold_credential(config: Config) -> bool:
    """Whether only its owner should read a file with this config. Colleagues may read `module load cuda`."""
    slurm = config.slurm
    texts = [*slurm.setup, *slurm.sbatch_args, *slurm.srun_args, *slurm.wrapper]
    return any(_CREDENTIAL.search(_SHELL_VARIABLE.sub(" ", text)) for text in texts)
