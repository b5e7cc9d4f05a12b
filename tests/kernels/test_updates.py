import pytest
import torch

from pretrain import kernels
from pretrain.config.newton_schulz import PRESETS, coefficients
from pretrain.kernels.check import compare
from pretrain.kernels.ops import newton_schulz, updates
from pretrain.kernels.registry import PLAIN, Kernels
from tests.support.kernels import use_kernels

CPU = torch.device("cpu")


def on_path(path, dtype):
    """`gram` is the plain primitive, which a GPU runs."""
    chosen = (
        Kernels(True)
        if path == "gram"
        else kernels.choose("reference" if path == "reference" else "auto", CPU, dtype, False)
    )
    return chosen.in_use()


def gradient_like(rows, columns):
    """Singular values that fall steeply, to exact zeros. Gaussian matrices hide Gram's instability."""
    torch.manual_seed(0)
    size = min(rows, columns)
    left, right = (torch.linalg.qr(torch.randn(n, size, dtype=torch.float64)).Q for n in (rows, columns))
    values = torch.arange(1.0, size + 1) ** -1.5 * (torch.arange(size) < 0.9 * size)
    return (left * values) @ right.T


def by_singular_values(matrix, steps):
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return (left * values) @ right


@pytest.mark.parametrize("shape", [(67, 131), (131, 67), (97, 97), (1, 9), (9, 1)])
@pytest.mark.parametrize("preset", ["simple", "polar_express"])
@pytest.mark.parametrize("path", ["reference", "gram", "compiled"])
def test_newton_schulz_moves_each_singular_value_by_its_polynomials(shape, preset, path):
    steps = coefficients(preset, None)
    # Eight steep steps blow the rounding in a null direction up to a whole singular value.
    limits = {torch.float64: 1e-10, torch.float32: 2e-4, torch.bfloat16: 0.15}
    limits = limits if preset == "simple" else {torch.float64: 1e-9, torch.float32: 3e-3}
    for dtype, limit in limits.items():
        matrix = gradient_like(*shape).to(dtype)
        wanted = by_singular_values(matrix.double(), steps)
        with on_path(path, dtype):
            kernels.newton_schulz_(matrix, steps, dtype)
        assert (matrix - wanted).norm() < limit * wanted.norm(), dtype


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("path", ["gram", "compiled"])
@pytest.mark.parametrize("shape", [(67, 131), (131, 67), (67, 67)])
def test_every_preset_stays_bounded_in_bf16(preset, path, shape):
    skewed = gradient_like(*shape).float()
    matrices = [skewed, skewed[:, :1] @ skewed[:1]]
    with on_path(path, torch.bfloat16):
        kernels.newton_schulz_(matrices, coefficients(preset, None), torch.bfloat16)
    assert all(0.6 < torch.linalg.matrix_norm(matrix, 2) < 1.25 for matrix in matrices)


@pytest.mark.parametrize("path", ["reference", "gram", "compiled"])
def test_newton_schulz_gives_the_same_bits_whether_or_not_the_matrix_travelled_in_bf16(path):
    at_home = gradient_like(33, 50).float()
    travelled, zero = at_home.bfloat16(), torch.zeros(5, 7)
    with on_path(path, torch.bfloat16):
        kernels.newton_schulz_([at_home, travelled, zero], coefficients("simple", None), torch.bfloat16)
    assert torch.equal(at_home, travelled.float()) and not zero.any()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(33, 70), (70, 33), (40, 40), (192, 192)])
