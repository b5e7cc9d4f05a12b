"""The config that `--resume` starts from."""

from pathlib import Path

from pretrain.checkpoint.catalog import find_checkpoint, list_checkpoints
from pretrain.checkpoint.manifest import MANIFEST, read_manifest
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.run.directory import RunDirectory


def saved_config(path: Path, new_dir: str | None) -> Config:
    """`path` is a run or a lone checkpoint. With another run.dir, a branch of it starts there."""
    path = path.expanduser()
    directory = RunDirectory(path)
    if (path / MANIFEST).exists():
        if not new_dir:
            raise UserError(f"{path} is a checkpoint, and its run needs a directory. Add run.dir=runs/NAME.")
        config = read_manifest(path).config
    elif list_checkpoints(path) and not directory.config_file.exists():
        config = read_manifest(find_checkpoint(path)).config.derive({"run.dir": str(path.absolute())})
    else:
        config = directory.config()
    if new_dir and Path(new_dir).expanduser().resolve() != path.resolve():
        return config.replace(
            {"run.dir": new_dir, "checkpoint.load": str(path.absolute()), "checkpoint.reset": []}
        )
    return config
