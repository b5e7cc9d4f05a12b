"""The fp8 linear against a float64 model of the same rounding, which uses no fp8 type."""

import math

import pytest
import torch

from pretrain import kernels
from pretrain.kernels.backends import vendor
from pretrain.kernels.ops import fp8
from pretrain.kernels.ops.fp8 import Fp8Linear, swiglu_between
from pretrain.kernels.registry import Kernels

CPU = torch.device("cpu")
FORMATS = {
    False: (448, 3, -6),
    True: (57344, 2, -14),
}  # the top, bits of mantissa, and the least normal exponent
CHOICES = {
    "plain": lambda: Kernels(True, CPU),
    "tuned": lambda: kernels.choose("auto", CPU, torch.bfloat16, False),
    "torch's product": lambda: Kernels(True, CPU, offered={"scaled_matmul_": [vendor.scaled_matmul_]}),
}


def rounded(x, gradient=False):
    (top, bits, least), x = FORMATS[gradient], x.detach().double()
    boost = 2.0 ** math.floor(math.log2(top / max(x.abs().max().item(), 1e-30)))
    step = 2.0 ** ((x * boost).abs().log2().floor().clamp(min=least) - bits)
    return (x * boost / step).round() * step / boost


def new_linear():
    counts = torch.zeros(3, 2, dtype=torch.float64)
    return Fp8Linear({}, "weight", counts), counts


def products(x, weight, grad, linear=None):
    x, weight = x.clone().requires_grad_(), torch.nn.Parameter(weight.clone())
    weight.grad_dtype, weight.grad = torch.float32, torch.zeros(weight.shape)
    out = kernels.joined_linear(x, [weight], (), linear or new_linear()[0])
    out.backward(grad)
    return out, x.grad, weight.grad


def operands(tokens, inputs, outputs):
    torch.manual_seed(0)
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    return [
        (torch.randn(shape) * size).bfloat16() for shape, size in zip(shapes, (3, 0.02, 1e-6), strict=True)
    ]


def assert_products_match(x, weight, grad):
    exact_x, exact_weight, exact_grad = rounded(x), rounded(weight), rounded(grad, True)
    wanted = exact_x @ exact_weight.T, exact_grad @ exact_weight, exact_grad.T @ exact_x
    for found, exact in zip(products(x, weight, grad), wanted, strict=True):
        torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=1e-6 * exact.abs().max().item())


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("sizes", [(64, 128, 144), (37, 72, 43), (1, 128, 128)])
def test_each_product_matches_float64(choice, sizes):
    with CHOICES[choice]().in_use():
        assert_products_match(*operands(*sizes))


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("which", range(3))
def test_zeros_one_huge_value_and_one_that_is_not_finite(choice, which):
    with CHOICES[choice]().in_use():
        for value in 0, 1e30, math.inf, math.nan:
            tensors = operands(32, 128, 128)
            tensors[which][(3, 5) if value else ...] = value
            if math.isfinite(value):
                assert_products_match(*tensors)
            else:  # the forward product leaves out the gradient, the input's x, and the weight's the weight
                spoilt = [each.isnan().all().item() for each in products(*tensors)]
                assert spoilt == [which != 2, which != 0, which != 1]


@pytest.mark.parametrize("seed", range(6))
def test_the_cast_gives_the_same_numbers_however_a_tensor_is_split(seed):
    torch.manual_seed(seed)
    gradient, counts = seed % 2 == 1, torch.zeros(2, dtype=torch.float64)
    x = (
        (1 + torch.rand(90, 70)) * 2.0 ** torch.linspace(-11, 0, 90)[:, None] * 10.0 ** (seed - 3)
    ).bfloat16()

    def values(part):
        plain, transposed, scale = fp8.quantize(part, None, gradient, counts)
        assert torch.equal(plain.float().T, transposed.float()) and math.frexp(scale)[0] == 0.5
        return (plain.double() * scale)[: len(part), : part.shape[1]]

    assert torch.equal(values(x), rounded(x, gradient))
    for axis in 0, 1:
        edges = sorted(torch.randint(1, 70, (3,)).tolist())
        assert torch.equal(torch.cat([values(part) for part in x.tensor_split(edges, axis)], axis), values(x))
    assert counts[0] == 0


def test_underflow_is_counted_by_role_and_a_weight_is_cast_once():
    (x, weight, grad), (linear, counts) = operands(32, 128, 128), new_linear()
    x[0, 0] = 1e5
    for _ in range(2):
        products(x, weight, grad, linear)
    lost = [((rounded(each, each is grad) == 0) & (each != 0)).sum().item() for each in (x, weight, grad)]
    assert lost[0] > 100
    assert counts.tolist() == [[2 * lost[0], 2 * 32 * 128], [lost[1], 128 * 128], [2 * lost[2], 2 * 32 * 128]]


def test_swiglu_hands_on_its_maxima_and_only_fp8_copies_are_saved(monkeypatch):
    x, gate_up, _ = operands(32, 128, 256)
    down, given, quantize = operands(32, 128, 128)[1], [], fp8.quantize
    monkeypatch.setattr(
        fp8, "quantize", lambda x, maxima, *rest: given.append(maxima) or quantize(x, maxima, *rest)
    )

    def outcome(activation):
        before, after = new_linear()[0], new_linear()[0]
        leaves, saved = [each.clone().requires_grad_() for each in (x, gate_up, down)], []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each) or each, lambda each: each
        ):
            hidden = activation(before, after, kernels.joined_linear(leaves[0], leaves[1:2], (), before))
            out = kernels.joined_linear(hidden, leaves[2:], (), after)
        activations = [(each.dtype, each.numel()) for each in saved if each.dim() and 32 in each.shape]
        assert activations == [
            (torch.float8_e4m3fn, 32 * 128),
            (torch.bfloat16, 32 * 256),
            (torch.float8_e4m3fn, 32 * 128),
        ]
        return out, *torch.autograd.grad(out.float().square().sum(), leaves)

    with Kernels(True, CPU).in_use():
        fused = outcome(swiglu_between)
        assert sum(maxima is not None for maxima in given) == 2
        apart = outcome(lambda before, after, joined: kernels.joined_swiglu(joined))
    assert all(map(torch.equal, fused, apart))
    with Kernels(True, CPU).in_use():  # a write in between outdates the maxima
        fused = outcome(lambda *given: swiglu_between(*given).mul_(8))
        apart = outcome(lambda before, after, joined: kernels.joined_swiglu(joined).mul_(8))
    assert all(map(torch.equal, fused, apart))
