"""A config in a YAML file of the user's own: `pretrain train my.yaml`."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.compose.presets import SUFFIXES
from pretrain.compose.yaml_file import nested, read_yaml
from pretrain.errors import UserError
from pretrain.files import is_run_directory

GROUPS = ("experiment", "model", "optim", "schedule")


class ConfigFile(NamedTuple):
    path: Path
    values: dict[str, Any]
    presets: dict[str, str]
    under_presets: bool  # `_self_` leads its `defaults`
    is_a_runs: bool  # so its values are final, and its plugins need trust


def is_config_file(argument: str) -> bool:
    return argument.lower().endswith(SUFFIXES) and not re.match(r"[+~]*[\w.-]+=", argument)


def read_config_files(argument: str, within: tuple[Path, ...] = ()) -> list[ConfigFile]:
    """The files beside it that its `defaults` name, and then the file itself."""
    path = Path(argument).expanduser()
    if path.resolve() in within:
        raise UserError(f"{path} includes itself through `defaults`.")
    is_a_runs = path.name == "config.yaml" and is_run_directory(path.parent, strict=True)
    values, _ = read_yaml(path, is_final=is_a_runs)
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no config keys. Write lines such as `train: {{steps: 100}}`.")
    presets = dict[str, str]()
    included = list[ConfigFile]()
    values.pop("hydra", None)
    defaults = values.pop("defaults", None) or []
    if not isinstance(defaults, list):
        raise UserError(f"{path}: `defaults` must be a list, such as [tiny, {{model: small}}].")
    for entry in defaults:
        if isinstance(entry, str):
            name = re.sub(r"\.ya?ml$", "", entry.partition("@")[0])
            beside = [path.parent / f"{name}{suffix}" for suffix in SUFFIXES]
            if other := next((file for file in beside if file.is_file() and not file.samefile(path)), None):
                included += read_config_files(str(other), (*within, path.resolve()))
                continue
            group, _, name = name.lstrip("/").rpartition("/")
            entry = (
                {} if not group and name in ("_self_", "base", "config") else {group or "experiment": name}
            )
        for key, preset in entry.items() if isinstance(entry, dict) else [(entry, None)]:
            group = re.sub(r"^((override|optional) +)*/?|@.*", "", str(key))
            if group not in GROUPS and not group.startswith("hydra/"):
                raise UserError(f"{path}: `defaults` names {key}. Its groups are {', '.join(GROUPS)}.")
            if preset and group in GROUPS:
                presets |= {group: str(preset)}
    presets |= {group: values.pop(group) for group in GROUPS if isinstance(values.get(group), str)}
    values = {key: value for key, value in values.items() if value is not None}  # a heading with no keys
    itself = ConfigFile(
        path, nested(values, path), presets, len(defaults) > 1 and defaults[0] == "_self_", is_a_runs
    )
    return [*(file._replace(is_a_runs=True) if is_a_runs else file for file in included), itself]
