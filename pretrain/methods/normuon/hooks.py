"""Divides each row of Muon's update by its running RMS."""

from pretrain.optim.hooks import OptimizerHooks, by_rows, gradients

BETA = 0.95
EPS = 1e-10


class NorMuonHooks(OptimizerHooks):
    """A row's running mean square is stored at each of its elements, so that it shards as the weight does."""

    def edit_updates(self) -> None:
        squares = self.row_squares(gradients)
        for state in self.editing_slots("row_variance"):
            variance = state.slots["row_variance"]
            for data, rows in by_rows(state, variance, squares):
                data.lerp_(rows / state.shard.spec.shape[-1], 1 - BETA)
            state.shard.gradient.div_(variance.sqrt() + EPS)
        before = self.matrix_norms(squares)
        after = self.matrix_norms(self.row_squares(gradients))
        self.scale_rows(gradients, {name: norm / after[name].clamp(min=EPS) for name, norm in before.items()})
