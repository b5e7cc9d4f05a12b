"""New checkpoints from old ones, in one process and a few windows of memory: resharding and averaging."""

import re
import shutil
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.arch.specs import state_name
from pretrain.arch.state import OWNED, state_specs
from pretrain.arch.traits import differing_traits, value_of
from pretrain.checkpoint.catalog import candidates, first_valid, new_folder
from pretrain.checkpoint.damage import checksum
from pretrain.checkpoint.manifest import REPLICA, box_key, shard_name, write_manifest
from pretrain.checkpoint.reader import WINDOW_BYTES, CheckpointReader, counted, in_threads
from pretrain.checkpoint.shard import FileRecord, TensorEntry, write_shard
from pretrain.config import Config
from pretrain.console import progress_bar
from pretrain.errors import UserError
from pretrain.sharding.boxes import Box
from pretrain.sharding.checks import check_layout
from pretrain.sharding.owners import Ownership, slot_boxes
from pretrain.sharding.plan import Plan


def reshard(path: Path, world_size: int, parallel: dict[str, Any], out: Path | None = None) -> Path:
    """`parallel` holds the `parallel` keys that differ from their defaults. Returns the new checkpoint."""
    reader = CheckpointReader(path).whole()
    manifest = reader.manifest
    config = manifest.config.replace({"parallel": parallel})
    _check_flags(config, world_size)
    # By default beside the source, where a resumed run of that many ranks looks for it.
    axes = "".join(f"-{key}{value}" for key, value in parallel.items() if value != 1)
    source = path.resolve()
    out = out or source.with_name(f"{source.name.partition('-ranks')[0]}-ranks{world_size}{axes}")
    plan = Plan(config, world_size, dealt=False)  # so that one file serves all replicas
    specs = state_specs(config)
    names = defaultdict(list)
    for name in manifest.tensors:
        if OWNED not in specs[name].axes:
            names[specs[name].name].append(name)  # a weight, and the optimizer state that is sharded with it
    owned = _owned_slots(plan) if any(OWNED in specs[name].axes for name in manifest.tensors) else {}
    reads_from = [
        rank if rank in owned else twin for rank, twin in enumerate(_mirrored_ranks(plan, world_size))
    ]
    total = sum(Box.whole(shape).size for shape in reader.shapes.values())
    with new_folder(out) as draft, progress_bar("Resharding", total) as advance:

        def write_rank(rank: int) -> FileRecord:
            entries = []
            if reads_from[rank] == rank:
                for weight, box, primary in plan.state(rank):
                    for name in names[weight]:
                        key = box_key(name, box)
                        windows = reader.stream(name, box, reader.dtype)
                        key, windows = (
                            (key, counted(windows, advance)) if primary else (REPLICA + key, windows)
                        )
                        entries.append(TensorEntry(key, box.shape, reader.dtype, windows))
            for name, box in owned.get(rank, []):
                windows = counted(reader.stream(name, box, reader.dtype), advance)
                entries.append(TensorEntry(box_key(name, box), box.shape, reader.dtype, windows))
            return write_shard(draft / shard_name(rank), entries, manifest.compressed)

        shards = in_threads(write_rank, range(world_size))
        _copy_tokenizer(reader, draft)
        origin = manifest.resharded_from or manifest.checksum
        changes = {"config": config, "resharded_from": origin, "reads_from": reads_from}
        write_manifest(draft, manifest.model_copy(update=changes), shards)
    return out


def _owned_slots(plan: Plan) -> dict[int, list[tuple[str, Box]]]:
    """For each rank, the optimizer state that lies whole there."""
    owned = defaultdict(list)
    for pp_rank in range(plan.mesh.pp):
        for matrix, owner, _ in Ownership(plan, pp_rank).matrices():
            for slot, box in slot_boxes(plan, matrix).items():
                owned[owner].append((state_name(matrix.name, slot), box))
    return owned


