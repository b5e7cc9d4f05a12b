"""The residual stream and its norms. A block adds and normalises, and each pair runs as one kernel."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from pretrain import kernels
from pretrain.errors import UserError


class Residual:
    """[tokens, dim]. `x + branch` scales and drops out the branch, and is worked out when the sum is read."""

    def __init__(
        self,
        x: Tensor,
        dropouts: Sequence[kernels.Dropout | None],
        branch: Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        self._x = x
        self._dropouts = dropouts
        self._branch = branch
        self._scale = scale

    def __add__(self, branch: Tensor) -> "Residual":
        x = self.tensor()
        if not self._dropouts:
            raise UserError("A block adds more branches than its description's `branches`. Raise that.")
        return Residual(x, self._dropouts, branch if self._scale == 1 else branch * self._scale, self._scale)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        """Dynamo turns `x + branch` into `branch.add(x)`, which arrives here."""
        if function is not Tensor.add or kwargs:
            raise UserError(
                "A block can only add to its stream, as `x + branch`. `x.tensor()` gives the values."
            )
        return args[1].__add__(args[0])

    def tensor(self) -> Tensor:
        if self._branch is not None:
            self._settle(kernels.dropout_add(self._x, self._branch, self._dropouts[0]))
        return self._x

    def normed(self, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
        x = self._x
        branch = self._branch
        if branch is None:
            if bias is None:
                self._x, normed = kernels.fork_rms_norm(x, weight, eps)
            else:
                self._x, normed = kernels.fork_layer_norm(x, weight, bias, eps)
        else:
            if bias is None:
                total, normed = kernels.add_rms_norm(x, branch, weight, eps, self._dropouts[0])
            else:
                total, normed = kernels.add_layer_norm(x, branch, weight, bias, eps, self._dropouts[0])
            self._settle(total)
        return normed

    def _settle(self, total: Tensor) -> None:
        self._x = total
        self._dropouts = self._dropouts[1:]
        self._branch = None


def values(x: Tensor | Residual) -> Tensor:
    """Stands where a block has no norm."""
    return x.tensor() if isinstance(x, Residual) else x


class Norm(nn.Module):
    """RMSNorm, or LayerNorm if it has a bias."""

    def __init__(
        self, weight: nn.Parameter, bias: nn.Parameter | None, eps: float, zero_centered: bool
    ) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.eps = eps
        self.zero_centered = zero_centered

    def gain(self) -> Tensor:
        return 1 + self.weight if self.zero_centered else self.weight

    def forward(self, x: Tensor | Residual) -> Tensor:
        if isinstance(x, Residual):
            return x.normed(self.gain(), self.eps, self.bias)
        if self.bias is not None:
            return kernels.layer_norm(x, self.gain(), self.bias, self.eps)
        return kernels.rms_norm(x, self.gain(), self.eps)
