"""The configs that the coordinate check compares: the user's model at other widths, or depths."""

from typing import Any

from pretrain.arch.method import method_changes
from pretrain.config import Config
from pretrain.config.model import ModelConfig, nearest_divisor
from pretrain.errors import UserError

ROWS = 2
LENGTH = 16  # of the one batch. With fewer tokens than features, a layer behaves as a wide one does


def at_width(model: ModelConfig, dim: int) -> dict[str, Any]:
    """The keys of the same model at another width, with heads of the same size."""
    heads, left_over = divmod(model.heads * dim, model.dim)
    if left_over:
        unit = model.dim // model.heads if model.dim % model.heads == 0 else model.dim
        raise UserError(
            f"A width of {dim} would have {model.heads * dim / model.dim:.3g} heads of {model.head_size}. "
            f"Use multiples of {unit}, such as --widths {2 * unit},{4 * unit},{8 * unit}."
        )

    def scaled(size: int | None) -> int | None:
        return size and max(1, round(size * dim / model.dim))

    latents = {f"model.mla.{key}": scaled(getattr(model.mla, key)) for key in ("kv_rank", "query_rank")}
    recurrent = {
        f"model.{kind}.{key}": scaled(getattr(getattr(model, kind), key))
        for kind, key in (("gdn", "heads"), ("gdn", "key_heads"), ("kda", "heads"), ("mamba2", "heads"))
    }
    for kind, key in ("gdn", "key_heads"), ("mamba2", "groups"):  # they must still divide the heads
        if count := recurrent.get(f"model.{kind}.{key}", model.mamba2.groups):
            recurrent[f"model.{kind}.{key}"] = nearest_divisor(
                scaled(model.mixer_keys(kind).heads) or 1, count
            )
    return {
        **recurrent,
        "model.dim": dim,
        "model.heads": heads,
        "model.kv_heads": nearest_divisor(heads, scaled(model.key_heads) or 1),
        "model.head_dim": model.head_size,
        "model.ffn_dim": scaled(model.ffn_dim),
        "model.moe.ffn_dim": scaled(model.moe.ffn_dim),
        "model.moe.shared_ffn_dim": scaled(model.moe.shared_ffn_dim),
        "model.moe.latent_dim": scaled(model.moe.latent_dim),
        **(latents if model.attention != "gqa" else {}),
    }


def sized(config: Config, axis: str, size: int) -> Config:
    """In one process and in fp32, at a constant rate and with no decay. `axis` is `width` or `depth`."""
    model = config.model
    undecayed = config.optim.groups.model_dump()
    changes: dict[str, Any] = {
        **method_changes(model, lambda method: method.after_training()),
        "model.init_from": None,
        "train.distill": {},
        "parallel": {},
        "data.seq_len": min(LENGTH, config.data.seq_len),
        "data.stages": [],
        "train": {"steps": 1, "global_batch": ROWS, "micro_batch": ROWS, "precision": "fp32", "graph": False},
        "train.kernels": config.train.kernels,
        "train.z_loss": config.train.z_loss,
        "optim.transfer": {},
        "optim.momentum_end": None,
        "optim.weight_decay": 0.0,
        **{f"optim.groups.{group}.weight_decay": None for group in undecayed},
    }
    return config.replace(changes | (at_width(model, size) if axis == "width" else {"model.layers": size}))
