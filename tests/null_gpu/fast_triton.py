"""While NULL_FAST is set, Triton checks a kernel's arguments and launches it, but compiles nothing."""

import ctypes
import functools
import os

from tests.null_gpu.counters import driver

driver.cuLaunchKernel.argtypes = [ctypes.c_void_p, *7 * [ctypes.c_uint], *3 * [ctypes.c_void_p]]
WARP_SIZE = 32


@functools.cache
def install():
    import torch
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    compile_and_run = JITFunction.run

    def run(kernel, *arguments, **named):
        if not os.environ.get("NULL_FAST"):
            return compile_and_run(kernel, *arguments, **named)
        return launch_uncompiled(kernel, *arguments, **named)

    def launch_uncompiled(kernel, *arguments, grid, warmup, num_warps=4, num_stages=3, num_ctas=1, **named):
        bound = kernel.signature.bind(*arguments, **named).arguments
        grid = grid(bound) if callable(grid) else grid
        for name, value in bound.items():
            tensor = getattr(value, "base", value)  # a descriptor holds its tensor there
            if isinstance(tensor, torch.Tensor) and not tensor.is_cuda:
                raise ValueError(f"{name} of {kernel.__name__} cannot be accessed from Triton (cpu tensor?)")
        if not all(grid):
            return
        grid = (*grid, 1, 1)[:3]
        block = (WARP_SIZE * num_warps, 1, 1)
        stream = torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())
        if error := driver.cuLaunchKernel(_handle(kernel.__name__), *grid, *block, 0, stream, None, None):
            raise RuntimeError(f"Triton Error [CUDA]: null GPU error {error}")

    def run_untuned(tuner, *arguments, **named):
        """fla-core's kernels are autotuned, and nothing here takes any time."""
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        return tuner.fn.run(*arguments, **named, **tuner.prune_configs(named)[0].all_kwargs())

    JITFunction.run = run
    Autotuner.run = run_untuned


@functools.cache
def _handle(name):
    handle = ctypes.c_void_p()
    driver.cuModuleGetFunction(ctypes.byref(handle), None, name.encode())
    return handle
