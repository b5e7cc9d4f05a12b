"""The dropout inside torch's attention and RNNs follows the seed, and their formulas stay torch's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pretrain.model.plain_ops import PlainOps

CAUSAL = torch.ones(5, 5, dtype=torch.bool).tril()


def attention(**options):
    def make(rate):
        def call(x):
            heads = x.unflatten(2, (4, 2)).transpose(1, 2)
            keys = heads[:, :2] if options.get("enable_gqa") else heads
            return F.scaled_dot_product_attention(heads, keys, keys.sin(), dropout_p=rate, **options)

        return call

    return make


def multi_head(**options):
    def make(rate):
        layer = nn.MultiheadAttention(8, 2, rate, batch_first=True).double()
        return lambda x: layer(x, x, x, attn_mask=~CAUSAL, **options)[0]

    return make


def rnn(kind, **options):
    return lambda rate: kind(8, 6, 3, dropout=rate, **options).double()


LAYERS = {
    "causal": attention(is_causal=True, scale=0.3, enable_gqa=True),
    "a query that sees nothing": attention(attn_mask=CAUSAL.tril(-1)),
    "a bias": attention(attn_mask=CAUSAL.double()),
    "with weights": multi_head(),
    "without weights": multi_head(need_weights=False),
    "gru": rnn(nn.GRU, batch_first=True, bias=False),
    "lstm": rnn(nn.LSTM, proj_size=4, bidirectional=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_it_is_torchs_but_for_the_masks(name):
    torch.manual_seed(0)
    x = torch.randn(5, 5, 8, dtype=torch.float64)

    def run(rate, row_keys):
        torch.manual_seed(1)
        layer = LAYERS[name](rate)
        before = torch.get_rng_state()
        with PlainOps(x.dtype, row_keys, "here"):
            result = layer(x)
        assert torch.get_rng_state().equal(before)
        return result

    keys = torch.arange(5) * 2**40
    torch.testing.assert_close(run(1e-9, keys), run(0.0, keys))
    with pytest.raises(AssertionError):
        torch.testing.assert_close(run(0.5, keys), run(0.5, keys + 7))
