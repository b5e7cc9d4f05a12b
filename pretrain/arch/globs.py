"""Checks the keys that choose tensors by globs: `model.freeze` and `optim.groups.NAME.match`."""

import difflib
from collections.abc import Collection
from fnmatch import fnmatchcase

from pretrain.arch.model import model_specs
from pretrain.config import Config
from pretrain.errors import UserError


def check_globs(config: Config) -> None:
    """For a config as the user gave it. A smaller copy, as `verify` makes, may lack some tensors."""
    groups = config.optim.groups.named
    if not config.model.freeze and not groups:
        return
    specs = model_specs(config.model)
    for glob in config.model.freeze:
        _check_matches("model.freeze", glob, specs)
    for name, group in groups.items():
        for glob in group.globs:
            _check_matches(f"optim.groups.{name}.match", glob, specs)
    if all(spec.frozen for spec in specs.values()):
        raise UserError(
            "model.freeze matches every tensor, so nothing would be trained. "
            "Leave some out, as model.freeze=[layers.*] does."
        )
    for tensor in specs:
        decays = {
            f"optim.groups.{name}.weight_decay={group.weight_decay}": group.weight_decay
            for name, group in groups.items()
            if group.matches(tensor) and group.weight_decay is not None
        }
        if len(set(decays.values())) > 1:
            raise UserError(f"{' and '.join(decays)} apply to one tensor, {tensor}. Set all but one to null.")


def _check_matches(key: str, glob: str, names: Collection[str]) -> None:
    if any(fnmatchcase(name, glob) for name in names):
        return
    if any(fnmatchcase(name, f"{glob}.*") for name in names):
        nearest = [f"{glob}.*"]
    else:
        nearest = difflib.get_close_matches(glob, names, n=3, cutoff=0)
    raise UserError(
        f"{key} has {glob}, which matches no tensor of the model. A glob must match a whole name, "
        f"as {', '.join(nearest)} would."
    )
