"""Filling a live model's pieces from stored tensors of any layout. All ranks succeed or fail together."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from pretrain.arch.model import model_specs
from pretrain.checkpoint.catalog import first_to_resume, first_valid, newest_first, set_aside
from pretrain.checkpoint.manifest import Manifest, read_manifest
from pretrain.checkpoint.reader import CheckpointReader, Reader, in_threads
from pretrain.comm.world import World
from pretrain.console import log
from pretrain.engine.pieces import Piece
from pretrain.errors import UserError
from pretrain.sharding.boxes import Box

T = TypeVar("T")


def load(path: Path, pieces: Sequence[Piece], world: World) -> Manifest:
    """The pieces hold all of the model's weights, and as much optimizer state as is wanted."""
    reader = world.host.agree(lambda: CheckpointReader(Path(path), world.rank))
    assigned = sum(piece.box.size for piece in pieces if piece.primary and piece.name.startswith("model."))
    wanted = sum(world.host.gather_json(assigned))
    saved = sum(Box.whole(shape).size for name, shape in reader.shapes.items() if name.startswith("model."))
    if wanted != saved:
        raise UserError(
            f"{path} holds a model of {saved:,} weights, and this one has {wanted:,}. "
            "Give the checkpoint's model keys, or start from its weights with model.init_from."
        )
    world.host.agree(lambda: reader.manifest.check_files(reader.path, world.rank, world.size))
    thawed = _frozen_slots(reader.manifest, pieces)
    world.host.agree(lambda: fill_pieces(reader, [piece for piece in pieces if piece.name not in thawed]))
    for piece in pieces:
        if piece.name in thawed:
            piece.data.zero_()
    return reader.manifest


def frozen_in(manifest: Manifest) -> list[str]:
    """The tensors that were frozen when it was saved, and so have no optimizer state there."""
    return [name for name, spec in model_specs(manifest.config.model).items() if spec.frozen]


def _frozen_slots(manifest: Manifest, pieces: Sequence[Piece]) -> set[str]:
    """The optimizer state of weights that were frozen when it was saved. That starts from zero."""
    frozen = {f"optimizer.{name}" for name in frozen_in(manifest)}
    return {piece.name for piece in pieces if piece.name.rpartition(".")[0] in frozen}


def load_newest(run_dir: Path | str, pieces: Sequence[Piece], world: World) -> Manifest | None:
    """Load a run's own newest valid checkpoint, and set the damaged ones after it aside."""
    paths = agreed_paths(world, lambda: newest_first(run_dir))
    if not paths:
        return None

    def load_step(path: Path) -> Manifest:
        copies = agreed_paths(world, lambda: _resharded_copies(path, world.size))
        return first_valid([*copies, path], lambda copy: load(copy, pieces, world))

    loaded, manifest = first_to_resume(paths, load_step)

    def set_damaged_aside() -> None:
        if world.rank == 0:
            for path in paths[: paths.index(loaded)]:
                log.warning("Set the damaged checkpoint aside as %s.", set_aside(path, "damaged"))

    world.host.agree(set_damaged_aside)
    return manifest


def _resharded_copies(path: Path, world_size: int) -> list[Path]:
    """What `pretrain reshard` wrote beside this very checkpoint for this many ranks."""
    name = f"{path.name}-ranks{world_size}"
    copies = [*path.parent.glob(name), *sorted(path.parent.glob(f"{name}-*"))]
    try:
        return [copy for copy in copies if read_manifest(copy).resharded_from == read_manifest(path).checksum]
    except UserError:
        return []


def _readable_into(data: torch.Tensor) -> torch.Tensor:
    """The tensor itself if numpy can write to it, which has no bf16."""
    dtype = torch.promote_types(data.dtype, torch.float32)
    return data if data.is_cpu and data.dtype == dtype else torch.empty_like(data, dtype=dtype, device="cpu")


def fill_pieces(reader: Reader, pieces: Sequence[Piece]) -> None:
    by_name = defaultdict(list)
    for piece in (piece for piece in pieces if piece.box.size):
        if piece.name not in reader.shapes:
            hint = " Add checkpoint.reset=[optimizer]." if piece.name.startswith("optimizer.") else ""
            raise UserError(f"{reader.path} has no {piece.name}.{hint}")
        shape = reader.shapes[piece.name]
        if len(shape) != len(piece.box.stop) or piece.box.intersect(Box.whole(shape)) != piece.box:
            raise UserError(f"{piece.name} has shape {list(shape)} in {reader.path}, unlike in this model.")
        by_name[piece.name].append(piece)

    def fill(local: list[Piece]) -> None:
        live = [piece.data.detach() for piece in local]
        hosts = list(map(_readable_into, live))
        reader.fill(
            local[0].name, [(piece.box, host.numpy()) for piece, host in zip(local, hosts, strict=True)]
        )
        for data, host in zip(live, hosts, strict=True):
            data.copy_(host)  # does nothing where they are one tensor

    in_threads(fill, by_name.values(), torch.get_num_threads())


def from_leader(world: World, find: Callable[[], T]) -> T:
    """Rank 0's result or failure, on every rank. It travels as JSON."""
    saved = world.host.agree(lambda: find() if world.rank == 0 else None)
    return world.host.broadcast_json(saved)


def agreed_paths(world: World, find: Callable[[], list[Path]]) -> list[Path]:
    """Rank 0's view, since a live run's folder changes while the ranks look at it."""
    return [Path(path) for path in from_leader(world, lambda: list(map(str, find())))]
