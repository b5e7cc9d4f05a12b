"""`model.branch_conv`: a branch's output y joins the residual stream as y + conv(y)."""

from torch import Tensor, nn

from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts
from pretrain.model.short_conv import ShortConv


class BranchConv(nn.Module):
    """[the stream's tokens, dim] -> the same. Without `model.branch_conv` it changes nothing."""

    def __init__(self, parts: Parts, name: str) -> None:
        super().__init__()
        self.tp = parts.axes.tp
        self.conv = ShortConv(parts, name) if parts.config.model.branch_conv else None

    def forward(self, y: Tensor, inputs: Inputs) -> Tensor:
        if self.conv is None:
            return y
        # Sequence parallelism cuts rows anywhere, so a token's predecessors may lie on another rank.
        convolved = self.conv(self.tp.all_gather_seq(y), inputs)
        return y + self.tp.own_tokens(convolved).view_as(y)
