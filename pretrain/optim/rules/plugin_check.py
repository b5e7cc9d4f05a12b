"""Runs a plugin's update rule on random gradients, and refuses one that a layout or a resume would change."""

import torch
from torch import Tensor

from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.kernels.ops.updates import rates
from pretrain.optim.rules.base import Rates, UpdateRule, build_rule
from pretrain.registry import RULES

STEPS = 3
SIZE = 64


def check_plugin_rule(config: Config, device: torch.device, dtype: torch.dtype, world_size: int) -> None:
    name = config.optim.name
    if not RULES.plugin_of(name):
        return
    generator = torch.Generator(device).manual_seed(0)
    state_dtype = torch.promote_types(dtype, torch.float32)
    gradients = torch.randn(STEPS, SIZE, generator=generator, device=device, dtype=state_dtype)

    def directions(part: slice, resumes: bool) -> Tensor:
        """[steps, elements]. A resume builds the rule anew, and keeps only its slots."""
        results = gradients[:, part].clone()
        slots = {slot: torch.zeros_like(results[0]) for slot in RULES[name](config).slots()}
        rule: UpdateRule | None = None
        for count, gradient in enumerate(results, 1):
            if rule is None or resumes:
                rule = build_rule(name, config, dtype)
            packed = rates(device, 1.0, config.optim.lr, count, config.optim.betas, config.optim.momentum)
            rule.direction(gradient, slots, Rates(packed))
        return results

    whole = directions(slice(None), resumes=False)
    if _differ(whole, directions(slice(None), resumes=True)):
        raise UserError(
            f"optim.name={name} draws random numbers, or keeps state outside its slots, which a resume "
            "would lose. List that state in its description's `slots`; `rates.count` numbers the updates."
        )
    shard = slice(SIZE // 4)
    if world_size > 1 and _differ(whole[:, shard], directions(shard, resumes=False)):
        raise UserError(
            f"optim.name={name} does not work element by element in `direction`, which sees only a rank's "
            "shard. Move that work to `transform`, with whole_matrices = True in its description."
        )


def _differ(one: Tensor, other: Tensor) -> bool:
    return not torch.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True)
