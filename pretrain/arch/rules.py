"""The descriptions of the update rules: what state each keeps, and whether it needs whole matrices."""

import math
from typing import Any, ClassVar

from pretrain.arch.specs import Shape
from pretrain.config import Config
from pretrain.registry import RULES


class RuleSpec:
    """One rule, with no torch. `module` is its `UpdateRule`, or that class's name as "module:name".

    All slots start at zero, in the accumulation dtype.
    """

    module: ClassVar[Any] = None
    whole_matrices: ClassVar[bool] = False  # each matrix is then gathered to an owner, and transformed there
    for_matrices: ClassVar[bool] = True  # whether `optim.name` may choose it

    def __init__(self, config: Config) -> None:
        self.config = config

    def slots(self) -> tuple[str, ...]:
        """State of the weight's shape, which is sharded as the weight is."""
        return ()

    def matrix_slots(self, rows: int, columns: int) -> dict[str, Shape]:
        """State of any shape with one to three axes, for each matrix. It lies whole at the matrix's owner."""
        return {}

    def gain(self, rows: float, columns: float) -> float:
        """How a step's effect on a matrix's outputs grows with its shape. `model.base_dim` divides that out.

        An update of a fixed size for each element is aligned with the input, and adds up over the columns.
        """
        return columns


@RULES.register("muon")
class MuonSpec(RuleSpec):
    module = "pretrain.optim.rules.muon:Muon"
    whole_matrices = True

    def slots(self) -> tuple[str, ...]:
        return ("momentum",)

    def scale(self, rows: float, columns: float) -> float:
        """Multiplies the orthogonal update. `adamw` is Moonlight's rule (arXiv 2502.16982)."""
        ratios = {"adamw": max(rows, columns), "aspect": rows / columns, "tall": max(1, rows / columns)}
        return 0.2 * math.sqrt(ratios[self.config.optim.scale])

    def gain(self, rows: float, columns: float) -> float:
        """The spectral norm over √(rows / columns)."""
        return self.scale(rows, columns) * math.sqrt(columns / rows)


@RULES.register("adamw")
class AdamWSpec(RuleSpec):
    module = "pretrain.optim.rules.adamw:AdamW"

    def slots(self) -> tuple[str, ...]:
        return ("mean", "variance")


@RULES.register("balance")
class BalanceSpec(RuleSpec):
    module = "pretrain.optim.rules.balance:Balance"
    for_matrices = False


@RULES.register("frozen")
class FrozenSpec(RuleSpec):
    """No slots and no step: the optimizer never sees a frozen tensor."""

    for_matrices = False
