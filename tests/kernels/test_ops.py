"""Each op's values and gradients, tuned and plain, against formulas written here, in float64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from pretrain import kernels
from pretrain.comm.group import Group
from pretrain.kernels.ops import head
from pretrain.kernels.ops.attention import (
    AttentionOptions,
    KernelOptions,
    attention_backward,
    attention_forward,
)
from pretrain.kernels.ops.dropout import dropout_mask
from pretrain.kernels.precision import accumulation_dtype
from pretrain.parallel.context import ContextParallel
from pretrain.sharding.sequence import zigzag
from tests.support.kernels import use_kernels
from tests.support.ranks import run_ranks

CPU = torch.device("cpu")
TOLERANCES = {torch.float64: 1e-12, torch.float32: 3e-6, torch.bfloat16: 1.5e-2}
KEYS = torch.randint(-(2**63), 2**63 - 1, (19,), generator=torch.Generator().manual_seed(0))
TARGETS = torch.tensor([0, 130, -1, 7, 7, 64, -1, 129, *range(40, 51)])
SLOTS = (torch.randperm(38, generator=torch.Generator().manual_seed(0)) - 5).clamp_min(-1).view(19, 2)
ANGLES = torch.arange(19.0, dtype=torch.float64)[:, None] * 0.7 ** torch.arange(11.0)
DOCUMENTS = torch.tensor([[0] * 9 + [9] * 57 + [66] * 4, [0] * 69 + [69]], dtype=torch.int32)
WINDOW = (torch.arange(70, dtype=torch.int32) - 5).expand(2, -1)


def norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 0.01)


def drop(x, rate):
    return x * dropout_mask(kernels.Dropout(rate, KEYS), x.shape[1]) / (1 - rate)


def rope(x, half=11):
    turned = torch.complex(*x[..., : 2 * half].chunk(2, -1)) * torch.exp(1j * ANGLES[:, None, :half])
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)


def gelu(x):
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def clamped_glu(gate, up, limit):
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(1.702 * gate)


def by_head(qkv):
    return qkv.view(2, 19, 7, 22).split([3, 2, 2], 2)


def turns(x, half=11):
    return [
        table[:, :half].to(x.device, accumulation_dtype(x.dtype)) for table in (ANGLES.cos(), ANGLES.sin())
    ]


def attend(q, k, v, first=None, scale=None, cap=None, sinks=None):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or 1 / math.sqrt(q.shape[3]))
    scores = cap * torch.tanh(scores / cap) if cap else scores
    seen = torch.ones_like(scores, dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    if first is not None:
        seen &= torch.arange(k.shape[1]) >= first[:, None, :, None]
    powers = scores.exp() * seen
    total = powers.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", powers / total, v)


def fused_loss(x, weight, z_loss, start=0, group=None, cap=None):
    scale = torch.tensor(0.25, dtype=accumulation_dtype(x.dtype), device=x.device)
    return kernels.head_loss(
        x,
        weight,
        TARGETS.to(x.device),
        scale,
        kernels.CrossEntropy(z_loss, cap),
        kernels.VocabularyShard(group or Group(), len(weight), start),
    )


def plain_loss(x, weight, z_loss, cap=None):
    logits = cap * torch.tanh(x @ weight.T / cap) if cap else x @ weight.T
    losses = F.cross_entropy(logits, TARGETS, ignore_index=-1, reduction="none")
    objective = 0.25 * (losses.sum() + z_loss * logits[TARGETS >= 0].logsumexp(1).square().sum())
    return objective, losses.detach(), logits.argmax(1) == TARGETS


def cases(device=CPU):
    """name -> (the op, its formula, the activations' shapes, the weights' shapes)"""
    x, heads, keys = (19, 37), (2, 19, 3, 22), (2, 70, 2, 10)
    ids, slots, dropout = TARGETS.to(device), SLOTS.to(device), kernels.Dropout(0.3, KEYS.to(device))
    counts, experts = torch.tensor([7, 0, 12], device=device), torch.tensor([0] * 7 + [2] * 12)
    routes, documents = F.one_hot(SLOTS + 1)[..., 1:].double(), DOCUMENTS.to(device)
    table = {
        "linear": (kernels.linear, F.linear, [x], [(23, 37)]),
        "linear, bias": (kernels.linear, F.linear, [(2, 9, 37)], [(23, 37), (23,)]),
        "joined_linear": (
            lambda x, *ws: kernels.joined_linear(x, ws[:2], ws[2:]),
            lambda x, a, b, c, d: torch.cat([F.linear(x, a, c), F.linear(x, b, d)], 1),
            [x],
            [(23, 37), (5, 37), (23,), (5,)],
        ),
        "fork_rms_norm": (
            lambda x, w: kernels.fork_rms_norm(2 * x, w, 0.01),
            lambda x, w: (2 * x, norm(2 * x, w)),
            [x],
            [(37,)],
        ),
        "split_heads": (
            lambda x: kernels.split_heads(2 * x, heads, 2, (None, None), 0.01, *turns(x)),
            lambda x: [f(y) for f, y in zip((rope, rope, torch.clone), by_head(2 * x), strict=True)],
            [(38, 7 * 22)],
            [],
        ),
        "split_heads, norms": (
            lambda x, *ws: kernels.split_heads(2 * x, heads, 2, ws, 0.01, *turns(x)),
            lambda x, *ws: [
                *(rope(norm(*pair)) for pair in zip(by_head(2 * x), ws, strict=False)),
                by_head(2 * x)[2],
            ],
            [(38, 7 * 22)],
            [(22,), (22,)],
        ),
        "embedding": (
            lambda w: kernels.embedding(ids, w),
            lambda w: F.one_hot(TARGETS + 1)[:, 1:66].double() @ w,
            [],
            [(65, 37)],
        ),
        "rms_norm": (lambda x, w: kernels.rms_norm(x, w, 0.01), norm, [x], [(37,)]),
        "add_rms_norm": (
            lambda x, y, w: kernels.add_rms_norm(x, y, w, 0.01, None),
            lambda x, y, w: (x + y, norm(x + y, w)),
            [x, x],
            [(37,)],
        ),
        "add_rms_norm, dropout": (
            lambda x, y, w: kernels.add_rms_norm(x, y, w, 0.01, dropout),
            lambda x, y, w: (x + drop(y, 0.3), norm(x + drop(y, 0.3), w)),
            [x, x],
            [(37,)],
        ),
        "dropout_add": (
            lambda x, y: kernels.dropout_add(x, y, dropout),
            lambda x, y: x + drop(y, 0.3),
            [x, x],
            [],
        ),
        "rope": (lambda x: kernels.norm_rope(x, None, 0.01, *turns(x)), rope, [heads], []),
        "qk_norm": (lambda x, w: kernels.norm_rope(x, w, 0.01, None, None), norm, [heads], [(22,)]),
        "norm_rope": (
            lambda x, w: kernels.norm_rope(x, w, 0.01, *turns(x)),
            lambda x, w: rope(norm(x, w)),
            [heads],
            [(22,)],
        ),
        "swiglu": (
            lambda *both: kernels.joined_swiglu(torch.cat(both, -1)),
            lambda gate, up: gate * gate.sigmoid() * up,
            [x, x],
            [],
        ),
        "geglu": (kernels.joined_geglu, lambda x: gelu(x[:, :37]) * x[:, 37:], [(19, 74)], []),
        "clamped_glu": (
            lambda x: kernels.joined_clamped_glu(x, 0.7),
            lambda x: clamped_glu(*x.chunk(2, -1), 0.7),
            [(19, 74)],
            [],
        ),
        "relu2": (kernels.relu2, lambda x: x * x * (x > 0), [(2, 9, 37)], []),
        "gelu": (kernels.gelu, gelu, [x], []),
        "gelu_exact": (kernels.gelu_exact, lambda x: x * torch.special.ndtr(x), [x], []),
        "layer_norm": (
            lambda x, w, b: kernels.layer_norm(x, w, b, 0.01),
            lambda x, w, b: F.layer_norm(x, (37,), w, b, 0.01),
            [x],
            [(37,), (37,)],
        ),
        "add_layer_norm": (
            lambda x, y, w, b: kernels.add_layer_norm(x, y, w, b, 0.01, dropout),
            lambda x, y, w, b: (x + drop(y, 0.3), F.layer_norm(x + drop(y, 0.3), (37,), w, b, 0.01)),
            [x, x],
            [(37,), (37,)],
        ),
        "fork_layer_norm": (
            lambda x, w, b: kernels.fork_layer_norm(2 * x, w, b, 0.01),
            lambda x, w, b: (2 * x, F.layer_norm(2 * x, (37,), w, b, 0.01)),
            [x],
            [(37,), (37,)],
        ),
        "sigmoid_gate": (kernels.sigmoid_gate, lambda x, gate: x / (1 + (-gate).exp()), [x, x], []),
        "split_rms_norm": (  # its ranks are stacked
            lambda x, w: kernels.split_rms_norm(x, w, 0.01, lambda own: own.mean(0).expand_as(own)),
            lambda x, w: torch.stack(norm(torch.cat(x.unbind(), 1), w.repeat(3)).chunk(3, 1)),
            [(3, 19, 37)],
            [(37,)],
        ),
        "blend": (
            lambda x, a, b: kernels.blend(2 * x, a, b),
            lambda x, a, b: (2 * (a * x[:, :37] + b * x[:, 37:]), 2 * x[:, 37:]),
            [(19, 74)],
            [(1,), (1,)],
        ),
        "add_gated_rows": (  # the id -1 has no row
            lambda v, gates, w: kernels.add_gated_rows(v, gates, TARGETS.to(device).expand(2, -1), w, 3),
            lambda v, gates, w: (
                v + 3 * F.pad(w, (0, 0, 0, 1))[TARGETS].view(19, 3, 22) / (1 + (-gates).exp())[..., None]
            ),
            [heads, (2, 19, 3)],
            [(131, 66)],
        ),
        "layer_norm, no bias": (
            lambda x, w: kernels.layer_norm(x, w, None, 0.01),
            lambda x, w: F.layer_norm(x, (37,), w, None, 0.01),
            [(2, 9, 37)],
            [(37,)],
        ),
        "partial norm_rope": (
            lambda x, w: kernels.norm_rope(x, w, 0.01, *turns(x, 3)),
            lambda x, w: rope(norm(x, w), 3),
            [heads],
            [(22,)],
        ),
        "split_heads, partial": (
            lambda x: kernels.split_heads(2 * x, heads, 2, (None, None), 0.01, *turns(x, 3)),
            lambda x: [rope(y, 3) for y in by_head(2 * x)[:2]] + [by_head(2 * x)[2]],
            [(38, 7 * 22)],
            [],
        ),
        "attention, scale": (
            lambda *qkv: kernels.attention(*qkv, None, AttentionOptions(0.2)),
            lambda *qkv: attend(*qkv, None, 0.2),
            [(2, 70, 6, 10), keys, keys],
            [],
        ),
        "attention, cap, cached": (
            lambda *qkv: kernels.attention(*qkv, None, AttentionOptions(softcap=50.0)),
            lambda *qkv: attend(*qkv, cap=50.0),
            [(2, 3, 6, 10), keys, keys],
            [],
        ),
        "attention, every option, narrow values": (
            lambda q, k, v, sinks: kernels.attention(q, k, v, documents, AttentionOptions(0.4, 1.5), sinks),
            lambda q, k, v, sinks: attend(q, k, v, DOCUMENTS, 0.4, 1.5, sinks),
            [(2, 70, 6, 10), keys, (2, 70, 2, 7)],
            [(6,)],
        ),
        "attention, sparse, every block": (
            lambda *qkv: kernels.attention(
                *qkv, documents, AttentionOptions(sparsity=kernels.Sparsity(16, 4))
            ),
            lambda *qkv: attend(*qkv, DOCUMENTS),
            [(2, 70, 6, 10), keys, keys],
            [],
        ),
        "grouped_linear, bias": (
            lambda x, w, b: kernels.joined_grouped_linear(x, [w], counts, b),
            lambda x, w, b: torch.einsum("ti,toi->to", x, w[experts]) + b[experts],
            [x],
            [(3, 23, 37), (3, 23)],
        ),
        "head_loss, cap": (
            lambda x, w: fused_loss(x, w, 0.1, cap=2.0)[:2],
            lambda x, w: plain_loss(x, w, 0.1, 2.0)[:2],
            [x],
            [(131, 37)],
        ),
        "attention, cached": (
            lambda *qkv: kernels.attention(*qkv, None),
            attend,
            [(2, 3, 6, 10), keys, keys],
            [],
        ),
        "grouped_linear": (
            lambda x, w: kernels.grouped_linear(x, w, counts),
            lambda x, w: torch.einsum("ti,toi->to", x, w[experts]),
            [x],
            [(3, 23, 37)],
        ),
        "permute": (lambda x: kernels.permute(x, slots, 33), lambda x: routes.sum(1).T @ x, [x], []),
        "combine": (
            lambda y, gates: kernels.combine(y, slots, gates.to(accumulation_dtype(y.dtype))),
            lambda y, gates: torch.einsum("tkr,tk,rd->td", routes, gates, y),
            [(33, 37), (19, 2)],
            [],
        ),
    }
    for name, first in {"causal": None, "documents": DOCUMENTS, "window": WINDOW}.items():
        here = first if first is None else first.to(device)
        table[f"attention, {name}"] = (
            lambda *qkv, first=here: kernels.attention(*qkv, first),
            lambda *qkv, first=first: attend(*qkv, first),
            [(2, 70, 6, 10), keys, keys],
            [],
        )
    for z_loss in 0.0, 0.1:
        table[f"head_loss, z={z_loss}"] = (
            lambda x, w, z=z_loss: fused_loss(x, w, z)[:2],
            lambda x, w, z=z_loss: plain_loss(x, w, z)[:2],
            [x],
            [(131, 37)],
        )
    return table


def leaves(activations, weights, dtype, preset=True, device=CPU):
    """Strided activations, then weights, whose gradients are already 1 if `preset`."""
    torch.manual_seed(0)
    xs = [torch.randn(*shape[:-1], shape[-1] + 2).to(device, dtype)[..., 1:-1] for shape in activations]
    ws = [(0.3 * torch.randn(shape)).to(device, dtype).requires_grad_() for shape in weights]
    for weight in ws if preset else []:
        weight.grad_dtype = accumulation_dtype(dtype)
        weight.grad = torch.ones_like(weight, dtype=weight.grad_dtype)
    return [x.requires_grad_() for x in xs] + ws


def outcome(op, inputs):
    before = [0 if x.grad is None else x.grad.clone() for x in inputs]
    results = op(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    roots = [y for y in results if y.requires_grad]
    seeds = [
        torch.arange(y.numel(), device=y.device).cos().bfloat16().view(y.shape).to(y.dtype) for y in roots
    ]
    torch.autograd.backward(roots, seeds)
    return results + [x.grad - start for x, start in zip(inputs, before, strict=True)]


def assert_matches(name, dtype, preset=True, wrap=lambda op: op):
    op, formula, *shapes = cases()[name]
    inputs = leaves(*shapes, dtype, preset)
    exact = outcome(formula, [x.detach().double().requires_grad_() for x in inputs])
    for index, (got, wanted) in enumerate(zip(outcome(wrap(op), inputs), exact, strict=True)):
        assert got.shape == wanted.shape
        assert (got - wanted).norm() <= TOLERANCES[dtype] * wanted.norm(), (name, index)


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setitem(head.CHUNK_TOKENS, "cpu", 8)


@pytest.mark.parametrize("name", cases())
@pytest.mark.parametrize("choice", ["auto", "reference"])
def test_values_and_gradients(name, choice):
    for dtype, preset in itertools.product(TOLERANCES, (True, False)):
        use_kernels(choice, dtype)
        assert_matches(name, dtype, preset)


def test_recomputation_adds_each_gradient_once():
    use_kernels("auto", torch.float32)
    for name in cases():
        if not name.startswith("head_loss"):  # which works in forward, and is never recomputed
            assert_matches(
                name, torch.float32, wrap=lambda op: lambda *xs: checkpoint(op, *xs, use_reentrant=False)
            )


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in cases() if not name.startswith("head_loss")])
def test_compiles_as_one_graph(name):
    use_kernels("auto", torch.float32)
    torch.compiler.reset()
    assert_matches(
        name, torch.float32, wrap=lambda op: torch.compile(op, fullgraph=True, backend="aot_eager")
    )


@pytest.mark.parametrize("choice", ["auto", "reference"])
def test_needs_no_values_on_meta_and_fake_tensors(choice):
    use_kernels(choice, torch.float32)
    meta = torch.device("meta")
    for name, (op, _, *shapes) in cases().items():
        wanted = [(y.shape, y.dtype) for y in outcome(op, leaves(*shapes, torch.float32))]
        on_meta = outcome(cases(meta)[name][0], leaves(*shapes, torch.float32, device=meta))
        assert [(y.shape, y.dtype) for y in on_meta] == wanted, name
        with FakeTensorMode(allow_non_fake_inputs=True):
            fake = outcome(op, leaves(*shapes, torch.float32))
        assert [(y.shape, y.dtype) for y in fake] == wanted, name


@pytest.mark.parametrize("unscaled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_padding_the_vocabulary_never_shows(monkeypatch, dtype, unscaled):
    monkeypatch.setattr(head, "WANTS_PADDING", {"cpu"})
    use_kernels("auto", dtype)
    x, exact = leaves([(19, 37)], [(131, 37)], dtype, preset=False)
    weights, sums = F.pad(exact.detach(), (0, 0, 0, 125)), torch.zeros(256, 37, dtype=dtype)
    weight = torch.nn.Parameter(weights[:131])
    weight.grad, scale = sums[:131], torch.tensor(0.25, dtype=dtype)
    wanted = plain_loss(x, exact, 0.1)[0]
    found = kernels.head_loss(
        x,
        weight,
        TARGETS,
        scale,
        kernels.CrossEntropy(0.1),
        kernels.VocabularyShard(Group(), len(weight), 0, 125),
        unscaled,
    ).objective
    found.backward()
    torch.testing.assert_close(
        [found, x.grad, weight.grad], [wanted, *torch.autograd.grad(wanted, [x, exact])]
    )
    assert not sums[131:].any()


def test_a_factor_on_the_loss_reaches_the_weight_too():
    use_kernels("auto", torch.float64)
    found, wanted = (
        outcome(
            lambda *xs, loss=loss: 0.3 * loss(*xs, 0.1)[0], leaves([(19, 37)], [(131, 37)], torch.float64)
        )
        for loss in (fused_loss, plain_loss)
    )
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("cap", [None, 15.0])
def test_scoring_finds_the_top_logit_and_leaves_gradients_alone(cap):
    use_kernels("auto", torch.float32)
    x, weight = leaves([(19, 37)], [(131, 37)], torch.float32)
    with torch.no_grad():
        x[::2] = 5 * weight[TARGETS[::2]]
        loss, (_, losses, is_top) = fused_loss(x, weight, 0.0, cap=cap), plain_loss(x, weight, 0.0, cap)
    assert torch.equal(loss.is_top, is_top) and 0 < is_top.sum() < 17
    torch.testing.assert_close(loss.losses, losses)
    assert (weight.grad == 1).all()


def split_vocabulary(world):
    head.CHUNK_TOKENS["cpu"], rows = 8, (slice(0, 64), slice(64, 65), slice(65, 131))[world.rank]
    group = world.group("tensor", [[0, 1, 2]])
    choices = ("auto", torch.float64), ("auto", torch.float32), ("reference", torch.float64)
    for (choice, dtype), cap in itertools.product(choices, (None, 2.0)):
        use_kernels(choice, dtype)
        x, whole = leaves([(19, 37)], [(131, 37)], dtype, preset=False)
        wanted = outcome(
            lambda *xs, cap=cap: plain_loss(*xs, 0.1, cap)[:2],
            [y.detach().clone().requires_grad_() for y in (x, whole)],
        )
        got = outcome(
            lambda *xs, cap=cap: fused_loss(*xs, 0.1, rows.start, group, cap)[:2],
            [x, whole[rows].detach().requires_grad_()],
        )
        group.all_reduce(got[2]).wait()
        torch.testing.assert_close(got, [*wanted[:3], wanted[3][rows]])


def test_a_vocabulary_split_unevenly_over_ranks():
    run_ranks(3, split_vocabulary, strict=True)


def split_sequence(world):
    group = world.group("context", [[0, 1]])
    own = [position for chunk in zigzag(24, 2, world.rank) for position in chunk]
    for choice, window in itertools.product(("auto", "reference"), (None, 5)):  # the ring, and the halo
        use_kernels(choice, torch.float64)
        first = window and (torch.arange(24, dtype=torch.int32) - window + 1).clamp_min(0).expand(2, -1)
        *qkv, sinks = leaves([(2, 24, 4, 10), (2, 24, 2, 10), (2, 24, 2, 7)], [(4,)], torch.float64, False)
        whole, seed = (
            attend(*qkv, first, 0.4, 1.5, sinks),
            torch.randn(2, 24, 4, 7, dtype=torch.float64),
        )
        *wanted, wanted_sinks = torch.autograd.grad(whole, [*qkv, sinks], seed)
        parts, own_first = [x[:, own].detach().requires_grad_() for x in qkv], window and first[:, own]
        out = ContextParallel(group).attention(*parts, own_first, window, AttentionOptions(0.4, 1.5), sinks)
        *found, found_sinks = torch.autograd.grad(out, [*parts, sinks], seed[:, own])
        group.all_reduce(found_sinks).wait()
        torch.testing.assert_close(
            [out, *found, found_sinks],
            [*(x[:, own] for x in (whole, *wanted)), wanted_sinks],
            rtol=0,
            atol=1e-12,
        )


def test_every_option_of_attention_on_a_split_sequence():
    run_ranks(2, split_sequence, strict=True)


def test_tables_wider_than_a_head_are_refused():
    use_kernels("auto", torch.float32)
    x = torch.ones(2, 19, 3, 20)
    with pytest.raises(ValueError, match="11 angles, for heads of 20"):
        kernels.norm_rope(x, None, 0.01, *turns(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_blocks_of_keys_merge_into_whole_attention(dtype):
    """As in ring attention: queries meet the earlier keys, which some cannot see, and then their own."""
    use_kernels("auto", dtype)
    q, k, v = leaves([(2, 30, 6, 10), (2, 70, 2, 10), (2, 70, 2, 10)], [], dtype)
    first = DOCUMENTS[:, 40:]
    wanted = outcome(lambda *qkv: attend(*qkv, first), [q, k, v])
    q, k, v = q.detach(), k.detach(), v.detach()
    blocks = [(k[:, :40], v[:, :40], first, 40), (k[:, 40:], v[:, 40:], first - 40, 0)]
    (out_a, lse_a), (out_b, lse_b) = (
        attention_forward(q, k, v, first, KernelOptions(offset)) for k, v, first, offset in blocks
    )
    assert (lse_a[0, :, -1] == -math.inf).all() and (out_a[0, -1] == 0).all()
    lse = torch.logaddexp(lse_a, lse_b)
    out = out_a * (lse_a - lse).exp().mT[..., None] + out_b * (lse_b - lse).exp().mT[..., None]
    seed = torch.arange(out.numel()).cos().bfloat16().view(out.shape).to(dtype)
    dq, dk, dv = zip(
        *(
            attention_backward(seed, q, k, v, out, lse, first, KernelOptions(offset))
            for k, v, first, offset in blocks
        ),
        strict=True,
    )
    torch.testing.assert_close([out, sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)], wanted)


@pytest.mark.parametrize("choice", ["auto", "reference"])
def test_experts_with_no_rows(choice):
    use_kernels(choice, torch.float32)
    x, gates, weight = leaves([(4, 5), (4, 2)], [(3, 5, 5)], torch.float32)
    slots, counts = torch.full((4, 2), -1), torch.zeros(3, dtype=torch.int64)
    hidden = kernels.grouped_linear(kernels.permute(x, slots, 0), weight, counts)
    y = kernels.combine(kernels.joined_swiglu(hidden.repeat(1, 2)), slots, gates)
    y.sum().backward()
    assert y.shape == (4, 5) and not (y.any() or x.grad.any() or gates.grad.any() or (weight.grad - 1).any())


def test_dropout_keeps_its_share_with_no_pattern():
    hashed = torch.randint(-(2**63), 2**63 - 1, (500,), generator=torch.Generator().manual_seed(0))
    keys = torch.cat([hashed, hashed ^ 1 << 40])  # the upper half counts too
    kept = dropout_mask(kernels.Dropout(0.3, keys), 1000).double()
    assert kept.mean() == pytest.approx(0.7, abs=2e-3)
    for lines in kept, kept.T:
        assert (lines.mean(1) - 0.7).abs().max() < 0.07
        assert (lines.corrcoef() - torch.eye(1000)).abs().max() < 0.2
