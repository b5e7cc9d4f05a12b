"""Installs a CUDA build of torch without NVIDIA's libraries, and builds the driver that takes their place."""

import hashlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

DRIVER_SOURCES = Path(__file__).parent / "driver"
DRIVER = "libcuda.so.1"
HEADER_WHEELS = ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"]

NVIDIA_LIBRARY = re.compile(r"NEEDED.*\[(lib(?:cu|nv|nccl)[^\]]*)\]")
NVIDIA_SYMBOL = re.compile(
    r" U ((?:__cuda|cu[A-Z]|cuda[A-Z]|cu(?:blas|dnn|fft|file|pti|rand|solver|sparse)"
    r"|p?nccl|nv(?:rtc|ml|shmem|Jit|tx))\w*)(?:@(\S+))?"
)
# torch opens these by name while it runs, so its binaries do not list them.
OPENED_LIBRARIES = [
    "libcusolver.so.12",
    "libnvidia-ml.so.1",
    "libnvJitLink.so.13",
    "libnvrtc.so.13",
    "libnvrtc-builtins.so.13",
]
OPENED_SYMBOLS = [
    "nvmlInit_v2",
    "nvmlDeviceGetComputeRunningProcesses",
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlDeviceGetHandleByPciBusId_v2",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlSystemGetCudaDriverVersion_v2",
]


def install_torch(home, version):
    """Returns the folder that holds that torch and its Triton."""
    site = home / version / "site"
    with _creating(site) as draft:
        if draft:
            _pip_install(draft, f"torch==={version}")  # with "==", pip would prefer a CPU build
            _pip_install(draft, requirement(draft, "triton"))
    return site


def requirement(site, name):
    """What the torch in `site` asks of a package, such as "triton==3.6.0"."""
    (torch,) = importlib.metadata.distributions(name="torch", path=[str(site)])
    return next(line.partition(";")[0] for line in torch.requires if line.startswith(name))


def build_driver(home, site):
    """Returns a folder with a stand-in for each of NVIDIA's libraries. Changed sources get a new one."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for source in sorted(DRIVER_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    folder = site.parent / f"driver-{digest.hexdigest()[:12]}"
    with _creating(folder) as draft:
        if draft:
            headers = _install_headers(home)
            symbols, libraries = _needs_of_torch(site)
            _compile_driver(draft, headers, symbols | _driver_api(headers))
            for library, symbol_versions in libraries.items():
                _link_empty_library(draft, library, symbol_versions)
            (draft / "libcuda.so").symlink_to(DRIVER)
            # torch preloads the first nvidia/cu13/lib on sys.path, which must not be the environment's own.
            (draft / "nvidia" / "cu13").mkdir(parents=True)
            (draft / "nvidia" / "cu13" / "lib").symlink_to("../..")
    return folder


@contextmanager
def _creating(folder):
    """Yields an empty draft that then becomes `folder`, or None if that exists. A failure leaves no half."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if folder.exists():
            yield None
            return
        print(f"Preparing {folder}", file=sys.stderr)
        draft = Path(f"{folder}.draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        yield draft
        draft.rename(folder)


def _run(*command, stdin=None):
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


def _pip_install(target, *requirements):
    options = ["--quiet", "--no-deps", "--no-compile", "--target", target]
    _run(sys.executable, "-m", "pip", "install", *options, *requirements)


def _install_headers(home):
    folder = home / "cuda-headers"
    with _creating(folder) as draft:
        if draft:
            _pip_install(draft, *HEADER_WHEELS)
    return folder / "nvidia" / "cu13" / "include"


def _needs_of_torch(site):
    """The symbols that torch takes from NVIDIA's libraries, and each library's symbol versions."""
    symbols = set(OPENED_SYMBOLS)
    libraries = {name: set() for name in OPENED_LIBRARIES}
    for binary in (site / "torch" / "lib").glob("*.so"):
        for name in NVIDIA_LIBRARY.findall(_run("readelf", "--dynamic", binary)):
            libraries.setdefault(name, set())
        for symbol, version in NVIDIA_SYMBOL.findall(_run("nm", "--dynamic", "--undefined-only", binary)):
            symbols.add(symbol)
            if version:  # all but NVSHMEM name their symbol version after their library
                library = "libnvshmem_host.so.3" if version == "NVSHMEM" else version
                libraries.setdefault(library, set()).add(version)
    libraries.pop(DRIVER, None)
    return symbols, libraries


def _driver_api(headers):
    """Triton and torch look these up while they run."""
    names = re.findall(r"CUDAAPI (cu\w+)\(", (headers / "cuda.h").read_text())
    return {*names, *(f"{name}_v2" for name in names)}


def _compile_driver(folder, headers, symbols):
    """Each symbol gets a weak body that returns success, which the sources override where it matters."""
    defaults = folder / "defaults.o"
    bodies = "".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in sorted(symbols))
    _run("gcc", "-c", "-fPIC", "-x", "c", "-", "-o", defaults, stdin=bodies)

    # As one translation unit, the headers are parsed only once.
    includes = "".join(f'#include "{source}"\n' for source in sorted(DRIVER_SOURCES.glob("*.cpp")))
    options = ["-std=c++17", "-O1", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden", "-isystem", headers]
    output = [f"-Wl,-soname,{DRIVER}", "-o", folder / DRIVER]
    _run("g++", *options, *output, defaults, "-x", "c++", "-", stdin=includes)


def _link_empty_library(folder, name, symbol_versions):
    """It satisfies the loader, which then finds the symbols themselves in the driver."""
    script = folder / "versions.map"
    script.write_text("".join(f"{version} {{ }};\n" for version in symbol_versions or ["UNUSED"]))
    options = [f"-Wl,-soname,{name}", f"-Wl,--version-script={script}", "-Wl,--no-as-needed"]
    _run("gcc", "-shared", *options, folder / DRIVER, "-x", "c", "-", "-o", folder / name, stdin="")
