"""The C++ primitives against float64, at sizes that cross every block's edge."""

import itertools
import platform
import random
import resource
import shutil

import pytest
import torch

from pretrain import kernels
from pretrain.config.newton_schulz import coefficients
from pretrain.engine.engine import Engine
from pretrain.kernels import check
from pretrain.kernels.backends.cpu import build, wrappers
from pretrain.kernels.backends.cpu.wrappers import KERNELS
from pretrain.kernels.ops.activations import ACTIVATIONS, GATED
from pretrain.kernels.ops.attention import KernelOptions
from pretrain.kernels.registry import current
from pretrain.optim.optimizer import Optimizer
from tests.support.configs import random_batch, small_config
from tests.support.kernels import use_kernels
from tests.support.ranks import run_ranks

CPU, FP32, BF16 = torch.device("cpu"), torch.float32, torch.bfloat16
pytestmark = pytest.mark.skipif(not any(map(shutil.which, build.COMPILERS)), reason="needs a C++ compiler")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def assert_all_match(dtype, rows, width):
    for name, kernel in KERNELS.items():
        samples = check.Samples(CPU, dtype, rows, width)
        for index, call in enumerate(samples.calls(name) + samples.calls_with_options(name)):
            assert check.compare(name, kernel, call) is None, (name, index)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_every_kernel_is_installed(dtype):
    use_kernels("auto", dtype)
    assert current().offered.keys() == KERNELS.keys()
    assert not any(check.disagreement(name, kernel, CPU, dtype) for name, kernel in KERNELS.items())


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (7, 16), (64, 128), (131, 201)])
def test_against_float64(dtype, rows, width):
    assert_all_match(dtype, rows, width)


@pytest.mark.parametrize("has_amx", [False, True])
def test_either_kind_of_processor(has_amx, monkeypatch):
    monkeypatch.setattr(wrappers, "_AMX", has_amx)
    assert_all_match(BF16, 13, 21)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for other x86 processors")
@pytest.mark.parametrize("processor", ["-march=x86-64", "-march=haswell"])
def test_narrower_vectors(processor, monkeypatch):
    if "haswell" in processor and not torch.cpu._is_avx2_supported():
        pytest.skip("needs AVX2")
    library = build.library(processor)
    monkeypatch.setattr(build, "library", lambda: library)
    for dtype, size in itertools.product((FP32, BF16), ((7, 5), (131, 301))):
        assert_all_match(dtype, *size)


@pytest.mark.parametrize(("dtype", "result"), [(FP32, FP32), (BF16, FP32), (BF16, BF16)])
def test_products_of_any_size_and_stride_touch_only_their_result(dtype, result, threads, monkeypatch):
    monkeypatch.setattr(wrappers, "_AMX", False)
    choose = random.Random(0)
    torch.manual_seed(0)

    def view(rows, columns, kinds, dtype=dtype):
        """Surrounded by NaN, which shows any read past an edge."""
        kind = choose.choice(kinds)
        frame = torch.full((rows + 2, 2 * columns + choose.choice([3, 4])), torch.nan, dtype=dtype)
        frame = frame.T.contiguous().T if kind == "columns" else frame
        inside = frame[1:-1, 1 : 2 * columns : 2] if kind == "neither" else frame[1:-1, 1 : columns + 1]
        return inside.normal_(), frame

    for _ in range(60):
        threads(choose.choice([1, 2, 3]))
        m, n, k = (choose.choice([1, 6, 17, 49, 64, 100, 385, 401, 790, 1537]) for _ in range(3))
        m = max(m, 6)
        (a, _), (b, _) = (view(*shape, ["rows", "columns", "neither"]) for shape in ((m, k), (k, n)))
        (out, frame), accumulate = view(m, n, ["rows"], result), choose.random() < 0.5
        wanted = a.double() @ b.double() + accumulate * out.double()
        assert KERNELS["matmul_into_"](out, a, b, accumulate) is None
        rounding = 2**-8 * wanted.abs() * (result == BF16)  # once, however deep the sum
        assert ((out - wanted).abs() - rounding).max() < 1e-5 * k**0.5
        assert frame.isfinite().sum() == out.numel()


