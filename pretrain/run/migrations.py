"""Fills in what the first release left out of its checkpoints' progress and history."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pretrain.checkpoint.manifest import Manifest
from pretrain.config import Config
from pretrain.data.length import flops_per_token
from pretrain.run.epochs import shuffles_of

if TYPE_CHECKING:
    from pretrain.data.corpus import Corpus


def progress_in(manifest: Manifest) -> dict[str, Any]:
    """It counted no FLOPs, and had only one sequence length."""
    progress = dict(manifest.progress)
    if progress.get("tokens") and "flops" not in progress:
        progress["flops"] = progress["tokens"] * flops_per_token(manifest.config)(
            manifest.config.data.seq_len
        )
    return progress


def unrecorded_shuffles(config: Config, files: Mapping[str, str], corpus: "Corpus") -> dict[str, Any]:
    """Its segments had only the files' hashes, which tell whether a source's files are wholly others."""
    known = set(files.values())
    shuffles = shuffles_of(config, corpus)
    for name, stream in corpus.training.items():
        if known and not any(file.content_hash in known for file in stream.files):
            shuffles[name]["content"] = "other"
    return shuffles
