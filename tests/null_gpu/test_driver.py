"""The null GPU itself: it catches planted mistakes, and its clock follows its rules."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pretrain.kernels.backends.triton import elementwise
from pretrain.kernels.choice import verdict_folder
from tests.null_gpu import counters, launch
from tests.null_gpu.counters import GIB, counting, driver
from tests.null_gpu.ranks import as_rank

FP8 = torch.float8_e4m3fn


def on_gpu(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work()
    return graph


def test_none_of_nvidias_own_libraries_is_loaded():
    on_gpu(4, dtype=torch.float32).erfinv()  # torch compiles this op with NVRTC
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    assert not [file for file in mapped if "/site-packages/nvidia/" in file]


def test_a_cpu_tensor_beside_a_gpus():
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu(4) + torch.ones(4)


def test_numpy_of_a_gpu_tensor():
    with pytest.raises(TypeError, match="can't convert cuda"):
        on_gpu(4, dtype=torch.float32).numpy()


@pytest.mark.parametrize("triton", ["fast", pytest.param("compiled", marks=pytest.mark.compiles)])
def test_a_cpu_tensor_into_triton(triton):
    total = on_gpu(64, dtype=torch.float32)
    elementwise.add_into_(total, on_gpu(64, dtype=torch.float32))
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        elementwise.add_into_(total, torch.ones(64))


def scaled_mm(left, right):
    scale = on_gpu(dtype=torch.float32)
    return torch._scaled_mm(left, right, scale, scale, out_dtype=torch.bfloat16)


def test_scaled_mm_with_a_row_major_second_matrix():
    square = on_gpu(32, 32, dtype=FP8)
    scaled_mm(square, square.T)
    with pytest.raises(RuntimeError, match=r"col(umn)?.major"):
        scaled_mm(square, square)


def test_scaled_mm_with_a_depth_that_16_does_not_divide():
    matrix = on_gpu(32, 24, dtype=FP8)
    with pytest.raises(RuntimeError, match="divisible by 16"):
        scaled_mm(matrix, matrix.T)


def test_cudnn_attention_with_strided_features():
    def attend(heads):
        torch.ops.aten._scaled_dot_product_cudnn_attention(heads, heads, heads, None, True, 0.0, True)

    attend(on_gpu(1, 4, 64, 64))
    with pytest.raises(RuntimeError, match="stride"):
        attend(on_gpu(1, 4, 64, 128)[..., ::2])


def test_an_op_with_no_cuda_kernel():
    integers = on_gpu(4, 4, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="not implemented for 'Int'"):
        integers @ integers


IN_A_CAPTURE = """
import os, torch

weight = torch.empty(8, device="cuda", requires_grad=True)
kept_loss = (weight * 2).sum()  # it holds the weight's AccumulateGrad, which belongs to the default stream
side_stream = torch.cuda.Stream()

def an_upload():
    torch.tensor([1.0], device="cuda")

def a_stale_accumulate_grad():
    (weight * 2).sum().backward()

def an_unjoined_stream():
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        weight.detach().zero_()

def no_mistake():
    an_unjoined_stream()
    torch.cuda.current_stream().wait_stream(side_stream)

for work in no_mistake, an_upload, an_unjoined_stream, a_stale_accumulate_grad:
    try:
        with torch.cuda.stream(torch.cuda.current_stream()):
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                work()
    except RuntimeError:
        print(work.__name__, flush=True)
os._exit(0)
"""


def test_mistakes_in_a_capture(monkeypatch):
    """In a process of their own, since a failed capture leaves torch's allocator and generator unusable."""
    monkeypatch.delenv("NULL_FAST")
    result = subprocess.run([sys.executable, "-c", IN_A_CAPTURE], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["an_upload", "an_unjoined_stream", "a_stale_accumulate_grad"]
    assert "illegal: an unjoined stream in a capture" in result.stderr


@pytest.mark.illegal
@pytest.mark.parametrize("waits", [False, True])
def test_memory_that_is_unmapped_under_a_running_graph(waits):
    with as_rank(0, 2), counting() as counts:  # several ranks get expandable segments
        graph = capture(lambda: on_gpu(GIB).zero_())
        graph.replay()
        if waits:
            torch.cuda.synchronize()
        graph.reset()
        torch.cuda.empty_cache()
    assert (counts["bytes unmapped under a running graph"] >= 2 * GIB) != waits
    assert bool(counters.faults(counts)) != waits


def test_the_card_has_the_memory_that_is_asked_for(monkeypatch):
    with pytest.raises(torch.OutOfMemoryError):
        on_gpu(80 * GIB, dtype=torch.uint8)
    monkeypatch.setenv("NULL_GIB", "100")
    assert on_gpu(80 * GIB, dtype=torch.uint8).is_cuda
    torch.cuda.empty_cache()


def test_no_cache_is_shared_with_a_real_gpu(monkeypatch, tmp_path):
    """Not even where the user has named one."""
    caches = ["XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"]
    home = os.path.commonpath([torch.__file__, *(os.environ[name] for name in caches)])
    assert verdict_folder().is_relative_to(home)
    for name in caches:
        monkeypatch.setenv(name, str(tmp_path))
    variables = launch.environment(torch.__version__.partition("+")[0])
    assert os.path.commonpath([torch.__file__, *(variables[name] for name in caches)]) == home
    assert home.endswith(torch.__version__.partition("+")[0])


def simulated_seconds(work):
    def now():
        on_gpu(1).zero_()  # brings the default stream up to the host's time
        torch.cuda.synchronize()
        return driver.null_seconds()

    now()
    start = now()
    work()
    return now() - start


MATMUL_SECONDS = 2 * 8192**3 / 480e12
ALL_REDUCE_SECONDS = 2 * (7 / 8) * (2 * 8192**2) / 360e9 + 15e-6


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("overlaps", [False, True])
def test_the_clock_overlaps_a_collective_only_until_it_is_awaited(overlaps, replayed):
    with as_rank(0, 8):
        matrix = on_gpu(8192, 8192)

        def work():
            pending = dist.all_reduce(matrix, async_op=True)
            if not overlaps:
                pending.wait()
            matrix @ matrix
            pending.wait()

        work()
        run = capture(work).replay if replayed else work
        with counting() as counts:
            seconds = simulated_seconds(run)
    combine = max if overlaps else sum
    assert seconds == pytest.approx(combine([MATMUL_SECONDS, ALL_REDUCE_SECONDS]))
    assert counts["bytes sent"] == 2 * 7 * matrix.nbytes // 8


def test_only_eager_launches_cost_the_host_time(monkeypatch):
    tensor = on_gpu(8)

    def work():
        for _ in range(1000):
            tensor.neg_()

    graph = capture(work)
    monkeypatch.setenv("NULL_LAUNCH_US", "30")
    assert simulated_seconds(work) == pytest.approx(1000 * 30e-6, abs=100e-6)
    assert simulated_seconds(graph.replay) < 100e-6
