"""What each tensor starts from and learns at, and how that follows the model's size.

With `model.base_dim`, the base is this model with every hidden width divided by m = dim / base_dim, and with
heads of the same size. Weights and updates keep a spectral norm of √(out / in) (arXiv 2310.17813), and depth
follows CompleteP (arXiv 2505.01618).
"""

from typing import NamedTuple

from pretrain.arch.method import methods_in
from pretrain.arch.model import model_specs
from pretrain.arch.specs import TensorSpec, matrix_shape
from pretrain.config import Config
from pretrain.config.model import ModelConfig

HIDDEN = ("dim", "heads", "kv_heads", "mlp", "out", "latent")  # the axes that grow with the width


class Settings(NamedTuple):
    lr_scale: float  # multiplies the schedule's rate
    weight_decay: float
    eps: float


def _reads_the_width(spec: TensorSpec) -> bool:
    """Whether each output is a sum over a hidden axis. The head has a multiplier instead."""
    is_router = spec.kind == "router" and spec.axes[0] == "choice"
    return (spec.kind in ("matrix", "gate") or is_router) and spec.axes[-1] in HIDDEN


def _table_factor(spec: TensorSpec, model: ModelConfig) -> float:
    """Undoes the growth of `scale_embedding`'s √dim."""
    return model.width_ratio**-0.5 if spec.name == "embedding" and model.scale_embedding else 1.0


def initial_std(spec: TensorSpec, model: ModelConfig) -> float:
    if model.zero_outputs and (spec.kind == "head" or spec.writes_the_stream):
        return 0.0
    return model.init_std * (
        model.width_ratio**-0.5 if _reads_the_width(spec) else _table_factor(spec, model)
    )


def _width_factor(spec: TensorSpec, config: Config) -> float:
    ratio = config.model.width_ratio
    if spec.kind != "matrix":
        return 1 / ratio if _reads_the_width(spec) else _table_factor(spec, config.model)
    rows, columns = matrix_shape(spec, config)
    is_one_head = config.optim.split_heads and spec.axes[0] in ("heads", "kv_heads")
    base_rows = rows / ratio if spec.axes[-2] in HIDDEN and not is_one_head else rows
    base_columns = columns / ratio if _reads_the_width(spec) else columns
    return _update_gain(spec, config, base_rows, base_columns) / _update_gain(spec, config, rows, columns)


def _update_gain(spec: TensorSpec, config: Config, rows: float, columns: float) -> float:
    for method in methods_in(config):
        if gain := method.update_gain(rows, columns):
            return gain
    return spec.rule_spec(config).gain(rows, columns)


def batch_ratio(config: Config) -> float:
    base = config.optim.transfer.base_batch
    return config.train.global_batch * config.data.seq_len / base if base else 1.0


def settings_of(spec: TensorSpec, config: Config) -> Settings:
    """The decay makes up for the rate, so that a weight forgets as much for each token as in the base."""
    model = config.model
    optim = config.optim
    lr_scale = spec.lr_scale
    decay = 0.0 if spec.is_vector else optim.weight_decay
    for group in optim.groups.containing(spec.name, spec.kind):
        lr_scale = lr_scale * group.lr_scale
        decay = decay if group.weight_decay is None else group.weight_decay
    factor = _width_factor(spec, config)
    eps = optim.eps / model.width_ratio
    if model.base_layers and spec.is_in_block:
        factor *= (model.layers / model.base_layers) ** (model.depth_exponent - 1)
        eps *= model.transfer_branch_scale
    decay *= batch_ratio(config) ** (1 - optim.transfer.batch_exponent)
    return Settings(lr_scale * factor, decay / factor, eps)


def describe_groups(config: Config, peak: float) -> str:
    """For the log: the tensors that start and learn alike, with their values."""
    model = config.model
    groups: dict[str, dict[str, None]] = {}
    for spec in model_specs(model).values():
        if spec.kind == "balance" or spec.frozen:
            continue
        settings = settings_of(spec, config)
        rule = spec.rule(config)
        values = f"{rule}, rate {peak * settings.lr_scale:.3g}, decay {settings.weight_decay:.3g}"
        values += f", eps {settings.eps:.3g}" if rule == "adamw" else ""
        is_normal = not (spec.is_vector or callable(spec.initial))
        values += f", initial std {initial_std(spec, model):.3g}" if is_normal else ""
        name = spec.name.split(".", 2)[-1] if spec.kind == "matrix" else spec.kind
        groups.setdefault(values, {})[name] = None
    title = (
        f"Transfer: {model.width_ratio:.3g} times the base's width, logits × {model.logit_scale:.3g}, "
        f"branches × {model.branch_scale:.3g}, peak rate {peak:.3g}"
    )
    return "\n".join([title, *(f"  {', '.join(names)}: {values}" for values, names in groups.items())])
