"""Which matrices are gathered in fp8. They get buckets of their own."""

from collections import defaultdict
from typing import TYPE_CHECKING

from pretrain.arch.fp8 import MULTIPLE, fp8_specs
from pretrain.arch.specs import SPLIT_BY, TensorSpec
from pretrain.config import Config
from pretrain.registry import choices_of

if TYPE_CHECKING:
    from pretrain.sharding.plan import Plan


def gathered_in_fp8(plan: "Plan") -> set[str]:
    """Those whose fp8 matmul can run on the gathered bytes as they lie: no padding, and no joining."""
    if not _only_fp8_linears_read_them(plan.config):
        return set()
    by_matmul = defaultdict(list)
    for spec in fp8_specs(plan.config).values():
        if spec.name in plan.specs:
            by_matmul[spec.joined or spec.name].append(spec)
    return {
        spec.name
        for specs in by_matmul.values()
        if len({plan.split(spec) for spec in specs}) == 1
        and all(_is_whole_tiles(plan, spec) for spec in specs)
        for spec in specs
    }


def _only_fp8_linears_read_them(config: Config) -> bool:
    """A compiled block casts its own weights, the reference kernels join copies, and a plugin is free."""
    train = config.train
    if config.parallel.shard != "parameters" or train.compile or train.kernels == "reference":
        return False
    layers = ((registry, name) for key, registry, name in choices_of(config) if key.startswith("model."))
    return not any(name in registry and registry.plugin_of(name) for registry, name in layers)


def _is_whole_tiles(plan: "Plan", spec: TensorSpec) -> bool:
    tp_parts = plan.split(spec).tp_parts
    return all(
        side % (MULTIPLE * (tp_parts if SPLIT_BY.get(axis) == "tp" else 1)) == 0
        for axis, side in zip(spec.axes[-2:], spec.shape[-2:], strict=True)
    )
