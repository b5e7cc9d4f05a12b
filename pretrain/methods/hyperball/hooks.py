"""Scales each update to its matrix's norm, and each matrix back to that norm."""

from pretrain.optim.hooks import OptimizerHooks, gradients, weights
from pretrain.optim.rules.muon import muon_scale

EPS = 1e-12


class HyperballHooks(OptimizerHooks):
    def edit_updates(self) -> None:
        self._radii, norms = (self.matrix_norms(self.row_squares(of)) for of in (weights, gradients))
        factors = {
            spec.name: self._radii[spec.name] / (norms[spec.name] + EPS) / muon_scale(spec, self.config)
            for spec in self.specs
        }
        self.scale_rows(gradients, factors)

    def edit_weights(self) -> None:
        norms = self.matrix_norms(self.row_squares(weights))
        self.scale_rows(weights, {name: radius / (norms[name] + EPS) for name, radius in self._radii.items()})