@pytest.mark.parametrize("most", [1, 2, 100])
def test_a_matrix_does_not_depend_on_its_neighbours(dtype, shape, most, monkeypatch):
    """Its place in a stack may move the last bits: a library adds in an order that follows addresses."""
    matrix, steps = gradient_like(*shape).to(dtype), coefficients("simple", None)
    monkeypatch.setattr(newton_schulz, "STACK_ELEMENTS", most * matrix.numel())

    def results(*scales):
        matrices = [matrix * scale for scale in scales]
        with on_path("gram", dtype):
            kernels.newton_schulz_([*matrices, torch.empty(0, 3)], steps, dtype)
        return [each for each, scale in zip(matrices, scales, strict=True) if scale == 1]

    (alone,), tame, wild = results(1), results(2, 1, 3, 1, 4, 1), results(torch.nan, 1, 1e30, 1, 0, 1)
    assert all(map(torch.equal, tame, wild))
    torch.testing.assert_close(wild, 3 * [alone])


def test_products_grow_with_the_stacks_and_not_with_the_matrices(monkeypatch):
    def heights(count):
        seen = []
        with Kernels(
            True, offered={"symmetric_matmul": [lambda a, *rest: seen.append(len(a)) or NotImplemented]}
        ).in_use():
            kernels.newton_schulz_(list(torch.ones(count, 4, 8)), coefficients("simple", None), torch.float32)
        return seen

    products = len(heights(1))
    assert heights(7) == products * [7]
    monkeypatch.setattr(newton_schulz, "STACK_ELEMENTS", 5 * 4 * 8)
    assert heights(7) == products * [5] + products * [2]


def test_the_check_gives_the_plain_primitive_its_own_copy_of_a_float64_argument():
    def call():
        return (
            *torch.arange(6.0, dtype=torch.float64).view(2, 3),
            torch.tensor([1, 1, 1, 1, 1, 0.9, 0.1], dtype=torch.float64),
            True,
        )

    assert compare("muon_momentum_", PLAIN["muon_momentum_"], call()) is None
    assert compare("muon_momentum_", lambda *arguments: None, call())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_adamw_follows_torch(dtype):
    use_kernels("auto", dtype)
    torch.manual_seed(0)
    exact = torch.randn(20_011, dtype=torch.float64)
    master, copy = exact.to(dtype, copy=True), torch.zeros_like(exact, dtype=torch.bfloat16)
    mean, variance = torch.zeros_like(master), torch.zeros_like(master)
    optimizer = torch.optim.AdamW([exact], lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)
    for count in 1, 2, 3:
        grad = torch.randn_like(master)
        exact.grad = 0.5 * grad.double()
        optimizer.step()
        rates = updates.rates(CPU, clip=0.5, lr=0.1, count=count, betas=(0.8, 0.9))
        updates.adamw_(master, grad, mean, variance, rates, 1.0, 0.8, 0.9, 1e-3, 0.2, copy)
    torch.testing.assert_close(master, exact.to(dtype))
    assert torch.equal(copy, master.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_update(dtype, nesterov):
    use_kernels("auto", dtype)
    torch.manual_seed(0)
    grad, momentum, master = torch.randn(3, 20_011, dtype=dtype)
    average = 0.9 * momentum + 0.1 * 0.5 * grad
    direction = 0.9 * average + 0.1 * 0.5 * grad if nesterov else average
    wanted, copy = 0.99 * master - 0.3 * direction, torch.zeros_like(master, dtype=torch.bfloat16)
    rates = updates.rates(CPU, clip=0.5, lr=0.1, count=1, betas=(0, 0), momentum=0.9)
    updates.muon_momentum_(grad, momentum, rates, nesterov)
    updates.apply_update_(master, grad, rates, 1.0, 3.0, 0.1, copy)
    torch.testing.assert_close([momentum, grad, master], [average, direction, wanted])
    assert torch.equal(copy, master.bfloat16())


@pytest.mark.parametrize("count", [0, 1, 200_003])
def test_sum_of_squares_is_float64(count):
    use_kernels("auto", torch.float32)
    flat = 1e30 * torch.arange(1, count + 1).sin()
    torch.testing.assert_close(kernels.sum_of_squares(flat), flat.double().square().sum(), rtol=1e-12, atol=0)
