"""Writes a pruned checkpoint: the matrices as bitmaps, and the other weights as they were."""

from pathlib import Path

import numpy as np

from pretrain.arch.specs import state_name
from pretrain.checkpoint import bitmaps
from pretrain.checkpoint.manifest import (
    BITMAPS,
    Bitmaps,
    Manifest,
    SavedTensor,
    box_key,
    shard_name,
    tokenizer_dir,
    write_manifest,
)
from pretrain.checkpoint.reader import CheckpointReader, Reader
from pretrain.checkpoint.shard import TensorEntry, write_shard
from pretrain.data.corpus import absolute_paths
from pretrain.data.tokenizer.loading import Tokenizer
from pretrain.engine.engine import Engine
from pretrain.sharding.boxes import Box


def write_pruned(draft: Path, engine: Engine, source: Reader, tokenizer: Tokenizer) -> Manifest:
    pruned = [state_name(spec.name) for spec in engine.plan.specs.values() if spec.kind == "matrix"]
    dense = list[TensorEntry]()
    sparse = list[TensorEntry]()
    tensors = {}
    for name, box, data, _ in engine.pieces():
        values = data.cpu().numpy()
        tensors[name] = SavedTensor(shape=box.shape, boxes=" ".join(map(str, (0, *box.start, *box.stop))))
        if name not in pruned:
            dense.append(TensorEntry(box_key(name, box), box.shape, values.dtype, [values.reshape(-1)]))
            continue
        for matrix in bitmaps.matrices_of(box.shape):
            local = values[matrix.within(Box.whole(box.shape))].reshape(box.shape[-2:])
            sparse += bitmaps.entries(box_key(name, matrix), local.astype(np.float32, copy=False))
    # Shorter rows for calibration do not shorten the context that `export` states.
    changes = {"model.hold_zeros": True, "data.seq_len": source.config.data.seq_len}
    earlier = source.manifest if isinstance(source, CheckpointReader) else None
    outline = Manifest(
        step=earlier.step if earlier else 0,
        config=absolute_paths(engine.config).replace(changes),
        progress=earlier.progress if earlier else {},
        inherited=source.inherited,
        dtype="float64" if engine.precision == "fp64" else "float32",
        compressed=True,
    )
    tokenizer_dir(draft).mkdir()
    tokenizer.save(tokenizer_dir(draft))
    shard = write_shard(draft / shard_name(0), dense, outline.compressed)
    stored = Bitmaps(file=write_shard(draft / BITMAPS, sparse, False), tensors=pruned)
    return write_manifest(draft, outline, [shard], tensors, stored)
