"""Presets in a `--config-dir`. Hydra finds them through us, so they are read as any config file is."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from pretrain.compose.yaml_file import nested, read_yaml
from pretrain.config.origins import flatten
from pretrain.errors import UserError

SUFFIXES = (".yaml", ".yml")


def preset_file(name: str, folders: Sequence[Path]) -> Path | None:
    """`name` is GROUP/NAME, with or without its suffix."""
    names = [name] if name.endswith(SUFFIXES) else [name + suffix for suffix in SUFFIXES]
    return next((path for folder in folders for name in names if (path := folder / name).is_file()), None)


def read_preset(path: Path, group: str) -> tuple[dict[str, Any], str | None]:
    """Its values, and the package that it names."""
    values, package = read_yaml(path, group or "_global_")
    if not isinstance(values, dict | None):
        raise UserError(f"{path} holds no config keys. Write lines such as `train: {{steps: 100}}`.")
    return nested(values or {}, path, _place(package or group)), package


def _place(package: str) -> tuple[str, ...]:
    return tuple(part for part in package.split(".") if part not in ("", "_global_"))


def _settings(values: dict[str, Any], package: str) -> list[tuple[str, Any]]:
    """The dotted keys that a preset sets. Choosing an optimizer or a schedule in `defaults` sets its name."""
    settings = list(flatten(values, "".join(f"{part}." for part in _place(package))))
    for entry in values.get("defaults") or []:
        if isinstance(entry, dict):
            settings += [(f"{str(group).rpartition('/')[2]}.name", name) for group, name in entry.items()]
    return settings


class UsersPresets(ConfigSource):
    settings: ClassVar[list[tuple[str, Any]]] = []  # of all that Hydra has loaded since this was cleared

    @staticmethod
    def scheme() -> str:
        return "presets"

    def available(self) -> bool:
        return Path(self.path).is_dir()

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return preset_file(config_path, [Path(self.path)]) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = preset_file(config_path, [Path(self.path)])
        assert path, "Hydra asks `is_config` first"
        group = config_path.rpartition("/")[0].replace("/", ".")
        values, package = read_preset(path, group)
        self.settings.extend(_settings(values, package or group))
        header = {"package": package}
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = Path(self.path, config_path).iterdir()
        kinds = {entry.stem: ObjectType.GROUP if entry.is_dir() else ObjectType.CONFIG for entry in entries}
        return sorted(name for name, kind in kinds.items() if results_filter in (None, kind))
