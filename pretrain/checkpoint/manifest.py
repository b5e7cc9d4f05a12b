"""manifest.json: what a checkpoint holds, and which rank's file has each box of each tensor.

Checksums form a tree. The manifest carries its own and those of the shards' headers, and a header those
of its chunks. So a rank opens only the files that it reads from, and still checks all that it reads.
"""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from pretrain.arch.model import model_specs
from pretrain.arch.specs import state_name
from pretrain.arch.state import state_specs
from pretrain.checkpoint.damage import DamagedCheckpoint, checksum, reading
from pretrain.checkpoint.shard import CHUNK_BYTES, Extent, FileRecord, read_header
from pretrain.config import Config
from pretrain.config.private import shareable, shareable_history
from pretrain.config.stored import with_plugins
from pretrain.errors import UserError
from pretrain.files import check_version, read_json, sync
from pretrain.sharding.boxes import Box

VERSION = 1
MANIFEST = "manifest.json"
BITMAPS_VERSION = 1
BITMAPS = "bitmaps.safetensors"
MOST_BYTES = 2**48
REPLICA = "replica of "  # marks the key of a box that another rank's file holds too

_INSIDE = re.compile(r"(\w[\w.\- ]{0,200}/){0,4}\w[\w.\- ]{0,200}")


def tokenizer_dir(path: Path) -> Path:
    return path / "tokenizer"


def shard_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def box_key(name: str, box: Box) -> str:
    """A box's key in a shard, such as `model.embedding[0:64,0:128]`."""
    return f"{name}[{','.join(f'{start}:{stop}' for start, stop in zip(*box, strict=True))}]"


def parse_key(key: str) -> tuple[str, Box]:
    name, _, spans = key.removeprefix(REPLICA).partition("[")
    ends = tuple(map(int, spans[:-1].replace(":", ",").split(",")))
    return name, Box(ends[::2], ends[1::2])


