"""The config that `--resume` starts from."""

from pathlib import Path

from pretrain.checkpoint.catalog import find_checkpoint, list_checkpoints
from pretrain.checkpoint.manifest import MANIFEST, read_manifest
from pretrain.checkpoint.remote import newest_manifest
from pretrain.config import Config
from pretrain.config.urls import check_url, is_url
from pretrain.data.stores import Folder
from pretrain.errors import UserError
from pretrain.run.directory import RunDirectory


def saved_config(source: str | Path, new_dir: str | None) -> Config:
    """Of a run, its mirror or a lone checkpoint. With another run.dir, a local one is branched there."""
    if is_url(str(source)):
        return _mirrored_config(str(source), new_dir)
    path = Path(source).expanduser()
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
            {
                "run.dir": new_dir,
                "checkpoint.load": str(path.absolute()),
                "checkpoint.reset": [],
                "checkpoint.mirror": None,
            }
        )
    return config


def _mirrored_config(url: str, new_dir: str | None) -> Config:
    check_url("--resume", url)
    if not new_dir:
        raise UserError(f"{url} is a URL, and its run needs a directory. Add run.dir=runs/NAME.")
    store = Folder(url)
    if not (manifest := newest_manifest(store, store.objects())):
        raise UserError(f"{url} mirrors no run. To start from one checkpoint, give checkpoint.load={url}.")
    return manifest.config.replace({"run.dir": new_dir, "checkpoint.mirror": url})
