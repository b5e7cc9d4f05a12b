"""Each Triton kernel through the real compilers, which refuse much that the interpreter accepts."""

import re

import pytest
import torch

from pretrain.kernels.ops.attention import KernelOptions
from pretrain.kernels.samples import ALIGNED
from tests.support import triton
from tests.support.triton import FP8, FP8_PRODUCTS, GROUPED, KERNELS, TARGETS, WITH_OPTIONS

pytest.importorskip("triton")
ATTENTION = ["attention_forward", "attention_backward"]
PRODUCTS = [*ATTENTION, "symmetric_matmul", *GROUPED]
NORMS = ["add_rms_norm_forward", "rms_norm_backward"]
TENSOR_CORES = {"sm_90": "wgmma", "sm_100": "tcgen05", "gfx942": "v_mfma"}


def assert_sound(binaries, target):
    assert binaries
    for kernel, needs, assembly in binaries:
        assert needs["shared"] <= TARGETS[target][1], kernel
        assert (needs.get("tmem_size") or 0) <= 512, kernel  # sm_100's columns of tensor memory
        assert not re.search(r"\b(atom|red)\.global|_atomic_", assembly), f"{kernel} would not repeat"


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_within_shared_memory(target):
    with triton.worker(triton.compile_for, target) as run:
        assert_sound(run(triton.compiled, KERNELS - FP8, torch.bfloat16, *ALIGNED), target)
        products = run(triton.compiled, [*PRODUCTS, "orthogonalize_"], torch.bfloat16, *ALIGNED)
        if target in ("sm_90", "sm_100"):
            engine = run(triton.compiled, GROUPED, torch.bfloat16, *ALIGNED, True)
            assert len(engine) == 3 and all("cp.async.bulk.tensor" in assembly for *_, assembly in engine)
            products += engine
        assert_sound(products, target)
        for kernel, _, assembly in products:
            assert TENSOR_CORES.get(target, "mma.sync") in assembly, kernel
        # The most that each kind of tile holds: fp32, heads of 256, and wide rows.
        assert_sound(run(triton.compiled, PRODUCTS, torch.float32, *ALIGNED), target)
        assert_sound(run(triton.compiled, ATTENTION, torch.bfloat16, 16, 512), target)
        assert_sound(run(triton.compiled, NORMS, torch.bfloat16, 2, 16384), target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_options_compile(target):
    with triton.worker(triton.compile_for, target) as run:
        assert_sound(run(triton.compiled, WITH_OPTIONS, torch.bfloat16, *ALIGNED, False, True), target)
        if target == "sm_90":
            assert_sound(run(triton.compiled, GROUPED[:1], torch.bfloat16, *ALIGNED, True, True), target)


@pytest.mark.slow
def test_aligned_samples_take_few_binaries_and_keep_vector_loads():
    """The vocabulary of these samples is odd, and their heads are some of a joined projection."""
    most = {
        "loss_and_gradient_": 1,
        "soft_statistics": 1,
        "distilled_gradient_": 1,
        "norm_rope_forward_": 3,
        "swiglu_backward": 1,
        "attention_forward": 2,
        "decode_weights_": 1,
    }
    with triton.worker(triton.compile_for, "sm_90") as run:
        for name, count in most.items():
            binaries = run(triton.compiled, [name], torch.bfloat16, *ALIGNED)
            assert len(binaries) <= count, name
            assert any(
                re.search(r"ld\.global\S*\.v[24]\.|cp\.async", assembly) for *_, assembly in binaries
            ), name


@pytest.mark.slow
def test_masked_attention_spills_less_than_the_version_that_an_h100_timed():
    """That one's key gradient spilled 304 bytes a thread, at head size 128 with Triton 3.6."""
    q, k, v = torch.zeros(1, 256, 8, 128, dtype=torch.bfloat16).split([4, 2, 2], 2)
    first = torch.zeros(1, 256, dtype=torch.int32)
    call = q, q, k, v, q, torch.zeros(1, 4, 256), first, KernelOptions(0)
    with triton.worker(triton.compile_for, "sm_90") as run:
        spills = run(triton.spilled_bytes, "attention_backward", call)
    assert spills["_key_gradient"] <= 256
    assert spills["_query_gradient"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "width"), [(37, 83), (1, 1)])
def test_odd_sizes_compile(rows, width):
    """Triton turns an argument of 1 into a constant, which is another type."""
    with triton.worker(triton.compile_for, "sm_90") as run:
        assert_sound(run(triton.compiled, KERNELS - FP8, torch.bfloat16, rows, width), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_100"])
def test_the_fp8_casts_and_products_compile_to_the_hardwares_own(target):
    with triton.worker(triton.compile_for, target) as run:
        for size in [ALIGNED, (37, 83), (1, 1)] if target == "sm_90" else [ALIGNED]:
            binaries = run(triton.compiled, sorted(FP8), torch.bfloat16, *size)
            assert all(needs["shared"] <= TARGETS[target][1] for _, needs, _ in binaries)
            products = run(triton.compiled, FP8_PRODUCTS, torch.bfloat16, *size)
            assert_sound(products, target)
            for kernel, _, assembly in products:
                assert TENSOR_CORES.get(target, "mma.sync") in assembly, kernel
            source = "f16x2" if target == "sm_89" else "f32"  # there Triton goes through fp16
            for kind in "e4m3", "e5m2":
                assert any(f"cvt.rn.satfinite.{kind}x2.{source}" in assembly for *_, assembly in binaries)
