"""A recurrent mixer in plain PyTorch: a short causal convolution, a GRU, and a gate.

pretrain train +experiment=tiny plugins=examples/recurrent.py 'model.attention=[recurrent,gqa]'
"""

import torch.nn.functional as F
from torch import nn

import pretrain


@pretrain.register_attention("recurrent")
class Recurrent(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.conv = nn.Conv1d(model.dim, model.dim, 4, groups=model.dim)
        self.gru = nn.GRU(model.dim, model.dim, batch_first=True)
        self.gate = nn.Linear(model.dim, model.dim)
        self.output = nn.Linear(model.dim, model.dim, bias=False)

    def forward(self, x):  # [rows, positions, dim] -> the same
        recent = self.conv(F.pad(x.mT, (3, 0))).mT  # padded on the left, so it sees no later token
        gate = self.gate(x).sigmoid()
        pretrain.add_statistic("gate", gate)  # logged as attention.gate/LAYER/mean
        return self.output(self.gru(recent)[0] * gate)
