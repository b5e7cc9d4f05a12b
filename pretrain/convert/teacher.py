"""The files of `train.distill.teacher`: which ones a name means, and whether they are still the same."""

import glob
from pathlib import Path
from typing import TYPE_CHECKING

from pretrain.checkpoint.reader import CheckpointReader, Reader
from pretrain.checkpoint.remote import newest_manifest, step_folder
from pretrain.checkpoint.retention import keep
from pretrain.config import Config
from pretrain.config.distill import ResolvedTeacher
from pretrain.config.urls import is_url
from pretrain.convert.hf.pretrained import PretrainedReader
from pretrain.convert.init_from import load_weights, open_source
from pretrain.data.cache import Cache, digest
from pretrain.data.stores import Folder
from pretrain.errors import UserError, is_transient

if TYPE_CHECKING:
    from pretrain.comm.world import World
    from pretrain.engine.teacher import Teacher

KEY = "train.distill.teacher"


class TeacherIsGone(UserError):
    pass


def exact_source(name: str, reader: Reader) -> str:
    """A name that keeps its meaning when a run trains on, or a branch on the hub moves."""
    if is_url(name):
        folder = Folder(name)
        manifest = newest_manifest(folder, folder.objects())
        return f"{folder.url}/{step_folder(manifest.step)}" if manifest else name
    return _hub_commit(reader) or str(reader.path.absolute())


def checksum_of(reader: Reader, cache: Cache) -> str:
    """A folder of transformers has none of its own, so its files are hashed. The cache keeps that."""
    if isinstance(reader, CheckpointReader):
        return reader.manifest.resharded_from or reader.manifest.checksum
    if commit := _hub_commit(reader):
        return commit.rpartition("@")[2]
    assert isinstance(reader, PretrainedReader)
    _ = reader.all_blocks  # which names a file that is missing or cut short
    return digest(
        [cache.content_hash(file) for file in (reader.folder / "config.json", *reader.weight_files)]
    )


def _hub_commit(reader: Reader) -> str | None:
    """OWNER/NAME@COMMIT"""
    return reader.tokenizer if isinstance(reader, PretrainedReader) and not reader.path.exists() else None


def find_again(resolved: ResolvedTeacher, cache: Cache) -> tuple[str, Reader]:
    """The very weights that were resolved, also where a rollback of their run has set them aside."""
    path = Path(resolved.source)
    set_aside = sorted(path.parent.glob(f"rollback-{glob.escape(path.name)}*"))
    is_there = not path.is_absolute() or path.exists()  # a missing folder is no name for the hub
    problem = "is gone"
    for source in [resolved.source] * is_there + list(map(str, set_aside)):
        try:
            reader = open_source(source)
            if checksum_of(reader, cache) == resolved.checksum:
                return source, reader
            problem = "has other weights now"
        except UserError as error:
            if is_transient(error):
                raise
            problem = f"cannot be read ({str(error).removesuffix('.')})"
    raise TeacherIsGone(
        f"This run's teacher, {resolved.source}, {problem}. Put it back, or give {KEY} its new place. "
        f"To go on with another teacher, or with {KEY}=null, add 'run.allow_change=[{KEY}]'."
    )


def secure_teacher(config: Config) -> None:
    """Ahead of the ranks: its run must not delete the checkpoint, and a hub model must be downloaded."""
    if not (resolved := config.train.distill.resolved):
        return
    reader = open_source(resolved.source)
    if isinstance(reader, PretrainedReader):
        _ = reader.all_blocks
    else:
        keep(reader.path, "It is another run's teacher.")


def load_teacher(config: Config, teacher: "Teacher", world: "World") -> None:
    """At each start of the ranks, which may be long after the checks of their launcher."""
    from pretrain.checkpoint.load import from_leader

    resolved = config.train.distill.resolved
    assert resolved
    source = from_leader(world, lambda: find_again(resolved, Cache(config.data.cache))[0])
    load_weights(source, teacher.config.model, teacher.pieces(), world)
    teacher.weights_written()
