"""A config small enough to train in seconds, with everything that makes the original awkward to split."""

import math
from typing import Any

from pretrain.arch.fp8 import suits_fp8
from pretrain.arch.layer import smaller
from pretrain.arch.method import method_changes
from pretrain.arch.model import plain_layers, unit_specs
from pretrain.arch.teacher import with_changed_teacher
from pretrain.arch.traits import value_of
from pretrain.config import Config
from pretrain.config.recurrent import RECURRENT_KINDS
from pretrain.config.section import as_list
from pretrain.data.length import global_batch
from pretrain.sharding.mesh import Mesh
from pretrain.sharding.pipeline import stage_count
from pretrain.sharding.sequence import micro_batch_rows, padded_length

STEPS = 5
_LINKED_WIDTHS = (
    "model.dim",
    "model.base_dim",
    "model.head_dim",
    "model.rope_dim",
    "model.mla.",
    "model.gdn.",
    "model.kda.",
    "model.mamba2.",
    "model.ffn_dim",
)


def shrink(config: Config, world_size: int) -> Config:
    """Head counts, ties, flags and every remainder stay. Widths, depth, lengths and the batch shrink."""
    config = with_changed_teacher(config, lambda teacher: shrink(teacher, world_size))
    model = config.model
    mesh = Mesh.of(config, world_size)
    seq_len = smaller(config.data.seq_len, 32, padded_length(1, config, mesh))
    windows = model.window if isinstance(model.window, list) else [model.window]
    pattern = max(len(windows), model.nope_every, model.moe.every, model.value_embeddings_every, 2)
    by_layer = (model.attention, model.feed_forward, model.norm_placement)
    pattern = max(pattern, *(len(as_list(kinds)) for kinds in by_layer))
    period = max(model.moe.every, len(as_list(model.feed_forward)))
    dense = min(model.moe.dense_layers, period) if model.moe.experts else 0
    layers = smaller(model.layers, dense + pattern, stage_count(config))
    changes: dict[str, Any] = {
        "model.init_from": None,
        "model.layers": layers,
        "model.base_layers": model.base_layers and model.base_layers * layers / model.layers,
        "optim.transfer": {},  # the run shrinks, and its rate must not grow for that
        "model.moe.dense_layers": dense,
        "model.window": [
            size and max(2, math.ceil(size * seq_len / config.data.seq_len)) for size in windows
        ],
        "model.dropout_start": min(model.dropout_start, 3),
        "train.objective.until": min(config.train.objective.until or STEPS, STEPS),
        "data.seq_len": seq_len,
        "data.stages": [],
        "train.steps": STEPS,
        "train.tokens": None,
        "train.tokens_per_parameter": None,
        "train.flops": None,
        "schedule.warmup": 0,
        # AdamW divides a gradient that is all rounding, such as a key bias's without RoPE, by this alone.
        "optim.eps": max(config.optim.eps, 1e-5),
    }
    for unit in unit_specs(model):
        changes |= unit.shrunk(mesh.tp, mesh.ep)
    changes |= method_changes(model, lambda method: method.shrunk())
    if config.train.precision == "fp8":
        changes |= _as_fit_for_fp8(config, changes)
    changes |= _smaller_batch(config, mesh)
    small = config.replace(changes)
    if all(layer.runs(seq_len) for layer in plain_layers(small.model)):
        return small
    # A plugin's plain module may need its real widths and length, and has no description that says so.
    kept = ("model.", "data.seq_len")
    safe = ("init_from", "layers", "base_layers", "moe.dense_layers", "vocab_size", "dropout_start")
    return config.replace(
        {
            key: changes[key]
            for key in changes
            if key.removeprefix("model.") in safe or not key.startswith(kept)
        }
    )


def _as_fit_for_fp8(config: Config, small: dict[str, Any]) -> dict[str, int]:
    """The least widths at which the same matrices are in fp8 as in the original."""
    model = config.model
    tp = config.parallel.tp

    def width(key: str, original: int, counts: tuple[int, ...], step: int) -> int:
        def fit(size: int) -> list[bool]:
            return [suits_fp8(count * size) for count in counts]

        sizes = range(small.get(key, original), original + 1)
        return next(size for size in sizes if fit(size) == fit(original) and (original - size) % step == 0)

    if model.attention_kinds & {"mla", *RECURRENT_KINDS}:  # too many of their widths bear on one another
        return {
            key: value_of(model, key.removeprefix("model."))
            for key in small
            if key.startswith(_LINKED_WIDTHS)
        }
    return {
        "model.dim": width("model.dim", model.dim, (1,), 1),
        "model.head_dim": width("model.head_dim", model.head_size, (model.heads, model.key_heads), 2),
        "model.ffn_dim": width("model.ffn_dim", model.ffn_dim, (1,), tp),
    }


def _smaller_batch(config: Config, mesh: Mesh) -> dict[str, int]:
    rows = global_batch(config, 1)
    micro_batch = config.train.micro_batch_size
    per_rank, left_over = divmod(rows, mesh.dp)
    count = smaller(len(micro_batch_rows(rows, micro_batch, mesh.dp, 0)), 2, mesh.pp)
    small_micro_batch = min(micro_batch, 2)
    small_each = min(per_rank, count * small_micro_batch - (per_rank % micro_batch > 0))
    return {"train.global_batch": small_each * mesh.dp + left_over, "train.micro_batch": small_micro_batch}
