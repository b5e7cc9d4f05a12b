"""Where each key's value came from, and the one order of precedence among those places."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

from pretrain.config.training import LENGTH_KEYS
from pretrain.config.urls import is_url


class Level(IntEnum):
    """A higher level overrides a lower one."""

    DEFAULT = 0
    PRESET = 1  # one of ours, in conf/
    SOURCE = 2  # the model that `model.init_from` names
    SAVED = 3  # a run's or a checkpoint's config, which spells out every key
    FILE = 4  # the user's own experiments, presets and YAML files
    COMMAND_LINE = 5  # or the arguments of a Python call


# The keys of a group exclude each other. A level that sets one clears those that lower levels have set.
EXCLUSIVE_KEYS = (
    tuple(f"train.{key}" for key in LENGTH_KEYS),
    ("data.train", "data.mix"),
    ("data.holdout", "data.validation"),
)


@dataclass(frozen=True)
class Origins:
    """The level of each key that is not at its default level. Configs with equal values are equal."""

    levels: Mapping[str, Level] = field(default_factory=dict, compare=False)
    # Values of a saved config that its run took from our presets or from its source model.
    unchosen: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def level_of(self, key: str) -> Level:
        """A group has the highest level of its keys. A key inside a group that was set to null has its."""
        inside = [level for name, level in self.levels.items() if name.startswith(f"{key}.")]
        while key and key not in self.levels:
            key = key.rpartition(".")[0]
        return max([self.levels.get(key, Level.DEFAULT), *inside])

    def merged(self, values: Mapping[str, Any], level: Level) -> "Origins":
        """After `values` have been merged into the config, key by key."""
        keys = [key for key, _ in flatten(values)]
        return replace(self, levels={**self.without(keys).levels, **dict.fromkeys(keys, level)})

    def without(self, keys: list[str]) -> "Origins":
        """With these keys or groups back at the default level."""
        prefixes = tuple(f"{key}." for key in keys)
        levels = {key: level for key, level in self.levels.items() if not f"{key}.".startswith(prefixes)}
        return replace(self, levels=levels)


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def excluded_by(values: Mapping[str, Any], init_from: str | None) -> list[str]:
    """The keys that these values, all of one level, clear at the levels below.

    `init_from` is the `model.init_from` of those levels.
    """
    given = [f"{key}." for key, value in flatten(values) if value]

    def is_given(key: str) -> bool:
        return any(name.startswith(f"{key}.") for name in given)

    excluded = []
    for group in EXCLUSIVE_KEYS:
        if any(map(is_given, group)):
            excluded += [key for key in group if not is_given(key)]
    # A branch of an imported run has both keys, so only a new `model.init_from` clears `checkpoint.load`.
    source = dict(flatten(values)).get("model.init_from")
    if source and not is_given("checkpoint.load") and not is_same_source(str(source), init_from):
        excluded += [key for key in ("checkpoint.load", "checkpoint.reset") if not is_given(key)]
    return excluded


def is_same_source(given: str, saved: str | None) -> bool:
    """Whether a name of weights, as typed, means what a config saved as an absolute path or a hub name."""
    if not saved:
        return False
    if is_url(given) or is_url(saved):
        return given.rstrip("/") == saved.rstrip("/")
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path raises for an unknown user)
    if os.path.realpath(path) == os.path.realpath(os.path.expanduser(saved)):  # noqa: PTH111
        return True
    return not os.path.exists(path) and saved.endswith(f"/{path}")  # noqa: PTH110 (it is gone by now)
