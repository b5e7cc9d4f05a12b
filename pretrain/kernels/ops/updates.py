"""The optimizers' fused updates, on flat contiguous fp32 tensors. `copy` is the bf16 weight to refresh."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pretrain.kernels.registry import Call, no_result, primitive
from pretrain.kernels.samples import Samples, samples
from pretrain.kernels.transfer import to_device


def rates(
    device: torch.device, clip: float, lr: float, count: int, betas: Sequence[float], momentum: float = 0.0
) -> Tensor:
    """What changes from update to update, on the device, so that a CUDA graph can replay the primitives.

    In float64: [clip, lr, 1 / (1 - beta1 ** count), 1 / (1 - beta2 ** count), count, momentum, 1 - momentum]
    """
    corrections = (1 / (1 - beta**count) for beta in betas)
    return to_device(np.array([clip, lr, *corrections, count, momentum, 1 - momentum], float), device)


# The primitives


@primitive("grad", "momentum", fake=no_result)
def muon_momentum_(grad: Tensor, momentum: Tensor, rates: Tensor, nesterov: bool) -> None:
    """Advance the momentum, and turn `grad` into Newton-Schulz's input."""
    beta, share = rates[5:].to(grad.dtype)
    momentum.lerp_(grad.mul_(rates[0]), share)
    grad.lerp_(momentum, beta) if nesterov else grad.copy_(momentum)


@primitive("master", "copy", fake=no_result, exact_in_fp32=True)
def apply_update_(
    master: Tensor,
    update: Tensor,
    rates: Tensor,
    lr_scale: float,
    scale: float,
    decay: float,
    copy: Tensor | None,
) -> None:
    """master -= lr * (decay * master + scale * update), with lr = lr_scale * rates[1]. Takes bf16 too."""
    lr = lr_scale * rates[1]
    master.mul_(1 - lr * decay).addcmul_(update.to(master.dtype), lr * scale, value=-1)
    if copy is not None:
        copy.copy_(master)


@primitive("master", "mean", "variance", "copy", fake=no_result, exact_in_fp32=True)
def adamw_(
    master: Tensor,
    grad: Tensor,
    mean: Tensor,
    variance: Tensor,
    rates: Tensor,
    lr_scale: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    copy: Tensor | None,
) -> None:
    clipped = grad * rates[0]
    mean.mul_(beta1).add_(clipped, alpha=1 - beta1)
    variance.mul_(beta2).addcmul_(clipped, clipped, value=1 - beta2)
    spread = torch.mul(variance, rates[3], out=clipped).sqrt_().add_(eps)
    apply_update_(
        master, torch.div(mean, spread, out=spread).mul_(rates[2]), rates, lr_scale, 1.0, decay, copy
    )


@primitive(fake=lambda flat: flat.new_empty((), dtype=torch.float64))
def sum_of_squares(flat: Tensor) -> Tensor:
    """A float64 scalar. In parts, since a float64 copy of a whole bucket would be large."""
    return torch.stack([part.double().square().sum() for part in flat.split(2**22)]).sum()


# Sample calls, on which a backend's kernels are checked


@samples("muon_momentum_", "apply_update_", "adamw_", "sum_of_squares")
def _updates_samples(make: Samples) -> Iterator[Call]:
    def flat() -> Tensor:
        skipped = int(not make.aligned)
        return make.sums(make.rows * make.width + skipped)[skipped:]

    now = rates(make.device, 0.5, 0.3, 3, (0.8, 0.9), 0.9)
    for nesterov in True, False:
        yield "muon_momentum_", flat(), flat(), now, nesterov
    for copy in False, True:
        update = flat().to(make.dtype) if copy else flat()
        yield "apply_update_", flat(), update, now, 0.5, 2.0, 0.7, flat().bfloat16() if copy else None
        state = (flat(), flat(), flat(), flat().square())
        constants = (0.5, 0.8, 0.9, 0.01, 0.2)
        yield "adamw_", *state, now, *constants, flat().bfloat16() if copy else None
    yield "sum_of_squares", flat()
