"""What GPT-2 and GPT-NeoX share: LayerNorm, biases, and a feed-forward layer with no gate."""

from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families.base import Family, Fields
from pretrain.errors import UserError

_ACTIVATIONS = {
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
    "gelu": "gelu_exact",
    "relu2": "relu2",
}


def with_biases(modules: dict[str, str], prefix: str = "") -> dict[str, str]:
    """Tensors' names, from those of their modules."""
    ends = {"": "weight", "_bias": "bias"}
    return {ours + end: f"{prefix}{theirs}.{ends[end]}" for ours, theirs in modules.items() for end in ends}


def read_activation(fields: Fields, key: str) -> str:
    if fields[key] not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise UserError(f"{key}={fields[key]!s:.80} has no counterpart here. Only {known} are supported.")
    return _ACTIVATIONS[fields[key]]


def write_activation(model: ModelConfig) -> str:
    return next((theirs for theirs, ours in _ACTIVATIONS.items() if ours == model.activation), "gelu_new")


class Classic(Family):
    def suits(self, model: ModelConfig) -> bool:
        return model.norm == "layer" and model.dim % (2 * model.heads) == 0
