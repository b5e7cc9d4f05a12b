"""The loss that `train.loss` chooses. Each works on a chunk of logits: see `kernels/ops/head.py`."""

import torch

from pretrain import kernels
from pretrain.arch.teacher import compared_ids
from pretrain.config import Config
from pretrain.kernels.ops.distillation import Distillation, DistilledCrossEntropy
from pretrain.model.plugin_loss import PluginLoss
from pretrain.registry import LOSSES


def training_loss(config: Config) -> kernels.ChunkLoss:
    z_loss = config.train.z_loss
    softcap = config.model.logit_softcap
    if not LOSSES.plugin_of(config.train.loss):
        return kernels.CrossEntropy(z_loss, softcap)
    return kernels.TokenLoss(PluginLoss(config), z_loss, softcap)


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
    plugin = PluginLoss(config)

    def weighted(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (1 - distill.weight) * plugin(logits, targets)

    return Distillation(kernels.TokenLoss(weighted, z_loss, softcap), *soft)
