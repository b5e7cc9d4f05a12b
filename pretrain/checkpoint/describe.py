"""What `pretrain inspect` reports."""

import hashlib
from pathlib import Path
from typing import Any

from pretrain.arch.model import parameter_count
from pretrain.checkpoint.reader import CheckpointReader, counted, in_threads
from pretrain.console import progress_bar
from pretrain.sharding.boxes import Box


def describe(path: Path, quick: bool) -> dict[str, Any]:
    """Unless `quick`, checks every byte, and gives each tensor a hash that no layout changes."""
    reader = CheckpointReader(path)
    manifest = reader.manifest
    tensors: dict[str, dict[str, Any]] = {
        name: {"shape": list(shape), "dtype": manifest.dtype} for name, shape in reader.shapes.items()
    }
    if manifest.bitmaps:
        for name in manifest.bitmaps.tensors:
            tensors[name]["pruned"] = True
    if not quick:
        for tensor, digest in zip(tensors.values(), _hashes(reader.whole()), strict=True):
            tensor["sha256"] = digest
    return {
        "path": str(reader.path),
        "version": manifest.version,
        "step": manifest.step,
        "world_size": manifest.world_size,
        "parallel": manifest.config.parallel.model_dump(),
        "parameters": parameter_count(manifest.config.model),
        "bytes": sum(file.size for file in manifest.all_files),
        "compressed": manifest.compressed,
        "tensors": tensors,
    }


def _hashes(reader: CheckpointReader) -> list[str]:
    boxes = {name: Box.whole(shape) for name, shape in reader.shapes.items()}
    with progress_bar("Checking", sum(box.size for box in boxes.values())) as advance:

        def sha256(name: str) -> str:
            digest = hashlib.sha256()
            for window in counted(reader.stream(name, boxes[name], reader.dtype), advance):
                digest.update(window.data)
            return digest.hexdigest()

        hashes = in_threads(sha256, boxes)
    reader.check_replicas()
    return hashes
