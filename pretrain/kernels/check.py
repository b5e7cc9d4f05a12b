"""Compares a backend's kernel with the plain primitive in float64, on small awkward inputs."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from pretrain.kernels.registry import PLAIN, TOLERANCES, Call, Kernel, flat_arguments
from pretrain.kernels.samples import ALIGNED, Samples


def _in_float64(value: Any) -> Any:
    """A tensor is always copied, so that the reference and the kernel never write to the same one."""
    if isinstance(value, torch.dtype):
        return torch.float64
    if not isinstance(value, Tensor):
        return value
    return value.to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)


def _outcome(kernel: Kernel, call: Call) -> list[Tensor] | None:
    """The results, then the arguments, which a kernel may have written to."""
    result = kernel(*call)
    if result is NotImplemented:
        return None
    return [value for value in tree_leaves((result, call)) if isinstance(value, Tensor)]


def compare(name: str, kernel: Kernel, call: Call) -> str | None:
    """What is wrong with the kernel's answer to this call, if anything."""
    # By identity, so that one tensor given twice stays one.
    doubled = {id(value): _in_float64(value) for value in tree_leaves(call)}
    wanted = _outcome(PLAIN[name], tree_map(lambda value: doubled[id(value)], call))
    actual = _outcome(kernel, call)
    if wanted is None or actual is None:
        return None
    slack, exact_in_fp32 = TOLERANCES[name]
    coarse_inputs = any(x.dtype.itemsize == 2 for x in actual) and not exact_in_fp32
    for got, exact in zip(actual, wanted, strict=True):
        if got.shape != exact.shape:
            return f"shape {tuple(got.shape)} instead of {tuple(exact.shape)}"
        if not got.is_floating_point():
            if not torch.equal(got, exact):
                return f"{int((got != exact).sum())} wrong integers among {got.numel()}"
            continue
        tolerance = slack * (2e-2 if coarse_inputs or got.dtype.itemsize == 2 else 2e-5)
        got = got.double()
        exact = exact.double()
        size = exact.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num().item()
        if not torch.allclose(got, exact, rtol=tolerance, atol=tolerance * max(size, 0.1)):
            error = (got - exact)[got != exact].abs().max()
            return f"an error of {error:.2g} among values of about {size:.2g}"
    return None


def flags_of(call: Call) -> str:
    """Which arguments are given. A kernel is compiled for each such pattern."""
    flags = "".join("0" if value is None else "1" for value in flat_arguments(call))
    return flags.rstrip("0")  # options may be left out


def disagreement(
    name: str, kernel: Kernel, device: torch.device, dtype: torch.dtype, odd: bool = True, flags: str = ""
) -> str | None:
    """Tries the samples with these `flags`, or all if none has them."""
    samples = [Samples(device, dtype)] if odd else []
    if device.type == "cuda":  # Triton compiles other code for aligned sizes
        samples.append(Samples(device, dtype, *ALIGNED))
    calls = [call for sample in samples for call in sample.calls(name)]
    if all(flags_of(call) != flags for call in calls):
        calls += [call for sample in samples for call in sample.calls_with_options(name)]
    alike = [call for call in calls if flags_of(call) == flags]
    faults = (compare(name, kernel, call) for call in alike or calls)
    return next(filter(None, faults), None)
