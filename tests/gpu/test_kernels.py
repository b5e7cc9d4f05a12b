"""check.py on a GPU; and, anywhere, that it needs nothing but torch and Triton."""

import os
import subprocess
import sys

import pytest
import torch

from pretrain.doctor.kernels import sample_faults
from pretrain.kernels.ops.swiglu import plain_joined_swiglu
from tests.gpu import check

BARE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["pydantic", "rich", "pytest", "hydra", "omegaconf", "transformers"]))
script = runpy.run_path(sys.argv[1])
assert len(list(script["checks"](script["torch"].device("cpu"), "cuda"))) > 50
sys.exit(script["main"]())
"""


@pytest.mark.gpu
def test_every_kernel_on_the_gpu():
    result = subprocess.run([sys.executable, check.__file__], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_check_starts_on_a_bare_machine_and_admits_to_finding_no_gpu():
    pytest.importorskip("triton")
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", BARE, check.__file__]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 2, result.stderr
    assert "sees no GPU" in result.stderr


def test_the_check_reports_a_wrong_kernel_and_one_that_raises(capsys):
    def faults(kernel):
        return lambda: sample_faults("swiglu_forward", kernel, torch.device("cpu"), torch.float32)

    sound = "sound", faults(plain_joined_swiglu)
    assert check.report([sound]) == 0
    assert (
        check.report(
            [
                ("wrong", faults(lambda joined: torch.mul(*joined.chunk(2, -1)))),
                ("raising", faults(lambda joined: joined.dot(joined))),
                sound,
            ]
        )
        == 1
    )
    output = capsys.readouterr().out
    assert "FAILED   wrong: an error of" in output and "FAILED   raising: RuntimeError" in output
