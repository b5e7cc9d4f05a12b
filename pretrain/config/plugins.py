"""The plugins that a user's own config names, and the choices that no plugin of it provides."""

from collections.abc import Sequence
from typing import Any

from pretrain.config.schema import Config
from pretrain.errors import UserError
from pretrain.plugins import loading, trust
from pretrain.plugins.locate import locate
from pretrain.registry import CALLBACKS, OPTIONS, READERS, Registry, choices_of


def loaded_keys(names: Sequence[str], allow_change: Sequence[str] = ()) -> dict[str, Any]:
    """Import these plugins, and give the config keys that record them."""
    sources = trust.load_named(names, replacing="plugins" in allow_change)
    return {
        "plugins": [source.name for source in sources],
        "plugin_hashes": [source.hash for source in sources],
    }


def reloaded(config: Config) -> Config:
    """In a sweep, other jobs' plugins have been imported since this job was composed."""
    return config.replace(loaded_keys(config.plugins, config.run.allow_change))


def load_unchanged(config: Config) -> None:
    """For a rank, which must run the very code that its launcher has checked and recorded."""
    for name, hash in config.hashed_plugins:
        if locate(name).hash != hash:
            raise UserError(
                f"The plugin {name} has changed since this job was launched. Undo the edit, or resume "
                "with --trust-plugins 'run.allow_change=[plugins]'."
            )
    trust.load_named(config.plugins, replacing=True)


def in_force(config: Config, holder: Registry) -> list[str]:
    """What is registered, but for what only the plugins of some other config have added."""
    return [
        name
        for name in holder
        if loading.registered_by(config.plugins, holder, name)
        or not loading.registered_by(list(loading.loaded), holder, name)
    ]


def unlisted(config: Config) -> list[str]:
    """The choices in use that another process would lack, as those of a notebook cell."""
    used = [(holder, name) for _, holder, name in choices_of(config)]
    used += [(OPTIONS, name) for name in (*config.options, *config.model.options)]
    used += [(holder, name) for holder in (CALLBACKS, READERS) for name in in_force(config, holder)]
    return [
        f"{name} is {holder.what} from {holder.plugin_of(name)}"
        for holder, name in dict.fromkeys(used)
        if holder.plugin_of(name) and not loading.registered_by(config.plugins, holder, name)
    ]


def refuse_unlisted(config: Config) -> None:
    if missing := unlisted(config):
        raise UserError(
            f"{'; '.join(missing)}, which `plugins` does not list, so the ranks' processes would lack it. "
            "Put that code in a file, and add plugins=FILE.py."
        )
