"""Models and checkpoints in an object store. A checkpoint counts once its manifest is there."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pretrain.checkpoint.damage import DamagedCheckpoint
from pretrain.checkpoint.manifest import MANIFEST, Manifest, read_manifest
from pretrain.config.urls import check_url, is_url
from pretrain.data.cache import Cache
from pretrain.data.stores import Folder, Listing
from pretrain.errors import UserError

_STEP_MANIFEST = re.compile(rf"checkpoints/step-(\d{{8,}})/{MANIFEST}")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".onnx", ".gguf", ".h5", ".msgpack")  # we read safetensors only


def step_folder(step: int) -> str:
    return f"checkpoints/step-{step:08d}/"


def complete_steps(objects: Listing) -> list[int]:
    """Of a run's objects, newest first."""
    return sorted((int(match[1]) for match in map(_STEP_MANIFEST.fullmatch, objects) if match), reverse=True)


def newest_manifest(run: Folder, objects: Listing) -> Manifest | None:
    """Of those that are not damaged."""
    for step in complete_steps(objects):
        with tempfile.TemporaryDirectory() as scratch, suppress(DamagedCheckpoint):
            run.download(step_folder(step) + MANIFEST, Path(scratch, MANIFEST))
            return read_manifest(Path(scratch))
    return None


def local_source(source: str) -> str:
    """A URL's transformers model, checkpoint or run's newest checkpoint, as a folder in the default cache."""
    if not is_url(source):
        return source
    check_url("The model", source)
    folder = Folder(source)
    objects = folder.objects()
    if manifest := newest_manifest(folder, objects):
        folder = Folder(f"{folder.url}/{step_folder(manifest.step)}")
        objects = folder.objects()
    if MANIFEST not in objects and "config.json" not in objects:
        raise UserError(f"The URL {source} holds no whole checkpoint, and no transformers model.")
    wanted = {name: details for name, details in objects.items() if not name.endswith(_OTHER_WEIGHTS)}
    return str(folder.cached(wanted, Cache(None)))


@contextmanager
def output_path(out: str, is_file: bool) -> Iterator[Path]:
    """Where to write. For a URL that is a scratch path, which is uploaded if all goes well."""
    if not is_url(out):
        yield Path(out)
        return
    check_url("--out", out)
    parent, _, name = out.rstrip("/").rpartition("/")
    folder = Folder(parent if is_file else out)
    if name in folder.objects(deep=False) if is_file else folder.objects():
        raise UserError(f"{out} already exists. Give --out a new URL.")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, name)
        yield path
        root = Path(scratch) if is_file else path
        files = [file for file in root.rglob("*") if file.is_file()]
        files.sort(key=lambda file: file.name == "config.json")  # last, so that half a model does not load
        folder.upload({file.relative_to(root).as_posix(): file for file in files})
