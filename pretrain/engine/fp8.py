"""Gives an engine's projections their fp8 linears."""

from collections.abc import Sequence

import torch

from pretrain.arch.fp8 import fp8_share, fp8_specs
from pretrain.config import Config
from pretrain.console import log
from pretrain.engine.bucket import Bucket
from pretrain.engine.metrics import StepMetrics
from pretrain.errors import UserError
from pretrain.kernels.ops.fp8 import ROLES, Fp8Linear
from pretrain.kernels.peak import device_name


class Fp8Linears:
    def __init__(self, config: Config, buckets: Sequence[Bucket], metrics: StepMetrics) -> None:
        self._specs = fp8_specs(config)
        self._metrics = metrics
        self._bucket_of = {name: bucket for bucket in buckets for name in bucket.parameters}

    def linear(self, names: tuple[str, ...]) -> Fp8Linear | None:
        """For the matmul with these matrices, unless one of them stays in bf16."""
        if not all(name in self._specs for name in names):
            return None
        return Fp8Linear(self._bucket_of[names[0]].casts, names, self.counts(names))

    def counts(self, names: tuple[str, ...]) -> torch.Tensor:
        """[roles, 2]: where that matmul's casts count the values that underflow, and all values."""
        return self._metrics.total("underflow", self._specs[names[0]].units[0] - 1).view(len(ROLES), 2)


def check_device(device: torch.device) -> None:
    """AMD's MI300 has other fp8 formats than these."""
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9)):
        raise UserError(
            f"train.precision=fp8 needs an NVIDIA GPU of compute capability 8.9 or later, such as an H100, "
            f"and this is a {device_name(device)}. Use train.precision=bf16."
        )


def announce(config: Config, device: torch.device) -> None:
    share = fp8_share(config)
    log.info("%.1f%% of the arithmetic is in fp8, and the rest in bf16.", 100 * share)
    if not share:
        log.warning("No matrix suits fp8, which needs sides of at least 128 that 16 divides.")
    elif device.type == "cpu":
        log.warning("On a CPU, fp8 is emulated, and is slow. For speed, use train.precision=auto.")
    elif config.train.kernels == "reference":
        log.warning("With train.kernels=reference, fp8 is emulated, and is slow.")