def test_mixed_precisions_never_reach_the_tiles():
    wide, narrow = torch.ones(8, 8), torch.ones(8, 8, dtype=BF16)
    for name, call in [
        ("matmul", (wide, narrow, None, 1.0, 0.0)),
        ("matmul_into_", (narrow, wide, wide, False)),
        (
            "attention_forward",
            (wide[None, None], wide[None, None], narrow[None, None], None, KernelOptions(0)),
        ),
    ]:
        with pytest.raises(AssertionError, match="overrun"):
            KERNELS[name](*call)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_tiles_of_every_size_round_alike(dtype):
    """Which tile an element falls in depends on the number of threads."""
    samples = check.Samples(CPU, dtype)
    a, b, add = samples.values(6, 100), samples.values(100, 64), samples.sums(6, 64)

    def corner(rows, columns):
        out = torch.empty(rows, columns)
        wrappers._multiply(out, a[:rows], b[:, :columns], add[:rows, :columns], 0.3, 1.7)
        return out

    for rows, columns in itertools.product(range(1, 7), range(4, 65, 4)):
        assert torch.equal(corner(rows, columns), corner(6, 64)[:rows, :columns]), (rows, columns)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_the_same_bits_on_any_number_of_threads(dtype, threads, monkeypatch):
    monkeypatch.setattr(wrappers, "_AMX", False)

    def results(count):
        threads(count)
        found = []
        for name in "matmul", "matmul_into_", "orthogonalize_":
            for call in check.Samples(CPU, dtype, 401, 803).calls(name):
                found += check._outcome(KERNELS[name], call)
        return found

    assert all(map(torch.equal, results(1), results(3)))


def test_attention_split_by_query_head(threads):
    threads(3)  # more than divide the key heads
    for dtype in FP32, BF16:
        assert check.disagreement("attention_backward", KERNELS["attention_backward"], CPU, dtype) is None


def test_a_matrix_gets_the_same_bits_alone_or_among_others(threads):
    threads(2)
    use_kernels("auto", FP32)
    together = list(torch.randn(6, 150, 203, generator=torch.Generator().manual_seed(0)))
    alone = together[0].clone()
    for matrices in together, alone:
        kernels.newton_schulz_(matrices, coefficients("simple", None), FP32)
    assert torch.equal(together[0], alone)


def test_extreme_values():
    x = torch.tensor([[-1e4, -200, -87, -20, 0, 1e-30, 20, 87, 200, 1e4]])
    targets = torch.tensor([0])
    for name, call in [
        ("swiglu_forward", (torch.cat([x, torch.ones_like(x)], 1),)),
        ("swiglu_backward", (torch.ones_like(x), torch.cat([x, torch.ones_like(x)], 1))),
        ("logit_statistics", (x, targets)),
        ("logit_statistics", (x - 2e4, targets)),
        ("logit_statistics", (x, targets, 30.0)),
        ("logit_statistics", (x / 1e4, targets, 1e6)),
        *(("activation_forward", (x, kind, 7.0)) for kind in ACTIVATIONS),
        *(("activation_backward", (torch.ones_like(x), x, kind, 7.0)) for kind in ACTIVATIONS[2:]),
        *(("activation_backward", (torch.ones(1, 5), x, kind, 20.0)) for kind in GATED),
    ]:
        exact = check._outcome(check.PLAIN[name], check.tree_map(check._in_float64, call))
        torch.testing.assert_close(check._outcome(KERNELS[name], call), exact, check_dtype=False)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_a_nan_is_never_hidden(dtype):
    """The guard against divergence reads the loss and the gradient norm."""
    x = torch.ones(8, 20, dtype=dtype)
    x[3, 17] = torch.nan
    ones, heads = torch.ones_like(x), x.view(1, 8, 1, 20)
    assert KERNELS["logit_statistics"](x, torch.zeros(8, dtype=torch.int64))[1, 3].isnan()
    assert KERNELS["swiglu_forward"](torch.cat([x, ones], 1))[3, 17].isnan()
    assert KERNELS["logit_statistics"](x, torch.zeros(8, dtype=torch.int64), 30.0)[1, 3].isnan()
    for kind, pair in itertools.product(ACTIVATIONS, ([x, ones], [ones, x])):
        assert KERNELS["activation_forward"](torch.cat(pair, 1), kind, 7.0)[3].isnan().any()
    assert KERNELS["rms_norm_forward"](x, ones[0], 1e-5)[3].isnan().all()
    out, _ = KERNELS["attention_forward"](
        torch.ones_like(heads), heads, torch.ones_like(heads), None, KernelOptions(0)
    )
    assert out[0, 3:].isnan().all()
    assert KERNELS["sum_of_squares"](x.float().flatten()).isnan()


def page_faults_of_each_step(world):
    sizes = {"model.vocab_size": 20_000, "data.seq_len": 256, "train.global_batch": 2, "model.layers": 1}
    config = small_config(**sizes, **{"train.precision": "fp32"})
    engine = Engine(config, world)
    engine.initialize()
    optimizer, faults = Optimizer(engine), []
    for step in range(1, 10):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        optimizer.step(0.01, engine.forward_backward(random_batch(config, step, range(2))).grad_norm, step)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return faults


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_steps_reuse_their_memory():
    (faults,) = run_ranks(1, page_faults_of_each_step)
    assert sorted(faults)[4] < 200  # the logits alone cover 10,000 pages
