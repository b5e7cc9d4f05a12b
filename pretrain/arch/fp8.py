"""Which matrices multiply in fp8. Global shapes decide, so every layout makes the same choice."""

from pretrain.arch.layer import active_size
from pretrain.arch.model import model_specs, unit_flops
from pretrain.arch.specs import TensorSpec
from pretrain.config import Config

LEAST_SIDE = 128
MULTIPLE = 16  # smaller matmuls do not repay their casts


def suits_fp8(side: int) -> bool:
    return side >= LEAST_SIDE and side % MULTIPLE == 0


def fp8_specs(config: Config) -> dict[str, TensorSpec]:
    """The blocks' matrices, and stacks of experts. Joined ones take one matmul, and so go all or none."""
    if config.train.precision != "fp8":
        return {}
    specs = model_specs(config.model).values()
    matrices = [spec for spec in specs if spec.kind == "matrix" and spec.module is None]
    unfit = {
        spec.joined or spec.name
        for spec in matrices
        if len(spec.shape) > 2 + ("expert" in spec.axes) or not all(map(suits_fp8, spec.shape[-2:]))
    }
    return {spec.name: spec for spec in matrices if (spec.joined or spec.name) not in unfit}


def fp8_share(config: Config) -> float:
    """Of a step's FLOPs, as if nothing were frozen."""
    thawed = config.model.model_copy(update={"freeze": []})
    specs = fp8_specs(config).values()
    flops = sum(6 * active_size(spec, config.model) * len(spec.units) for spec in specs)
    return flops and flops / sum(unit_flops(thawed, config.data.seq_len))
