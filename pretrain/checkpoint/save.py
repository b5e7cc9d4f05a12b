"""Saving in the background: a snapshot, a file from each rank, the manifest, and one rename."""

import copy
import json
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from pretrain.checkpoint.catalog import checkpoint_dir, draft_of, remove_drafts
from pretrain.checkpoint.damage import checksum
from pretrain.checkpoint.manifest import (
    Manifest,
    SavedTensor,
    box_key,
    read_complete,
    shard_name,
    tokenizer_dir,
    write_manifest,
)
from pretrain.checkpoint.retention import apply_retention
from pretrain.checkpoint.shard import CHUNK_BYTES, FileRecord, TensorEntry, write_shard
from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.config.changes import changes
from pretrain.data.tokenizer.loading import Tokenizer
from pretrain.engine.pieces import Piece
from pretrain.errors import DirectoryLost, Failure
from pretrain.files import publish, sync

T = TypeVar("T")
BLOCK_BYTES = 2**28  # torch rounds each pinned allocation up to a power of two


def _host_buffer(size: int, like: torch.Tensor) -> torch.Tensor:
    if like.is_cuda:
        with torch.cuda.device(like.device):  # or a new thread would open the first GPU
            return torch.empty(size, dtype=like.dtype, device="cpu", pin_memory=True)
    # numpy asks for huge pages, which spares the first copy most of its page faults.
    return torch.from_numpy(np.empty(size * like.itemsize, np.uint8)).view(like.dtype)


