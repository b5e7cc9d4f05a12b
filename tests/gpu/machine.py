"""Prints as JSON what the report needs to know of this machine. It exits 2 where there is no GPU.

This is a process of its own, since CUDA would hold some of the GPU's memory for as long as the report runs.
"""

import json
import os
import sys
from importlib import metadata

import torch

from pretrain.doctor.kernels import checks


def versions():
    libraries = {
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
        "ROCm": torch.version.hip,
        "cuDNN": torch.backends.cudnn.version(),
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())),
        "Triton": getattr(sys.modules.get("triton"), "__version__", None),
        "torchtitan": next((package.version for package in metadata.distributions(name="torchtitan")), None),
    }
    return {name: version for name, version in libraries.items() if version}


def main():
    if not torch.cuda.is_available():
        print(
            f"torch {torch.__version__} sees no GPU, so nothing was checked. "
            "`make test-null-gpu` runs the GPU path without one.",
            file=sys.stderr,
        )
        return 2
    device = torch.device("cuda", 0)
    machine = {
        "gpu": torch.cuda.get_device_name(device),
        "gpus": torch.cuda.device_count(),
        "gib": torch.cuda.get_device_properties(device).total_memory / 2**30,
        "cores": len(os.sched_getaffinity(0)),
        "is_null": bool(os.environ.get("NULL_GPU")),
        "kernel_checks": [title for title, _ in checks(device)],  # this imports Triton
        "versions": versions(),
    }
    print(json.dumps(machine))
    return 0


if __name__ == "__main__":
    sys.exit(main())