def _check_flags(config: Config, world_size: int) -> None:
    """`train` takes a layout as keys, and `reshard` as flags, so the advice is put in those."""
    try:
        check_layout(config, world_size)
    except UserError as error:
        problem, _, layouts = str(error).replace("--nproc", "--to-world-size").partition("\n")
        flags = re.sub(r"parallel\.(\w+)=", r"--\1 ", layouts).replace("_", "-")
        raise UserError(f"{problem}\n{flags}") from None


def _mirrored_ranks(plan: Plan, world_size: int) -> list[int]:
    """For each rank, the first that holds the same boxes. One file serves all of them."""
    first: dict[str, int] = {}
    ranks = []
    for rank in range(world_size):
        state = plan.state(rank)
        twin = first.setdefault(checksum(repr([part[:2] for part in state]).encode()), rank)
        ranks.append(rank if any(part.primary for part in state) else twin)
    return ranks


def average(checkpoints: Sequence[str], out: Path, shares: Sequence[float] = ()) -> list[Path]:
    """The mean of the weights, summed in float64. Step, config and tokenizer are the latest checkpoint's."""
    shares = shares or [1.0] * len(checkpoints)
    readers = [CheckpointReader(_valid_weights(ckpt)).whole() for ckpt in checkpoints]
    latest = max(readers, key=lambda reader: reader.manifest.step)
    for reader in readers:
        _check_alike(reader, latest)
    boxes = _weights(latest)

    def mean(name: str) -> Iterator[np.ndarray]:
        window = WINDOW_BYTES // 8
        for first in range(0, boxes[name].size, window):
            total = np.zeros(min(window, boxes[name].size - first))
            for reader, share in zip(readers, shares, strict=True):
                total += share * reader.read_flat(name, boxes[name], first, np.empty_like(total))
            yield (total / sum(shares)).astype(latest.dtype)

    with (
        new_folder(out) as draft,
        progress_bar("Averaging", sum(box.size for box in boxes.values())) as advance,
    ):
        entries = [
            TensorEntry(box_key(name, box), box.shape, latest.dtype, counted(mean(name), advance))
            for name, box in boxes.items()
        ]
        shard = write_shard(draft / shard_name(0), entries, latest.manifest.compressed)
        _copy_tokenizer(latest, draft)
        changes: dict[str, object] = {
            "config": latest.config.replace({"parallel": {}}),
            "resharded_from": None,
            "reads_from": [],
        }
        write_manifest(draft, latest.manifest.model_copy(update=changes), [shard])
    return [reader.path for reader in readers]


def _valid_weights(ckpt: str) -> Path:
    """Where a run offers a choice, read the weights once ahead to make it."""

    def read_through(path: Path) -> Path:
        reader = CheckpointReader(path).whole()
        for name, box in _weights(reader).items():
            deque(reader.stream(name, box, reader.dtype), maxlen=0)
        return path

    paths = candidates(ckpt)
    return first_valid(paths, read_through) if len(paths) > 1 else paths[0]


def _weights(reader: CheckpointReader) -> dict[str, Box]:
    return {name: Box.whole(shape) for name, shape in reader.shapes.items() if name.startswith("model.")}


def _check_alike(one: CheckpointReader, other: CheckpointReader) -> None:
    models = [reader.config.model for reader in (one, other)]
    for key in differing_traits(*models):
        raise UserError(
            f"{one.path} has model.{key}={value_of(models[0], key)}, and {other.path} has "
            f"{value_of(models[1], key)}. Only checkpoints of one model can be averaged."
        )
    vocabularies = [
        [file.checksum for file in reader.manifest.files if file.name.endswith("/tokenizer.json")]
        for reader in (one, other)
    ]
    if vocabularies[0] != vocabularies[1]:
        raise UserError(f"{one.path} and {other.path} have different tokenizers, so they cannot be averaged.")


def _copy_tokenizer(reader: CheckpointReader, draft: Path) -> None:
    for file in reader.manifest.files:
        (draft / file.name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(reader.path / file.name, draft / file.name)
