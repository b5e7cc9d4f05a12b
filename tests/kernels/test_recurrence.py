"""The chunked recurrence, the short convolution and the gated norm, against their plain forms in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from pretrain import kernels
from pretrain.kernels import chunked
from pretrain.kernels.ops.gated_norm import GATINGS, plain_gated_norm
from pretrain.kernels.ops.recurrence import RULES, plain_recurrence
from pretrain.kernels.ops.short_conv import plain_short_conv

CPU = torch.device("cpu")


def token_by_token(rule, q, k, v, log_decay, beta, resets, state):
    delta = rule != "mamba2"
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    if delta:
        q = q / (q.square().sum(3, keepdim=True) + 1e-6).sqrt() / q.shape[3] ** 0.5
        k = k / (k.square().sum(3, keepdim=True) + 1e-6).sqrt()
    decay = log_decay.exp() if resets is None else log_decay.exp() * ~resets[..., None, None]
    if state is None:
        state = q.new_zeros(len(q), v.shape[2], q.shape[3], v.shape[3])
    outputs = []
    by_position = (x.unbind(1) for x in (q, k, v, decay, beta))
    for query, key, value, kept, strength in zip(*by_position, strict=True):
        state = kept[..., None] * state
        error = value - (key[..., None] * state).sum(2) if delta else value
        state = state + key[..., None] * (strength[..., None] * error)[:, :, None]
        outputs.append((query[..., None] * state).sum(2))
    return torch.stack(outputs, 1), state


def drawn_call(rule, length, seed, dtype=torch.float64, strongest=1.0):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, key_heads, group = (
        draw.randint(1, 2),
        draw.randint(1, 2),
        1 if rule == "kda" else draw.randint(1, 3),
    )
    key_dim, value_dim, heads = draw.randint(2, 9), draw.randint(1, 9), key_heads * group
    q, k = torch.randn(2, rows, length, key_heads, key_dim, dtype=dtype)
    v = torch.randn(rows, length, heads, value_dim, dtype=dtype)
    log_decay = (
        -strongest * torch.rand(rows, length, heads, key_dim if rule == "kda" else 1, dtype=dtype) ** 8
    )
    beta = 2 * torch.rand(rows, length, heads, dtype=dtype)
    resets = torch.rand(rows, length) < draw.choice([0.02, 0.3]) if seed % 2 else None
    state = torch.randn(rows, heads, key_dim, value_dim, dtype=dtype) if seed % 3 else None
    return [q, k, v, log_decay, beta, resets, state]


def results_and_gradients(function, *call):
    call = [x.clone().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in call]
    results = function(*call)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(0)
    grads = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in results]
    leaves = [x for x in call if torch.is_tensor(x) and x.requires_grad]
    return [*results, *torch.autograd.grad(results, leaves, grads)]


def assert_tuned_is_plain(tuned, plain, *call):
    with kernels.choose("auto", CPU, torch.float64, False).in_use():
        actual = results_and_gradients(tuned, *call)
    torch.testing.assert_close(actual, results_and_gradients(plain, *call), rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("rule", RULES)
def test_the_chunked_form_is_the_plain_recurrence_at_any_length(rule, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNKS_IN_BLOCK", 2)
    for seed, length in enumerate([1, 1, 2, 15, 16, 17, 63, 64, 65, 128, 129, 277]):
        for form in kernels.recurrence, plain_recurrence:
            assert_tuned_is_plain(form, token_by_token, rule, *drawn_call(rule, length, seed))


@pytest.mark.parametrize("rule", RULES)
def test_a_decay_that_wipes_the_state_overflows_nothing(rule):
    assert_tuned_is_plain(kernels.recurrence, token_by_token, rule, *drawn_call(rule, 70, 1, strongest=900))


def test_the_short_convolution_is_torchs_on_each_document():
    torch.manual_seed(0)
    for size, lengths in (1, [3]), (4, [2]), (3, [5, 1, 2, 6]), (4, [1, 1, 9]):
        x = torch.randn(2, sum(lengths), 5, dtype=torch.float64)
        weight, bias = torch.randn(5, size, dtype=torch.float64), torch.randn(5, dtype=torch.float64)
        reach = torch.cat([torch.arange(length) for length in lengths]).int().expand(2, -1)

        def by_documents(x, weight, bias, size=size, lengths=lengths):
            padded = [F.pad(part.mT, (size - 1, 0)) for part in x.split(lengths, 1)]
            return F.silu(
                torch.cat([F.conv1d(part, weight[:, None], bias, groups=5).mT for part in padded], 1)
            )

        for form in kernels.short_conv, plain_short_conv:

            def ours(x, weight, bias, form=form, reach=reach):
                return form(x, weight.split([2, 3]), bias.split([2, 3]), reach, True)

            assert_tuned_is_plain(ours, by_documents, x, weight, bias)


@pytest.mark.parametrize("gating", GATINGS)
def test_the_gated_norm_has_autograds_gradients(gating):
    torch.manual_seed(0)
    x, gate = torch.randn(2, 7, 3, 5, dtype=torch.float64)
    for weight in x[0] + 1, x[1, 1] + 1:
        assert_tuned_is_plain(kernels.gated_norm, plain_gated_norm, x, gate, weight, 0.1, gating)