class SavedTensor(BaseModel):
    shape: Annotated[tuple[Extent, ...], Field(min_length=1, max_length=4)]
    # For each box: its rank, starts and stops. Thousands of ranks make millions of them; as text they pass
    # through JSON quickly, and tensors that are placed alike are parsed and checked once.
    boxes: Annotated[str, Field(pattern=r"^[0-9]+( [0-9]+)*$")]

    @cached_property
    def table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ranks [boxes], starts [boxes, axes] and stops [boxes, axes]."""
        axes = len(self.shape)
        rows = np.fromstring(self.boxes, np.int64, sep=" ").reshape(-1, 1 + 2 * axes)
        return rows[:, 0], rows[:, 1 : 1 + axes], rows[:, 1 + axes :]

    def overlapping(self, box: Box) -> Iterator[tuple[int, Box]]:
        ranks, starts, stops = self.table
        for row in np.flatnonzero(((starts < box.stop) & (stops > box.start)).all(axis=1)):
            yield int(ranks[row]), Box(tuple(starts[row].tolist()), tuple(stops[row].tolist()))

    def is_covered_once(self) -> bool:
        """Give a box's corners alternating signs. They cancel the whole's only in an exact tiling."""
        _, starts, stops = self.table
        if not ((starts < stops) & (stops <= self.shape)).all():
            return False
        signed: tuple[list, list] = ([], [])
        grid = [size + 1 for size in self.shape]
        for far in itertools.product((False, True), repeat=len(self.shape)):
            signed[sum(far) % 2].append(np.ravel_multi_index(tuple(np.where(far, stops, starts).T), grid))
            signed[1 - sum(far) % 2].append([np.ravel_multi_index(tuple(np.where(far, self.shape, 0)), grid)])
        plus, minus = (np.sort(np.concatenate(corners)) for corners in signed)
        return np.array_equal(plus, minus)


class Bitmaps(BaseModel):
    """The tensors that lie pruned in one file, and in no shard. See bitmaps.py."""

    version: Literal[1] = 1
    file: FileRecord
    tensors: list[str]


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    checksum: str = ""  # of all the other fields, as compact JSON with sorted keys
    step: Extent
    config: Config
    progress: dict[str, Any]  # the training loop's own
    inherited: dict[str, Any] = {}  # what an imported model's export keeps; see pretrained.py
    resharded_from: str | None = None  # the checksum of the manifest that was first written for this state
    reads_from: list[Extent] = []  # after a reshard: for each rank, the shard that has all of its boxes
    dtype: Literal["float32", "float64"] = "float32"
    compressed: bool = False
    shards: list[FileRecord] = []  # one a rank
    files: list[FileRecord] = []  # the tokenizer's
    tensors: dict[str, SavedTensor] = {}
    bitmaps: Bitmaps | None = None

    @property
    def all_files(self) -> list[FileRecord]:
        return [*self.files, *self.shards, *([self.bitmaps.file] if self.bitmaps else [])]

    @property
    def world_size(self) -> int:
        return len(self.shards)

    def check(self) -> None:
        """Raises ValueError unless the manifest could be true. Touches no file."""
        for record in self.all_files:
            if not _INSIDE.fullmatch(record.name):
                raise ValueError(f"{record.name!r:.100} is not a file inside the checkpoint")
        if max(self.reads_from, default=0) >= self.world_size:
            raise ValueError("it lacks a shard")
        # However well a chunk compresses, its checksum takes 16 bytes.
        room = sum(shard.size for shard in self.shards) * (CHUNK_BYTES // 16 if self.compressed else 1)
        room += 8 * np.dtype(self.dtype).itemsize * self.bitmaps.file.size if self.bitmaps else 0
        claimed = (
            sum(math.prod(tensor.shape) for tensor in self.tensors.values()) * np.dtype(self.dtype).itemsize
        )
        if claimed > min(room, MOST_BYTES):
            raise ValueError(f"it claims {claimed:,} bytes of tensors, more than its files can hold")
        if not self.config.model.vocab_size:
            raise ValueError("its config has no model.vocab_size")
        if missing := set(map(state_name, model_specs(self.config.model))) - set(self.tensors):
            raise ValueError(f"it lacks {min(missing)}")
        specs = state_specs(self.config)
        for name, tensor in self.tensors.items():
            if name not in specs or tensor.shape != specs[name].shape:
                raise ValueError(f"its config has no {name} of shape {list(tensor.shape)}")
        if self.bitmaps:
            for name in self.bitmaps.tensors:
                if name not in self.tensors or specs[name].kind != "matrix":
                    raise ValueError(f"it has bitmaps for {name:.200}, which is none of its matrices")
        for name in {(tensor.shape, tensor.boxes): name for name, tensor in self.tensors.items()}.values():
            tensor = self.tensors[name]
            if not tensor.is_covered_once() or tensor.table[0].max() >= self.world_size:
                raise ValueError(f"its boxes do not cover {name} exactly once")

    def check_files(self, path: Path, part: int = 0, parts: int = 1) -> None:
        """Find missing and truncated files, and a damaged tokenizer. Ranks each take a part."""
        for index, record in list(enumerate(self.all_files))[part::parts]:
            with reading(path / record.name) as size:
                if size != record.size:
                    raise ValueError(f"it has {size:,} bytes instead of {record.size:,}")
                if index < len(self.files) and checksum((path / record.name).read_bytes()) != record.checksum:
                    raise ValueError("it does not match its checksum")


def _checksum_of(fields: dict[str, Any]) -> str:
    rest = {key: value for key, value in fields.items() if key != "checksum"}
    return checksum(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def read_manifest(path: Path) -> Manifest:
    """A manifest that matches its checksum is not damaged just because this program cannot use it."""
    file = Path(path) / MANIFEST
    with reading(file):
        fields = read_json(file)
        if not isinstance(fields.get("config"), dict):
            raise ValueError("it is not a checkpoint's manifest")
        intact = fields.get("checksum") == _checksum_of(fields)
    refusal = UserError if intact else DamagedCheckpoint
    try:
        if isinstance(version := fields.get("version"), int):
            check_version(file, version, VERSION)
        if isinstance(bitmaps := fields.get("bitmaps"), dict) and isinstance(
            version := bitmaps.get("version"), int
        ):
            check_version(file.with_name(BITMAPS), version, BITMAPS_VERSION)
    except UserError as error:
        raise refusal(str(error)) from None
    try:
        config = shareable(Config.from_dict(fields["config"]))  # a checkpoint brings no shell commands
    except UserError as error:
        raise refusal(f"{file} holds a config that this pretrain cannot use: {error}") from None
    if intact:
        config = with_plugins(config, file)  # outside `reading`, which takes a ValueError for damage
    with reading(file):
        manifest = Manifest.model_validate({**fields, "config": config})
        if not config.plugins:
            manifest.check()
        if not intact:
            raise ValueError("it does not match its checksum")
    if config.plugins:
        _check_against_plugins(manifest, file)
    return manifest


def _check_against_plugins(manifest: Manifest, file: Path) -> None:
    """Plugins state tensors' names and shapes, so an edited plugin can contradict an intact manifest."""
    try:
        manifest.check()
    except (ValueError, OSError) as error:
        raise UserError(
            f"{file} does not fit the plugins {', '.join(manifest.config.plugins)}: {error!s:.300}. "
            "Use them as they were when it was saved."
        ) from None