def _host_windows(sizes: list[int], like: torch.Tensor) -> list[list[torch.Tensor]]:
    """Room for pieces of these sizes, in blocks. Between two blocks a piece is cut at a chunk's edge."""
    chunk = CHUNK_BYTES // like.itemsize
    left = sum(sizes)
    free = torch.empty(0, device="cpu")
    windows: list[list[torch.Tensor]] = [[] for _ in sizes]
    for window, size in zip(windows, sizes, strict=True):
        while size:
            if len(free) < min(size, chunk):
                free = _host_buffer(min(left, BLOCK_BYTES // like.itemsize), like)
            length = size if size <= len(free) else len(free) // chunk * chunk
            window.append(free[:length])
            free = free[length:]
            size = size - length
            left = left - length
    return windows


def _typical(pieces: Sequence[Piece]) -> torch.Tensor:
    """A piece that lies where most of the state does. A copy of offloaded state need not be pinned."""
    on_gpu = [piece.data for piece in pieces if piece.data.is_cuda]
    on_host = [piece.data for piece in pieces if not piece.data.is_cuda]
    return max(on_gpu, on_host, key=lambda tensors: sum(tensor.numel() for tensor in tensors))[0]


class Saver:
    """All ranks make the same calls. The host keeps one copy of this rank's state between saves."""

    def __init__(
        self,
        world: World,
        run_dir: Path | str,
        config: Config,
        tokenizer: Tokenizer,
        check: Callable[[], None] = lambda: None,
        on_saved: Callable[[int], None] = lambda step: None,
        spikes: Callable[[], Collection[int]] = tuple,
        inherited: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        """On the leader, `check` raises DirectoryLost if `run_dir` is no longer this job's."""
        self._check = check
        self._on_saved = on_saved
        self._spikes = spikes
        self.run_dir = Path(run_dir)
        self.config = config
        self.tokenizer = tokenizer
        self.group = world.side_group()
        self.is_leader = world.rank == 0
        self.inherited = self.group.agree(lambda: inherited() if self.is_leader else {})
        self.failure: BaseException | None = None  # set as soon as a save has failed; `wait` raises it
        self._snapshot: list[list[torch.Tensor]] = []  # each piece's windows
        self._placed: dict[str, dict[str, SavedTensor]] = {}  # the last save's boxes, by a checksum of them
        self._thread: threading.Thread | None = None

    def save(self, step: int, pieces: Sequence[Piece], progress: dict[str, Any]) -> None:
        """Returns once the pieces are copied. A step that has this very checkpoint keeps it."""
        self.wait()
        outline = Manifest(
            step=step,
            config=self.config,
            progress=copy.deepcopy(progress),
            inherited=self.inherited,
            dtype="float64" if self.config.train.precision == "fp64" else "float32",
            compressed=self.config.checkpoint.compress,
        )
        entries = self._take_snapshot(pieces)
        self._thread = threading.Thread(target=self._write, args=(outline, entries), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        failure = self.failure
        self.failure = None
        self._thread = None
        if failure:
            raise failure

    def close(self) -> None:
        self.wait()
        self._snapshot = []

    def reserve(self, pieces: Sequence[Piece]) -> None:
        """Make the host's buffers, ahead of the first save."""
        sizes = [piece.box.size for piece in pieces if piece.primary and piece.box.size]
        if sizes != [sum(map(len, windows)) for windows in self._snapshot]:
            self._snapshot = []  # first, or torch would keep both sets of pinned blocks for good
            self._snapshot = _host_windows(sizes, _typical(pieces)) if sizes else []

    def _take_snapshot(self, pieces: Sequence[Piece]) -> list[TensorEntry]:
        self.reserve(pieces)
        entries = []
        primary = (piece for piece in pieces if piece.primary and piece.box.size)
        for (name, box, data, _), windows in zip(primary, self._snapshot, strict=True):
            parts = data.detach().reshape(-1).split([len(window) for window in windows])
            flats = [window.copy_(part).numpy() for window, part in zip(windows, parts, strict=True)]
            entries.append(TensorEntry(box_key(name, box), box.shape, flats[0].dtype, flats))
        return entries

    def _write(self, outline: Manifest, entries: list[TensorEntry]) -> None:
        target = checkpoint_dir(self.run_dir, outline.step)
        draft = draft_of(target)

        def together(work: Callable[[], T], everyone: bool = False) -> T | None:
            """No rank continues until all have succeeded, and none is left waiting for one that failed."""

            def told() -> T | None:
                try:
                    return work() if everyone or self.is_leader else None
                except DirectoryLost:
                    raise
                except Exception as error:
                    cause = str(getattr(error, "strerror", None) or error).rstrip(".")
                    raise Failure(
                        f"Cannot save {target}: {cause}. Earlier checkpoints are intact."
                    ) from error

            return self.group.agree(told)

        def begin() -> bool:
            self._check()
            remove_drafts(self.run_dir)
            if target.exists():
                there = read_complete(target)
                progress = json.loads(json.dumps(outline.progress))
                if there.progress != progress or changes(there.config, outline.config):
                    raise Failure(
                        "another job's checkpoint lies there. Move it away, or choose another run.dir"
                    )
                return False
            tokenizer_dir(draft).mkdir(parents=True)
            sync(self.run_dir)
            self.tokenizer.save(tokenizer_dir(draft))
            return True

        def write_own() -> dict[str, Any]:
            draft.mkdir(exist_ok=True)  # a network file system may still remember that it was absent
            shard = write_shard(draft / shard_name(self.group.rank), entries, outline.compressed)
            return {
                "shard": shard.model_dump(),
                "keys": checksum(" ".join(entry.key for entry in entries).encode()),
            }

        def finish(reports: list[dict[str, Any]]) -> None:
            shards = [FileRecord(**report["shard"]) for report in reports]
            keys = "".join(report["keys"] for report in reports)
            self._placed = {keys: write_manifest(draft, outline, shards, self._placed.get(keys)).tensors}
            self._check()
            publish(draft, target)

        def tidy_up() -> None:
            """Apart from `finish`, which cannot be retried once the draft has been renamed."""
            self._on_saved(outline.step)
            apply_retention(self.run_dir, self.config, outline.step, self._spikes())

        try:
            if self.group.broadcast_json(together(begin)):
                reports = self.group.gather_json(together(write_own, everyone=True), to_all=False)
                together(lambda: finish(reports))
                together(tidy_up)
        except BaseException as failure:
            self.failure = failure
            if self.is_leader:
                with suppress(DirectoryLost, OSError):
                    self._check()
                    remove_drafts(self.run_dir)
