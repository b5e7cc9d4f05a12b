"""A config that came with a checkpoint or a run directory, and the plugins that it names."""

from pathlib import Path

from pretrain.config.schema import Config
from pretrain.errors import UserError
from pretrain.plugins import trust
from pretrain.plugins.locate import Source


def with_plugins(config: Config, where: Path) -> Config:
    """Load a stored config's plugins, as far as the user allows. Their hashes stay as they were saved."""
    if not config.plugins:
        return config
    if trust.consent.get().replacing:
        loaded = [(name, trust.loaded_for(name, hash)) for name, hash in config.hashed_plugins]
        names = [source.name if source else name for name, source in loaded]
    else:
        sources = stored_sources(config, where)
        for (_, hash), source in zip(config.hashed_plugins, sources, strict=True):
            if hash != source.hash and not trust.consent.get().accepts_edits:
                raise UserError(
                    f"The plugin {source.name} has changed since {where} was saved, so the model may compute "
                    "something else. Undo the edit, or accept it with 'run.allow_change=[plugins]'."
                )
        names = [source.name for source in sources]
    try:
        config.check_names()
    except UserError as error:
        raise UserError(
            f"{where} was saved with the plugins {', '.join(config.plugins)}, and needs them as they "
            f"were then: {error}"
        ) from None
    return config.replace({"plugins": names, "plugin_hashes": config.plugin_hashes})


def stored_sources(config: Config, where: object) -> list[Source]:
    return [trust.load_stored(name, hash, where, config.plugins) for name, hash in config.hashed_plugins]
