"""A run's `origins.json`: the values in its config.yaml that came from our presets or from a source model.

When that config is used again with other weights, these give way to them, as they did the first time.
"""

from pathlib import Path
from typing import Any

from pretrain.config.changes import covers
from pretrain.config.origins import flatten
from pretrain.config.schema import Config, default_of
from pretrain.files import DamagedFile, read_versioned, write_versioned

FILE_NAME = "origins.json"
VERSION = 1
_DECIDED_BY_WEIGHTS = ("model", "optim.lr", "data.tokenizer")


def write_unchosen(config: Config, run_dir: Path) -> None:
    values = {
        key: value
        for key, value in flatten(config.to_dict())
        if covers(_DECIDED_BY_WEIGHTS, key) and value != default_of(key) and config.is_unchosen(key)
    }
    if values:
        write_versioned(run_dir / FILE_NAME, VERSION, {"unchosen": values})
    else:
        (run_dir / FILE_NAME).unlink(missing_ok=True)


def read_unchosen(run_dir: Path) -> dict[str, Any]:
    """Without a readable file, as in a run of an earlier release, each saved value counts as chosen."""
    try:
        values = (read_versioned(run_dir / FILE_NAME, VERSION) or {}).get("unchosen")
    except DamagedFile:
        return {}
    return values if isinstance(values, dict) else {}
