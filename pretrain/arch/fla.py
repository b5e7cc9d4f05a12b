"""When the recurrences run in fla-core's kernels on a GPU. `plan` must know, and imports no torch."""

import functools
import importlib.metadata
import re

LEAST_TRITON = (3, 7, 1)  # earlier ones miscompile them for Hopper and Blackwell (fla issues 640 and 983)
WIDEST_KEY = 256


def installed(package: str) -> str | None:
    """Its version."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def fla_lacks() -> str | None:
    """What must be installed before they can run."""
    if not installed("fla-core"):
        return "fla-core: pip install 'pretrain[fla]'"
    triton = installed("triton")  # AMD's has another name
    if triton and tuple(map(int, re.findall(r"\d+", triton))) < LEAST_TRITON:
        return f"a torch with Triton 3.7.1 or later, in place of {triton}"
    return None


def suits_fla(key_dim: int, value_dim: int) -> bool:
    return key_dim <= WIDEST_KEY and key_dim % 16 == value_dim % 16 == 0
