"""Whether trained weights keep the tokenizer that gave their ids a meaning."""

import os
from typing import TYPE_CHECKING

from pretrain.config import Config
from pretrain.config.origins import Level
from pretrain.errors import UserError

if TYPE_CHECKING:
    from pretrain.data.tokenizer.loading import Tokenizer


def keeps_tokenizer(config: Config, source_key: str, trained: Config, stored: str) -> bool:
    """They do, unless the user names another for this very run: where the weights are named, or above.

    `source_key` names the weights, `trained` is their config, and `stored` is their tokenizer's folder or
    hub name. A config file that was written for other weights is refused, if it names another tokenizer.
    """
    name = config.data.tokenizer
    level = config.level_of("data.tokenizer")
    is_its_origin = name == trained.data.tokenizer != "bytes"  # which may have changed since, or be gone
    if name in (None, stored) or is_its_origin or config.gives_way("data.tokenizer", to=source_key):
        return True
    assert name
    advice = "To keep the weights' own, give data.tokenizer=null."
    if name.startswith("bpe:"):  # trained again, it would give the ids other meanings
        if level < Level.COMMAND_LINE or name == f"bpe:{_load(stored).vocab_size}":
            return True
        raise UserError(
            f"data.tokenizer={name} would train a new tokenizer, whose ids the weights of {source_key} "
            f"have not learnt. {advice}"
        )
    if level >= config.level_of(source_key):
        return False
    if is_same_tokenizer(name, stored):
        return True
    raise UserError(
        f"A config file has data.tokenizer={name}, but the weights of {source_key} were trained with "
        f"{stored}. {advice} To change it on purpose, give data.tokenizer={name} on the command line."
    )


def is_same_tokenizer(name: str, other: str) -> bool:
    return _load(name).fingerprint == _load(other).fingerprint


def _load(name: str) -> "Tokenizer":
    from pretrain.data.tokenizer.loading import load_tokenizer  # slow to import, and seldom needed here

    return load_tokenizer(os.path.expanduser(name))  # noqa: PTH111
