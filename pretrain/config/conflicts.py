"""Keys that cannot work together. Each pair is refused by name, and never approximated."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pretrain.registry import METHODS

if TYPE_CHECKING:
    from pretrain.config.schema import Config


def needs_muon(config: "Config", key: str) -> Iterator[str]:
    if config.optim.name != "muon":
        yield f"{key} changes Muon's update, and optim={config.optim.name} has none. Use optim=muon."


def needs_one_length(config: "Config", key: str, off: str) -> Iterator[str]:
    if len(config.data.seq_lens) > 1:
        yield (
            f"{key} is fitted to data.seq_len, which data.stages changes. Use {key}={off}, or for "
            "another length, branch from a checkpoint with another data.seq_len."
        )


def conflicts(config: "Config") -> Iterator[str]:
    model = config.model
    objective = config.train.objective
    lengths = config.data.seq_lens
    if config.optim.split_heads:
        yield from needs_muon(config, "optim.split_heads")
    if model.block != "pre_norm" and (model.parallel_block or model.norm_placement != "pre"):
        yield (
            f"model.block={model.block} arranges its own layers. "
            "Use model.norm_placement=pre model.parallel_block=false."
        )
    if model.block != "pre_norm" and model.branch_conv:
        yield f"model.block={model.block} adds its own branches. Use model.branch_conv=0."
    if 0 < model.learned_positions < config.data.seq_len:
        yield (
            f"data.seq_len={config.data.seq_len} is more than model.learned_positions="
            f"{model.learned_positions}. Use data.seq_len={model.learned_positions} or less."
        )
    if config.data.seq_len <= model.learned_positions < max(lengths):
        yield (
            f"data.stages has a seq_len of {max(lengths)}, more than model.learned_positions="
            f"{model.learned_positions}. Use model.learned_positions={max(lengths)}."
        )
    if model.moe.experts and model.moe.capacity:
        yield from needs_one_length(config, "model.moe.capacity", off="null")
    for name in METHODS:
        method = METHODS[name](model)
        if method.is_on_in(config):
            yield from method.conflicts(config)
    if objective.name == "ul2" and min(lengths) < 8:
        yield "train.objective.name=ul2 needs room for spans. Use data.seq_len=8 or more, in stages too."
    if objective.name != "next_token" and (model.vocab_size or 64) < objective.extra_ids + 5:
        yield f"train.objective.name={objective.name} needs more ids. Use model.vocab_size=64 or more."
