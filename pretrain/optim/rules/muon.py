"""Muon: momentum, made orthogonal by Newton-Schulz. Between steps it keeps only the momentum."""

from torch import Tensor

from pretrain import kernels
from pretrain.arch.rules import MuonSpec
from pretrain.arch.specs import TensorSpec, matrix_shape
from pretrain.config import Config
from pretrain.config.newton_schulz import coefficients
from pretrain.kernels.ops import updates
from pretrain.optim.rules.base import Rates, ShardState, UpdateRule


def muon_scale(spec: TensorSpec, config: Config) -> float:
    """From the whole matrix's shape, never a shard's."""
    return MuonSpec(config).scale(*matrix_shape(spec, config))


class Muon(UpdateRule):
    gather_in_compute_dtype = True

    def prepare(self, state: ShardState, rates: Rates) -> None:
        optim = self.config.optim
        momentum = state.slots["momentum"]
        updates.muon_momentum_(state.shard.gradient, momentum, rates.packed, optim.nesterov)

    def transform(self, matrices: list[Tensor], slots: list[dict[str, Tensor]], rates: Rates) -> None:
        optim = self.config.optim
        kernels.newton_schulz_(matrices, coefficients(optim.ns_preset, optim.ns_iterations), self.dtype)

    def scale(self, spec: TensorSpec) -> float:
        return muon_scale(spec, self.config)
