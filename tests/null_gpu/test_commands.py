"""Each command that uses a device finishes on the null GPU, with its work done there."""

import json
import re

import pytest
import torch

from tests.null_gpu.counters import counting
from tests.support.runs import call, write_text

TINY = ["+experiment=tiny", "data.tokenizer=bytes"]


def on_device(*words, status=0):
    """Returns what the command printed, and what the null GPU counted."""
    with counting() as counts:
        result = call(*words, status=status)
    assert any(name.startswith("kernel: jit ") for name in counts), "no Triton kernel was launched"
    assert "failed its check" not in result.stderr and "not available" not in result.stderr
    return result.stdout, counts


@pytest.fixture
def run(tmp_path):
    text = write_text(tmp_path / "text.jsonl", documents=2000)
    data = [f"data.train={text}", f"data.cache={tmp_path / 'cache'}"]
    on_device("train", *TINY, *data, "train.steps=3", f"run.dir={tmp_path / 'run'}")
    return tmp_path / "run"


def test_eval(run):
    printed, counts = on_device("eval", run, "--json")
    assert json.loads(printed)["tokens"] > 0
    assert not counts["cudnn plans"]


def test_generate(run):
    printed, counts = on_device("generate", run, "--prompt", "sharded", "--max-new-tokens", 4, "--json")
    assert "sharded" in json.dumps(json.loads(printed))
    assert not counts["cudnn plans"]


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_prune(run, tmp_path, method, monkeypatch):
    # These two read whether the factorization failed, and on the null GPU every such flag is true.
    monkeypatch.setattr(torch.linalg, "cholesky", lambda x, **keys: torch.linalg.cholesky_ex(x, **keys).L)
    monkeypatch.setattr(torch, "cholesky_inverse", torch.clone)
    on_device("prune", run, "--method", method, "--sparsity", 0.5, "--out", tmp_path / "pruned")
    assert json.loads(call("inspect", tmp_path / "pruned", "--json").stdout)["tensors"]


def test_verify():
    printed, counts = on_device("verify", *TINY, "--json")
    assert json.loads(printed)["passed"]
    assert counts["replays"]


def test_bench():
    printed, counts = on_device("bench", *TINY, "--json")
    assert "H100" in json.loads(printed)["device"]
    assert counts["replays"]


def test_doctor(tmp_path):
    printed, _ = on_device("doctor", "--dir", tmp_path, "--json", status=1)
    checks = json.loads(printed)["checks"]
    assert [check["name"] for check in checks if not check["passed"]] == ["kernels"]
    # A GPU that computes nothing is found out, by the checks that compare a whole layer with the CPU's.
    problems = [problem["problem"] for check in checks for problem in check["problems"]]
    assert all(re.match("a whole layer.*loss is off by", problem) for problem in problems), problems


def test_scale_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # it draws its plot there
    printed, _ = on_device(
        "scale", "check", *TINY, "--widths", "64,128", "--steps", 2, "--seeds", 1, "--json"
    )
    assert json.loads(printed)["widths"] == [64, 128]
