"""The loss that `train.loss` chooses. Each works on a chunk of logits: see `kernels/ops/head.py`."""

import torch

from pretrain import kernels
from pretrain.arch.teacher import compared_ids
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.kernels.ops.distillation import Distillation, DistilledCrossEntropy
from pretrain.registry import LOSSES


def check_plugin_loss(config: Config) -> None:
    """A loss is summed over chunks, micro-batches and ranks, so each token's must stand alone."""
    name = config.train.loss
    if not LOSSES.plugin_of(name):
        return
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, config.model.vocabulary, generator=generator, device="cpu")
    targets = torch.arange(3, device="cpu") % config.model.vocabulary
    losses = LOSSES[name](logits.clone(), targets)
    if not isinstance(losses, torch.Tensor) or losses.shape != targets.shape:
        raise UserError(f'train.loss={name} must return one value for each token, as reduction="none" does.')
    if not torch.allclose(LOSSES[name](logits[:1], targets[:1]), losses[:1], rtol=1e-4, atol=1e-6):
        raise UserError(
            f"With train.loss={name}, a token's loss is random, or depends on the other tokens in its chunk. "
            "The run would then depend on its layout. Compute each row of the logits by itself."
        )


def training_loss(config: Config) -> kernels.ChunkLoss:
    z_loss = config.train.z_loss
    softcap = config.model.logit_softcap
    if not LOSSES.plugin_of(config.train.loss):
        return kernels.CrossEntropy(z_loss, softcap)
    return kernels.TokenLoss(LOSSES[config.train.loss], z_loss, softcap)


def distillation_loss(config: Config) -> Distillation | None:
    """`train.loss`, mixed with the divergence from the teacher's distribution."""
    distill = config.train.distill
    if not distill.teacher:
        return None
    z_loss = config.train.z_loss
    softcap = config.model.logit_softcap
    soft = distill.weight, distill.temperature, compared_ids(config), softcap
    if not LOSSES.plugin_of(config.train.loss):
        return DistilledCrossEntropy(z_loss, *soft)
    plugin = LOSSES[config.train.loss]

    def weighted(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (1 - distill.weight) * plugin(logits, targets)

    return Distillation(kernels.TokenLoss(weighted, z_loss, softcap), *soft)
