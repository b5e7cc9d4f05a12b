"""Runs Python on the null GPU, and installs what that needs.

python -m tests.null_gpu.launch newest -m pytest tests/null_gpu
python -m tests.null_gpu.launch oldest -m pretrain train +experiment=tiny train.steps=5
"""

import argparse
import os
import sys
from pathlib import Path

from tests.null_gpu import install

CHECKOUT = Path(__file__).parents[2]
TORCH_VERSIONS = {"oldest": "2.11.0", "newest": "2.14.1"}


def environment(version):
    home = Path(os.environ.get("NULL_HOME") or CHECKOUT / "build" / "null-gpu").resolve()
    site = install.install_torch(home, version)
    driver = install.build_driver(home, site)
    caches = home / version
    import_path = [site, driver, Path(__file__).parent / "startup", CHECKOUT, os.environ.get("PYTHONPATH")]

    defaults = {
        "NULL_CUDNN": _library_version(site, "nvidia-cudnn"),
        "NULL_NCCL": _library_version(site, "nvidia-nccl"),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    required = {
        "NULL_GPU": "1",
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in import_path if folder),
        "PYTHONDONTWRITEBYTECODE": "",  # or each process would compile torch's Python anew
        "LD_PRELOAD": str(driver / install.DRIVER),
        "LD_LIBRARY_PATH": str(driver),
        "TRITON_LIBCUDA_PATH": str(driver),
        # Every kernel check passes here, so a real GPU must never read these verdicts, nor what was compiled.
        "XDG_CACHE_HOME": str(caches / "cache"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
    }
    return defaults | dict(os.environ) | required


def _library_version(site, package):
    """The version that torch was built for, numbered as the library does it: 9.19.0 is 91900."""
    major, minor, patch = install.requirement(site, package).partition("==")[2].split(".")[:3]
    return str(10000 * int(major) + 100 * int(minor) + int(patch))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("torch", help="oldest, newest, or a version whose PyPI build is for CUDA 13")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for Python")
    options = parser.parse_args()
    version = TORCH_VERSIONS.get(options.torch, options.torch)
    os.execve(sys.executable, [sys.executable, *options.arguments], environment(version))


if __name__ == "__main__":
    main()
