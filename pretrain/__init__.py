"""Pretrain decoder-only language models with sharded Muon. docs/python.md describes these names.

Each is imported when it is first used, so `import pretrain` is quick and needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pretrain.registry import (
    ACTIVATIONS,
    ATTENTIONS,
    BLOCKS,
    CALLBACKS,
    FEED_FORWARDS,
    LOSSES,
    OPTIONS,
    READERS,
    RULES,
    SCHEDULES,
    TRANSFORMS,
)

if TYPE_CHECKING:
    from pretrain.api.configs import load_config
    from pretrain.api.models import load_model
    from pretrain.api.runs import RunRecord, read_run
    from pretrain.api.training import fit
    from pretrain.arch.attention import AttentionSpec
    from pretrain.arch.block import BlockSpec
    from pretrain.arch.feed_forward import FeedForwardSpec
    from pretrain.arch.layer import RankSizes, Statistic
    from pretrain.arch.mixer import MixerSpec
    from pretrain.arch.rules import RuleSpec
    from pretrain.arch.specs import TensorSpec, tensor
    from pretrain.config import Config
    from pretrain.config.options import ModelOptions, Options
    from pretrain.data.tokenizer.vocabulary import Tokenizer
    from pretrain.errors import Failure, UserError
    from pretrain.model.attention import Attention
    from pretrain.model.block import Block
    from pretrain.model.inputs import Inputs
    from pretrain.model.mlp import FeedForward
    from pretrain.model.parts import Parts
    from pretrain.model.plain_hooks import add_loss, add_statistic
    from pretrain.model.residual import Residual
    from pretrain.optim.rules.base import Rates, UpdateRule
    from pretrain.train.callbacks import Callback

    __version__: str

register_activation = ACTIVATIONS.register
register_attention = ATTENTIONS.register
register_block = BLOCKS.register
register_callback = CALLBACKS.register
register_config = OPTIONS.register
register_feed_forward = FEED_FORWARDS.register
register_loss = LOSSES.register
register_reader = READERS.register
register_rule = RULES.register
register_schedule = SCHEDULES.register
register_transform = TRANSFORMS.register

_HOMES = {
    "api.configs": ["load_config"],
    "api.models": ["load_model"],
    "api.runs": ["RunRecord", "read_run"],
    "api.training": ["fit"],
    "arch.attention": ["AttentionSpec"],
    "arch.block": ["BlockSpec"],
    "arch.feed_forward": ["FeedForwardSpec"],
    "arch.layer": ["RankSizes", "Statistic"],
    "arch.mixer": ["MixerSpec"],
    "arch.rules": ["RuleSpec"],
    "arch.specs": ["TensorSpec", "tensor"],
    "config": ["Config"],
    "config.options": ["ModelOptions", "Options"],
    "data.tokenizer.vocabulary": ["Tokenizer"],
    "errors": ["Failure", "UserError"],
    "model.attention": ["Attention"],
    "model.block": ["Block"],
    "model.inputs": ["Inputs"],
    "model.mlp": ["FeedForward"],
    "model.parts": ["Parts"],
    "model.plain_hooks": ["add_loss", "add_statistic"],
    "model.residual": ["Residual"],
    "optim.rules.base": ["Rates", "UpdateRule"],
    "train.callbacks": ["Callback"],
}

__all__ = [
    "Attention",
    "AttentionSpec",
    "Block",
    "BlockSpec",
    "Callback",
    "Config",
    "Failure",
    "FeedForward",
    "FeedForwardSpec",
    "Inputs",
    "MixerSpec",
    "ModelOptions",
    "Options",
    "Parts",
    "RankSizes",
    "Rates",
    "Residual",
    "RuleSpec",
    "RunRecord",
    "Statistic",
    "TensorSpec",
    "Tokenizer",
    "UpdateRule",
    "UserError",
    "__version__",
    "add_loss",
    "add_statistic",
    "fit",
    "load_config",
    "load_model",
    "read_run",
    "register_activation",
    "register_attention",
    "register_block",
    "register_callback",
    "register_config",
    "register_feed_forward",
    "register_loss",
    "register_reader",
    "register_rule",
    "register_schedule",
    "register_transform",
    "tensor",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("pretrain")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"pretrain.{home}"), name)
    raise AttributeError(f"module 'pretrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