def read_complete(path: Path) -> Manifest:
    """The manifest, once no file is found missing or cut short. Tensors are checked when they are read."""
    manifest = read_manifest(path)
    manifest.check_files(path)
    return manifest


def _tensors_in(draft: Path, shards: Sequence[FileRecord], config: Config) -> dict[str, SavedTensor]:
    boxes: dict[str, list[str]] = defaultdict(list)
    for rank, shard in enumerate(shards):
        for key in read_header(draft / shard.name, shard.checksum).entries:
            if not key.startswith(REPLICA):
                name, box = parse_key(key)
                boxes[name].append(" ".join(map(str, (rank, *box.start, *box.stop))))
    specs = state_specs(config)
    return {name: SavedTensor(shape=specs[name].shape, boxes=" ".join(boxes[name])) for name in sorted(boxes)}


def write_manifest(
    draft: Path,
    outline: Manifest,
    shards: Sequence[FileRecord],
    tensors: dict[str, SavedTensor] | None = None,
    bitmaps: Bitmaps | None = None,
) -> Manifest:
    """Complete a manifest from what lies in the folder, prove it whole, and flush everything.

    `tensors` spares reading every header, where the boxes are those of the save before.
    """
    tokenizer_dir(draft).mkdir(exist_ok=True)
    files = []
    for file in sorted(tokenizer_dir(draft).rglob("*")):
        sync(file)
        if file.is_file():
            name = file.relative_to(draft).as_posix()
            data = file.read_bytes()
            files.append(FileRecord(name=name, size=len(data), checksum=checksum(data)))
    sync(tokenizer_dir(draft))
    tensors = tensors or _tensors_in(draft, shards, outline.config)
    contents = {"shards": list(shards), "files": files, "tensors": tensors, "bitmaps": bitmaps}
    progress = dict(outline.progress)
    if "history" in progress:
        progress["history"] = shareable_history(progress["history"])
    manifest = outline.model_copy(
        update=contents | {"config": shareable(outline.config), "progress": progress}
    )
    manifest.check()
    manifest.check_files(draft)
    # Through JSON and back, so that the checksum sees `progress` as a reader will: with text for keys.
    fields = manifest.model_dump(mode="json", exclude=None if bitmaps else {"bitmaps"})
    fields["progress"] = json.loads(json.dumps(manifest.progress))
    fields["checksum"] = _checksum_of(fields)
    lines = [f'"{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in fields.items()]
    (draft / MANIFEST).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    sync(draft / MANIFEST)
    return manifest
