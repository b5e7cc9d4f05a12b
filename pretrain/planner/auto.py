"""Which keys `parallel.auto` and `train.micro_batch=auto` leave to the search."""

from pretrain.config import Config
from pretrain.config.origins import Level
from pretrain.errors import UserError, suggest
from pretrain.planner.search import AXES, CHOICES, value_of

LAYOUT_KEYS = (*AXES, *CHOICES)


def free_keys(config: Config) -> set[str]:
    free = set(LAYOUT_KEYS) - set(config.parallel.keep) if config.parallel.auto else set()
    return free | ({"train.micro_batch"} if config.train.micro_batch == "auto" else set())


def fixed_keys(config: Config) -> set[str]:
    return set(LAYOUT_KEYS) - free_keys(config)


def with_kept_keys(config: Config) -> Config:
    """Add the keys that the user named to `parallel.keep`, and clear the others' values.

    Cleared, the layout works on any count of ranks on which some layout with the kept keys does.
    """
    if not config.parallel.auto:
        return config
    for key in set(config.parallel.keep) - set(LAYOUT_KEYS):
        raise UserError(
            f"parallel.keep names {key}, which parallel.auto does not choose. {suggest(key, LAYOUT_KEYS)}"
        )
    defaults = Config()

    def is_kept(key: str) -> bool:
        is_named = config.level_of(key) >= Level.FILE
        return value_of(config, key) != "auto" and (is_named or key in config.parallel.keep)

    kept = [key for key in LAYOUT_KEYS if is_kept(key)]
    cleared = {key: value_of(defaults, key) for key in LAYOUT_KEYS} | {"train.micro_batch": "auto"}
    return config.derive(
        {key: cleared[key] for key in LAYOUT_KEYS if key not in kept} | {"parallel.keep": kept}
    )
