"""Triton without a GPU. Each mode needs its own process, since Triton chooses one as it is imported."""

import contextlib
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from pretrain.kernels.backends.fla import FLA
from pretrain.kernels.check import compare
from pretrain.kernels.registry import PLAIN, Kernels
from pretrain.kernels.samples import Samples

CPU = torch.device("cpu")
TARGETS = {  # Triton's target, and the bytes of shared memory that a block may have
    "sm_80": (("cuda", 80, 32), 163 * 1024),
    "sm_89": (("cuda", 89, 32), 99 * 1024),
    "sm_90": (("cuda", 90, 32), 227 * 1024),
    "sm_100": (("cuda", 100, 32), 227 * 1024),
    "gfx942": (("hip", "gfx942", 64), 64 * 1024),
}
KERNELS = PLAIN.keys() - {
    "matmul",
    "matmul_into_",
    "scaled_matmul_",
    "orthogonalize_",
    *FLA,  # fla-core's
}  # cuBLAS's; bf16 alone
FP8_PRODUCTS = ["scaled_grouped_matmul_", "scaled_grouped_weight_gradient_"]
# From sm_89 on. The casts have atomics.
FP8 = {"quantize", "swiglu_forward_with_maxima", "swiglu_backward_with_maxima", *FP8_PRODUCTS}
WITH_OPTIONS = sorted(
    name
    for name in KERNELS
    if name.startswith(("attention_", "norm_rope_", "logit_", "loss_", "grouped_m", "rms_"))
)
GROUPED = ["grouped_matmul", "grouped_weight_gradient_"]


@contextlib.contextmanager
def worker(setup, *arguments):
    """Yields run(function, *arguments), which calls a top-level function in a process that ran `setup`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), setup, arguments) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def offered(shared_memory=None, tma=False):
    from pretrain.kernels.backends import triton
    from pretrain.kernels.backends.triton import tma as engine

    if shared_memory:
        triton.tiles.shared_memory = lambda device: shared_memory
    return {name: getattr(engine, name) for name in GROUPED} if tma else triton.load(CPU)


def interpret():
    """Start the interpreter, and teach it a GPU's bf16: its own truncates, and multiplies the raw bits.

    It also lacks TMA's addition.
    """
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    def fp8_dtype(dtype):
        return torch.float8_e5m2 if dtype == tl.float8e5 else torch.float8_e4m3fn

    def widened(builder, x):
        if x.dtype.is_fp8():
            return torch.tensor(x.data).view(fp8_dtype(x.dtype)).float().numpy()
        return builder.cast_impl(x, tl.float32).data

    def convert(data, source, target, rounding):
        if target.is_fp8():  # a GPU rounds to the nearest, and saturates
            dtype = fp8_dtype(target)
            top = torch.finfo(dtype).max
            return torch.tensor(data).clamp(-top, top).to(dtype).view(torch.uint8).numpy()
        if source == tl.bfloat16:
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return torch.tensor(data).bfloat16().view(torch.uint16).numpy()

    def dot(builder, a, b, total, *options):
        a, b = (widened(builder, x) for x in (a, b))
        return interpreter.TensorHandle(a @ b + total.data, tl.float32)

    def add(builder, kind, descriptor, value, indices):
        assert kind == interpreter._ir.DESCRIPTOR_REDUCE_KIND.ADD
        before = builder.create_descriptor_load(descriptor, indices, None, None)
        return builder.create_descriptor_store(descriptor, builder.create_fadd(before, value), indices)

    interpreter.InterpreterBuilder.create_descriptor_reduce = add
    interpreter._convert_float, interpreter.InterpreterBuilder.create_dot = convert, dot
    np.seterr(all="ignore")  # masked lanes may overflow


def sample_faults(name, dtype, rows, width, shared_memory, tma=False):
    calls = Samples(CPU, dtype, rows, width).calls(name)
    return [call_fault(name, call, shared_memory, tma) for call in calls]


def option_faults(name, dtype, rows, width, shared_memory, tma=False):
    calls = Samples(CPU, dtype, rows, width).calls_with_options(name)
    assert calls
    return [call_fault(name, call, shared_memory, tma) for call in calls]


def call_fault(name, call, shared_memory, tma=False):
    """As `compare`, but declining is a fault too, and so is a result that is not contiguous."""

    def strict(*arguments):
        results = offered(shared_memory, tma)[name](*arguments)
        assert results is not NotImplemented or (name == "quantize" and not arguments[0].numel())
        if results is NotImplemented:
            return results
        assert all(x is None or x.is_contiguous() for x in (results if type(results) is tuple else [results]))
        return results

    return compare(name, strict, call)


def with_kernels(function, *arguments):
    """function(*arguments), with the ops running on the Triton kernels."""
    with Kernels(True, CPU, offered={name: [x] for name, x in offered(64 * 1024).items()}).in_use():
        return function(*arguments)


@contextlib.contextmanager
def only_last_programs(count):
    """The interpreter would take days over a huge tensor, so run just the end of each grid."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    launch, program_id, skipped = GridExecutor.__call__, InterpreterBuilder.create_get_program_id, 0

    def shortened(executor, *arguments, **options):
        nonlocal skipped
        skipped = max(executor.grid[0] - count, 0)
        executor.grid = executor.grid[0] - skipped, *executor.grid[1:]
        return launch(executor, *arguments, **options)

    def shifted(builder, axis):
        handle = program_id(builder, axis)
        handle.data += skipped * (axis == 0)
        return handle

    with (
        patch.object(GridExecutor, "__call__", shortened),
        patch.object(InterpreterBuilder, "create_get_program_id", shifted),
    ):
        yield


_compiled = {}


def compile_for(target):
    """Make every launch compile for the target instead, with the very hints that its arguments give."""
    import triton
    from triton.backends.compiler import GPUTarget

    def compile_only(kernel, *arguments, grid, warmup, **options):
        binary = run(kernel, *arguments, grid=grid, warmup=True, **options)
        _compiled[binary.hash] = binary

    description, shared_memory = TARGETS[target]
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*description),
        utils=SimpleNamespace(get_device_properties=lambda device: {"max_shared_mem": shared_memory}),
    )
    triton.runtime.driver.set_active(driver)
    run, triton.JITFunction.run = triton.JITFunction.run, compile_only


def compiled(names, dtype, rows, width, tma=False, options=False):
    """For each binary that these samples launch: its kernel, the compiler's metadata, and its assembly."""
    _compiled.clear()
    for name in names:
        samples = Samples(CPU, dtype, rows, width)
        for call in samples.calls_with_options(name) if options else samples.calls(name):
            assert offered(None, tma)[name](*call) is not NotImplemented
    return [
        (f"{x.src.fn.__module__}.{x.name}", x.metadata._asdict(), x.asm.get("ptx") or x.asm["amdgcn"])
        for x in _compiled.values()
    ]


def spilled_bytes(name, call):
    """For each kernel that this call launches on an NVIDIA target, the bytes of stack in a thread."""
    from triton import knobs

    _compiled.clear()
    offered()[name](*call)
    spills = {}
    for binary in _compiled.values():
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        spills[binary.name] = int(re.search(r"STACK:(\d+)", usage)[1])
    return spills
