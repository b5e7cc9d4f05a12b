"""`pretrain.load_config`"""

import os

from pretrain.compose.arguments import compose_config
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.plugins.trust import trusting


def load_config(
    *arguments: str | os.PathLike[str],
    config_dir: str | os.PathLike[str] | None = None,
    trust_plugins: bool = False,
) -> Config:
    """The checked config that `pretrain train` makes of these arguments. Imports its plugins."""
    with trusting(trust_plugins):
        return compose_config(as_texts(arguments), os.fspath(config_dir) if config_dir else None)


def as_texts(arguments: tuple[str | os.PathLike[str], ...]) -> list[str]:
    for argument in arguments:
        if not isinstance(argument, str | os.PathLike):
            raise UserError(
                f'{argument!r:.80} is not an argument. Give each as text, such as "train.steps=20".'
            )
    return [os.fspath(argument) for argument in arguments]
