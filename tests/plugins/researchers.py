"""A plugin of plain modules, written as researchers write them."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import pretrain


@pretrain.register_attention("gru")
class Gru(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.gru = torch.nn.GRU(model.dim, model.dim, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]


@pretrain.register_attention("everything")
class Everything(nn.Module):
    def __init__(self, model, layer):
        super().__init__()
        dim = model.dim
        self.shift = layer + 1
        self.norm = nn.LayerNorm(dim)
        self.conv = nn.Conv1d(dim, dim, 3)
        self.lstm = nn.LSTM(dim, dim, batch_first=True, proj_size=dim // 2)
        self.widen = parametrizations.weight_norm(nn.Linear(dim // 2, dim))
        self.attention = nn.MultiheadAttention(dim, 2, batch_first=True)
        self.table = nn.Embedding(model.vocab_size, dim)
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.gain = nn.Parameter(torch.ones(1, 1, dim))
        self.first = nn.Linear(dim, dim)
        self.tied = nn.Linear(dim, dim)
        self.tied.weight = self.first.weight
        self.unused = nn.Linear(3, 5)
        self.fixed = nn.Linear(dim, dim).requires_grad_(False)
        self.register_buffer("features", torch.randn(dim, dim) / math.sqrt(dim))
        self.register_buffer("order", torch.randperm(dim))
        self.frequencies = torch.linspace(0.1, 1, dim)
        self.dropout = nn.Dropout(0.2)

    def forward(self, x, tokens):
        length = x.shape[1]
        x += self.table(tokens)
        x = self.norm(x.float()) + (torch.arange(length)[:, None] * self.frequencies).sin()
        x = self.dropout(self.conv(F.pad(x.mT, (2, 0)))).mT
        self.lstm.flatten_parameters()
        x = x + self.widen(self.lstm(x)[0])
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        x = x + self.attention(x, x, x, attn_mask=future, need_weights=False)[0]
        x = x + F.pad(x, (0, 0, self.shift, 0))[:, :length, self.order] @ self.features
        hidden = self.dropout(self.first(x).tanh())
        pretrain.add_loss(0.3 * hidden.square().mean())
        pretrain.add_statistic("hidden", hidden)
        pretrain.add_statistic("peak", hidden * x, reduce="max")
        return self.fixed(self.tied(hidden)) * self.scale * self.gain


@pretrain.register_attention("long_convolution")
class LongConvolution(nn.Module):
    """An FFT, stock layers, dropout on attention's weights, and experts that are chosen on the host."""

    def __init__(self, model):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(model.dim))
        self.encoder = nn.TransformerEncoderLayer(model.dim, 2, 8, dropout=0.0, batch_first=True)
        self.experts = nn.ModuleList(nn.Linear(model.dim, model.dim) for _ in range(2))

    def forward(self, x, tokens):
        length = x.shape[1]
        taps = torch.exp(-torch.arange(length)[:, None] * self.decay)
        spectrum = torch.fft.rfft(x, 2 * length, 1) * torch.fft.rfft(taps, 2 * length, 0)
        x = torch.fft.irfft(spectrum, 2 * length, 1)[:, :length]
        future = nn.Transformer.generate_square_subsequent_mask(length)
        x = self.encoder(x, future, is_causal=True)
        x = F.dropout((x @ x.mT / 24 + future).softmax(-1), 0.1, self.training) @ x
        y = torch.zeros(x.shape)
        for index, expert in enumerate(self.experts):
            y[tokens % 2 == index] = expert(x[tokens % 2 == index])
        return y


@pretrain.register_attention("documents")
class MeanOfDocument(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.output = nn.Linear(model.dim, model.dim)

    def forward(self, x, document_ids):
        seen = (document_ids[:, :, None] == document_ids[:, None]).tril().to(x.dtype)
        return self.output(seen @ x / seen.sum(-1, keepdim=True))


@pretrain.register_feed_forward("sequential")
class Mlp(nn.Sequential):
    def __init__(self, model):
        up = nn.Linear(model.dim, model.ffn_dim)
        super().__init__(up, nn.GELU(), nn.Dropout(0.1), nn.Linear(model.ffn_dim, model.dim))


@pretrain.register_feed_forward("shifted")
class TokenShift(nn.Module):
    """Mixes positions, as RWKV's feed-forward layer does."""

    def __init__(self, model):
        super().__init__()
        self.mix = nn.Parameter(torch.rand(model.dim))
        self.output = nn.Linear(model.dim, model.dim)

    def forward(self, x):
        return self.output(torch.lerp(x, F.pad(x, (0, 0, 1, -1)), self.mix))


@pretrain.register_attention("adapted")
class Adapted(pretrain.Attention):
    """Ordinary parameters beside described ones, of which one is frozen."""

    def __init__(self, parts):
        super().__init__(parts)
        self.adapter = nn.Linear(parts.config.model.dim, parts.config.model.dim)
        self.scale = nn.Parameter(torch.tensor(1.5))
        parts["key"].requires_grad_(False)

    def forward(self, x, inputs):
        return self.output(self.attend(x, inputs) * self.scale) + self.adapter(x)


class Penalized(pretrain.FeedForward):
    def __init__(self, parts):
        super().__init__(parts)
        self.token_weights = parts.token_weights

    def forward(self, x, inputs):
        y = super().forward(x, inputs)
        mean_square = (self.token_weights(inputs) * y.square().mean(-1)).sum()
        inputs.extras.add_loss(0.1 * mean_square)
        inputs.extras.statistics["output"] = mean_square.detach().view(1)
        return y


@pretrain.register_feed_forward("penalized")
class PenalizedSpec(pretrain.FeedForwardSpec):
    module = Penalized

    def statistics(self, config):
        return {"output": pretrain.Statistic(1, lambda sums: {"rms": sums[0] ** 0.5})}


@pretrain.register_block("layer_scale")
class LayerScale(pretrain.Block):
    def __init__(self, parts):
        super().__init__(parts)
        self.gains = nn.Parameter(torch.rand(parts.config.model.dim))
        self.mlp_norm.requires_grad_(False)

    def branches(self, x, inputs):
        x = x + self.gains * self.attention(self.attention_norm(x), inputs)
        return x + self.mlp(self.mlp_norm(x), inputs)


@pretrain.register_attention("dropping_inside")
class DroppingInside(nn.Module):
    """torch's layers that draw dropout in their own kernels, and a parameter of five axes."""

    def __init__(self, model):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(model.dim, 2, 8, batch_first=True)
        self.lstm = nn.LSTM(model.dim, model.dim, 2, dropout=0.2)
        self.gains = nn.Parameter(torch.rand(1, 2, 2, 2, model.dim // 8))

    def forward(self, x):
        x = self.encoder(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]))
        x = self.lstm(x.transpose(0, 1))[0].transpose(0, 1)
        return (x.unflatten(2, (2, 2, 2, -1)) * self.gains).flatten(2)


@pretrain.register_activation("learned_swish")
class LearnedSwish(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = nn.Parameter(torch.tensor(1.5))

    def forward(self, gate, up):
        return gate * (self.beta * gate).sigmoid() * up


@pretrain.register_loss("weighted")
class Weighted(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.register_buffer("weights", torch.rand(model.vocab_size))

    def forward(self, logits, targets):
        nll = F.cross_entropy(logits.float(), targets, self.weights, reduction="none")
        return nll * torch.ones(len(targets))
