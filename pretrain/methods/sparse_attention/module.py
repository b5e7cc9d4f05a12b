"""Tells a block's attention which blocks of keys to choose from."""

from torch import Tensor, nn

from pretrain import kernels
from pretrain.methods.sparse_attention import IS_DENSE
from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts


class WithSparseAttention(nn.Module):
    def __init__(self, block: nn.Module, layer: int, parts: Parts) -> None:
        super().__init__()
        self.block = block
        self.sparsity = kernels.Sparsity(*parts.spec.attention_blocks(layer))

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        if inputs.flags.get(IS_DENSE):
            return self.block(x, inputs)
        return self.block(x, inputs._replace(sparsity=self.sparsity))
