"""Chooses the kernels for a device, and checks each one there before trusting it."""

import contextlib
import functools
import hashlib
import importlib
import logging
import os
import sys
from pathlib import Path
from typing import Literal

import torch

from pretrain.arch.fla import installed
from pretrain.kernels.check import disagreement, flags_of
from pretrain.kernels.registry import Call, Kernel, Kernels

log = logging.getLogger("pretrain")  # not the console's, so that this package imports with torch alone

Choice = Literal["auto", "reference"]
# Modules with `load(device) -> {primitive: kernel}`, the preferred one first.
BACKENDS = {"cpu": ["cpu"], "cuda": ["vendor", "triton.tma", "triton", "fla"]}


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 itself. Emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose(
    choice: Choice, device: torch.device, dtype: torch.dtype, deterministic: bool, odd_sizes: bool = True
) -> Kernels:
    """In float64, `auto` runs our gradient formulas over the plain primitives.

    Triton compiles other code where 16 does not divide a size. Without `odd_sizes`, that is not checked.
    """
    if device.type == "cuda":
        torch.use_deterministic_algorithms(deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    else:
        _resolve_vector_math()
    if choice == "reference" or dtype == torch.float64:
        return Kernels(choice == "auto", device, deterministic)
    checker = _checker(device, dtype, deterministic, odd_sizes or device.type != "cuda")
    return Kernels(True, device, deterministic, _offered(device), checker.is_valid)


@functools.cache
def _resolve_vector_math() -> None:
    """MKL 2024 picks a function's kernel at its first call. If threads make that call together, one may run
    a coarser kernel (pytorch/pytorch#188792), and a resumed run would differ. So one thread calls first."""
    for dtype in (torch.float32, torch.float64):
        for name in ("cos", "sin", "exp", "log", "log2", "sqrt", "tanh", "erf"):
            getattr(torch, name)(torch.ones(1, dtype=dtype, device="cpu"))


@functools.cache
def _offered(device: torch.device) -> dict[str, list[Kernel]]:
    kernels: dict[str, list[Kernel]] = {}
    for backend in BACKENDS.get(device.type, []):
        try:
            for name, kernel in (
                importlib.import_module(f"pretrain.kernels.backends.{backend}").load(device).items()
            ):
                kernels.setdefault(name, []).append(kernel)
        except (ImportError, OSError) as error:
            log.warning(
                "The %s kernels are not available: %s. Training continues in plain torch, to the same result "
                "but slower, without their matmuls, attention, and fused norms, loss and updates.",
                backend,
                error,
            )
    return kernels


class Checker:
    """Judges kernels on one device. With a `folder`, a pass is remembered there as an empty file."""

    def __init__(self, device: torch.device, dtype: torch.dtype, odd: bool, folder: Path | None) -> None:
        self._device = device
        self._dtype = dtype
        self._odd = odd
        self._folder = folder
        self._passed: set[tuple[str, Kernel, str]] = set()
        self._failed: set[tuple[str, Kernel]] = set()

    def is_valid(self, name: str, kernel: Kernel, call: Call) -> bool:
        flags = flags_of(call)
        if (name, kernel) not in self._failed and (name, kernel, flags) not in self._passed:
            self._check(name, kernel, flags)
        return (name, kernel) not in self._failed

    def _check(self, name: str, kernel: Kernel, flags: str) -> None:
        source = getattr(kernel, "__module__", "a backend")
        mark = self._folder and self._folder / f"{source}.{name}.{flags}"
        if mark and os.access(mark, os.F_OK):
            self._passed.add((name, kernel, flags))
            return
        if mark:
            log.info("Compiling and checking %s of %s, once for this GPU and these versions.", name, source)
        try:
            fault = disagreement(name, kernel, self._device, self._dtype, self._odd, flags)
        except Exception as error:  # a compiler or driver may raise anything
            fault = f"{type(error).__name__}: {error}"
        if fault:
            log.warning("%s of %s failed its check (%s). A slower one takes its place.", name, source, fault)
            self._failed.add((name, kernel))
            return
        self._passed.add((name, kernel, flags))
        if mark:
            with contextlib.suppress(OSError):  # a home that is full or read-only
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()


@functools.cache
def _checker(device: torch.device, dtype: torch.dtype, deterministic: bool, odd: bool) -> Checker:
    """A CPU's checks take milliseconds, so only a GPU's are remembered."""
    folder = None
    if device.type == "cuda":
        _offered(device)  # imports Triton, where there is one
        with contextlib.suppress(OSError, RuntimeError):
            folder = verdict_folder(_gpu_and_libraries(device), dtype, deterministic, odd)
    return Checker(device, dtype, odd, folder)


def _gpu_and_libraries(device: torch.device) -> list[object]:
    driver = Path("/proc/driver/nvidia/version")
    return [
        torch.cuda.get_device_name(device),
        driver.read_text() if driver.exists() else torch.version.hip,
        torch.__version__,
        torch.backends.cudnn.version(),
        getattr(sys.modules.get("triton"), "__version__", None),
        installed("fla-core"),
    ]


def verdict_folder(*conditions: object) -> Path:
    """Another for each set of conditions, and after any change to this package's source."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    name = hashlib.sha256(repr((conditions, sources)).encode()).hexdigest()[:24]
    return cache / "pretrain" / "kernels" / f"checked-{name}"
