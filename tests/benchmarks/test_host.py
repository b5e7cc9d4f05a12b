import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_optimizers_products_do_not_grow_with_the_depth():
    """In a process of its own, since the benchmark leaves Triton with kernels that do nothing."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "benchmarks.host", "--rounds", "1"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    dense, deep_dense, sparse, deep_sparse = re.findall(r"\(([\d,]+) matmuls\)", result.stdout)
    assert dense == deep_dense != "0"
    assert sparse == deep_sparse != "0"
