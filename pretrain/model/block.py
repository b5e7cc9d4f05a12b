"""A transformer block."""

from torch import Tensor, nn

from pretrain import kernels
from pretrain.model.branch_conv import BranchConv
from pretrain.model.inputs import Inputs, recomputed
from pretrain.model.parts import Parts
from pretrain.model.randomness import dropout_sites
from pretrain.model.residual import Residual, values


class Block(nn.Module):
    """Another kind of block overrides `branches`."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        spec = parts.spec
        recompute = parts.config.train.recompute
        self.parallel = parts.config.model.parallel_block
        self.has_attention = "attention" in spec.present
        self.has_mlp = "mlp" in spec.present
        placement = parts.config.model.norm_placement_of(spec.layer)
        if self.has_attention:
            self.attention_norm = values if placement == "post" else parts.norm("attention_norm")
            self.attention_post_norm = values if placement == "pre" else parts.norm("attention_post_norm")
            self.attention = parts.layer(spec.attention)
            self.attention_conv = BranchConv(parts, "attention_conv")
        if self.has_mlp:
            self.mlp_norm = values if placement == "post" else parts.norm("mlp_norm")
            self.mlp_post_norm = values if placement == "pre" else parts.norm("mlp_post_norm")
            self.mlp = parts.layer(spec.feed_forward)
            self.mlp = Recomputed(self.mlp) if recompute == "selective" else self.mlp
            self.mlp_conv = BranchConv(parts, "mlp_conv")
        self.recomputes = recompute == "full"
        self.dropout_rate = parts.config.model.dropout
        self.branch_scale = parts.config.model.branch_scale
        # A tensor, so that one compiled graph serves every layer.
        self.dropout_sites = dropout_sites(spec.layer, spec.branches, next(self.parameters()).device)

    def branches(self, x: Residual, inputs: Inputs) -> Residual:
        y = x
        if self.has_attention:
            branch = self.attention_post_norm(self.attention(self.attention_norm(x), inputs))
            y = y + self.attention_conv(branch, inputs)
        if self.has_mlp:
            branch = self.mlp_post_norm(self.mlp(self.mlp_norm(x if self.parallel else y), inputs))
            y = y + self.mlp_conv(branch, inputs)
        return y

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        return recomputed(self._on_tensor, x, inputs) if self.recomputes else self._on_tensor(x, inputs)

    def _on_tensor(self, x: Tensor, inputs: Inputs) -> Tensor:
        dropouts: list[kernels.Dropout | None] = [None] * self.dropout_sites.shape[0]
        if inputs.dropout_keys is not None:
            keys = inputs.dropout_keys ^ self.dropout_sites[:, None]
            dropouts = [kernels.Dropout(self.dropout_rate, key) for key in keys.unbind()]
        return self.branches(Residual(x, dropouts, None, self.branch_scale), inputs).tensor()


class Recomputed(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        return recomputed(self.layer, x, inputs)
