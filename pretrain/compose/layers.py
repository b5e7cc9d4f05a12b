"""Merges the layers of a config from the lowest level up, and records where each key came from."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from pretrain.config import Config
from pretrain.config.origins import Level, Origins, excluded_by, flatten
from pretrain.config.schema import default_of
from pretrain.config.unchosen import read_unchosen


class Layers:
    def __init__(self, base: Config | None) -> None:
        """`base` is a saved config. What it leaves at the default level, a preset may still set."""
        self.values = OmegaConf.create(escaped((base or Config()).to_dict()))
        OmegaConf.set_struct(self.values, False)  # the schema names unknown keys better than Hydra does
        origins = base.origins if base else Origins()
        self.saved = Origins(dict.fromkeys(origins.levels, Level.SAVED), origins.unchosen)
        self.origins = self.saved

    def add(self, values: Mapping[str, Any], level: Level) -> None:
        """`values` are nested or have dotted keys."""
        self.add_in_order(list(values.items()), level)

    def add_in_order(self, pairs: list[tuple[str, Any]], level: Level) -> None:
        written = dict(flatten(OmegaConf.to_container(self.values)))  # type: ignore[arg-type]
        init_from = written.get("model.init_from")
        excluded = excluded_by(dict(pairs), init_from and str(init_from))
        cleared = [(key, default_of(key)) for key in excluded]
        for key, value in [*cleared, *pairs]:
            OmegaConf.update(self.values, key, value)
            self.origins = self.origins.merged({key: value}, level)

    def add_preset(self, values: Mapping[str, Any]) -> None:
        """One of our presets, which changes nothing that the base has saved."""
        self.add(select(values, lambda key, _: self.saved.level_of(key) < Level.SAVED), Level.PRESET)

    def add_run(self, values: Mapping[str, Any], run_dir: Path) -> None:
        """The config.yaml in a run directory."""
        self.add(escaped(values), Level.SAVED)
        self.origins = dataclasses.replace(self.origins, unchosen=read_unchosen(run_dir))

    def add_copy(self, values: Mapping[str, Any]) -> None:
        """The user's copy of a saved config. The defaults and the tokenizer in it are not their choices."""
        self.add(values, Level.SAVED)
        edited = {key: value for key, value in flatten(values) if value != default_of(key)}
        edited.pop("data.tokenizer", None)
        self.origins = self.origins.merged(edited, Level.FILE)


def select(values: Mapping[str, Any], keep: Callable[[str, Any], bool], prefix: str = "") -> dict[str, Any]:
    """The part of nested `values` whose dotted keys and values pass the test."""
    kept = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            if inner := select(value, keep, f"{prefix}{name}."):
                kept[name] = inner
        elif keep(f"{prefix}{name}", value):
            kept[name] = value
    return kept


def escaped(value: Any) -> Any:
    """A saved config is final: `${` in one of its paths is no interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
