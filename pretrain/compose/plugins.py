"""Which plugins a composed config gets: the user's own, and those of what it starts from."""

from pathlib import Path
from typing import Any

from pretrain.config import Config
from pretrain.config.plugins import loaded_keys
from pretrain.config.stored import stored_sources
from pretrain.errors import Failure, is_transient
from pretrain.files import read_json
from pretrain.plugins.trust import load_stored


def plugin_keys(values: dict[str, Any]) -> Config:
    """Only the keys that bear on plugins, checked. The others cannot be judged before those are loaded."""
    wanted = {"run": ["allow_change"], "model": ["init_from"], "checkpoint": ["load"]}
    groups = {group: values[group] for group in wanted if isinstance(values.get(group), dict)}
    plugin_values = {
        group: {key: held[key] for key in wanted[group] if key in held} for group, held in groups.items()
    }
    return Config.from_dict(
        plugin_values | {key: values.get(key) or [] for key in ("plugins", "plugin_hashes")}
    )


def resolve_plugins(
    values: dict[str, Any], named: list[str] | None, where: object, inherits: bool = True
) -> dict[str, Any]:
    """Import the plugins of these composed values, and give the keys that record them.

    If some values come from the saved config at `where`, only the `named` plugins are the user's own.
    """
    added = plugin_keys(values)
    names = [
        name if named is None or name in named else load_stored(name, hash, where, added.plugins).name
        for name, hash in added.hashed_plugins
    ]
    keys = loaded_keys(names, added.run.allow_change)
    start = added.checkpoint.load or added.model.init_from
    if not inherits or not start or "plugins" in added.run.allow_change:
        return keys
    inherited = [name for name in _plugins_of(start) if name not in keys["plugins"]]
    return loaded_keys([*inherited, *keys["plugins"]]) if inherited else keys


def _plugins_of(checkpoint: str) -> list[str]:
    """A new run keeps the plugins of the checkpoint that it starts from. Preflight tells any problem."""
    from pretrain.checkpoint.catalog import candidates
    from pretrain.checkpoint.manifest import MANIFEST

    try:
        file = Path(candidates(checkpoint)[0], MANIFEST)
        if not file.is_file():
            return []
        saved = read_json(file)["config"]
        config = Config.from_dict({key: saved[key] for key in ("plugins", "plugin_hashes")})
        return [source.name for source in stored_sources(config, file)]
    except (Failure, OSError, ValueError, KeyError, TypeError) as error:
        if is_transient(error):
            raise
        return []
