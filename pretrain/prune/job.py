"""The whole of `pretrain prune`: score, calibrate, prune, score again, and store."""

from pathlib import Path
from typing import Any

from pretrain.checkpoint.catalog import new_folder
from pretrain.checkpoint.reader import Reader
from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.console import progress_bar
from pretrain.evaluate.loss import evaluate
from pretrain.evaluate.saved import fitting_tokenizer, loaded_engine
from pretrain.prune.layers import prune_layers
from pretrain.prune.methods import CALIBRATED, Sparsity
from pretrain.prune.samples import calibration_batches, open_samples
from pretrain.prune.store import write_pruned


def prune(
    config: Config, source: Reader, method: str, sparsity: Sparsity, tokens: int, out: Path
) -> dict[str, Any]:
    """`config` starts from `source`, and `tokens` is the most to calibrate on."""
    with new_folder(out) as draft:
        tokenizer = fitting_tokenizer(config)
        corpus = open_samples(config, tokenizer, method in CALIBRATED)
        # Pruning edits the master weights on the device.
        engine = loaded_engine(config.derive({"parallel.offload": "none"}), World.alone())

        def score() -> dict[str, Any]:
            with progress_bar("Scoring", config.eval.tokens) as advance:
                return evaluate(engine, corpus, tokenizer, config, advance)

        before = score()
        batches = list(calibration_batches(engine, corpus, tokens)) if method in CALIBRATED else []
        prune_layers(engine, method, sparsity, batches)
        after = score()
        manifest = write_pruned(draft, engine, source, tokenizer)
    assert manifest.bitmaps
    matrices = [piece.data for piece in engine.pieces() if piece.name in manifest.bitmaps.tensors]
    weights = sum(matrix.numel() for matrix in matrices)
    return {
        "path": str(out),
        "sparsity": 1 - sum(int(matrix.count_nonzero()) for matrix in matrices) / weights,
        "loss_before": before.get("loss"),
        "loss_after": after.get("loss"),
        "calibration_tokens": sum(inputs.tokens.numel() for inputs in batches),
        "validation_tokens": before.get("tokens", 0),
        "bytes": manifest.bitmaps.file.size,
        "dense_bytes": 2 * weights,
        "total_bytes": sum(file.size for file in manifest.all_files),
    }
