"""`pretrain train` on the default GPU path."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from pretrain.checkpoint.catalog import list_checkpoints
from pretrain.run.directory import RunDirectory
from tests.null_gpu.counters import counting, faults
from tests.support.runs import call, write_text


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-corpus").mkdir()
    write_text(tmp_path / "my-corpus" / "text.jsonl", documents=12000)
    return ["data.train=my-corpus/", "data.tokenizer=bytes", "data.holdout=0.05", "data.cache=cache"]


def run_command(*words, counts_file):
    """In a new process. Returns its log, and what its null GPU counted."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NULL_COUNTS", str(counts_file))
        result = subprocess.run([sys.executable, "-m", "pretrain", *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    by_process = [Counter(json.loads(line)) for line in counts_file.read_text().splitlines()]
    return result.stderr, sum(by_process, Counter())


@pytest.mark.compiles
def test_gpt2_with_compiled_kernels_through_a_stage_an_evaluation_a_save_and_a_resume(corpus, tmp_path):
    """Steps 1 and 5 are eager, 2 and 6 capture, and 3, 4 and 7 replay. So do 8, 9 and 10 after the resume."""
    plan = ["train.steps=10", "data.stages=[{start:5,global_batch:64}]", "eval.every=3", "train.stop_at=7"]
    first = run_command("train", "+experiment=gpt2_124m", *corpus, *plan, counts_file=tmp_path / "first")
    second = run_command("train", "--resume", "runs/gpt2_124m", counts_file=tmp_path / "second")

    for log, counts in first, second:
        assert "Steps are replayed as CUDA graphs." in log
        assert "eagerly" not in log and "failed" not in log and "not available" not in log
        assert not faults(counts)
        assert counts["modules"] >= 10  # each a kernel that Triton compiled
        assert counts["replays"] > counts["captures"] >= 2
    assert first[1]["captures"] > second[1]["captures"]  # the new stage's

    run = RunDirectory(tmp_path / "runs" / "gpt2_124m")
    metrics = [line for line in run.metrics() if line["step"]]
    assert [line["step"] for line in metrics] == list(range(1, 11))
    assert {3, 6, 9} <= {line["step"] for line in metrics if "val_loss" in line}
    assert metrics[-1]["tokens"] == (4 * 512 + 6 * 64) * 1024
    assert [step for step, _ in list_checkpoints(run.path)] == [7, 10]


def test_the_training_loop_adds_no_sync_to_a_step(corpus):
    def counts_of(steps):
        with counting() as counts:
            call("train", "+experiment=tiny", *corpus, f"train.steps={steps}", f"run.dir=runs/{steps}")
        return counts

    counts_of(3)  # checks the kernels
    short = counts_of(4)
    long = counts_of(24)
    assert long["syncs"] - short["syncs"] == 20
    assert long["replays"] - short["replays"] == 2 * 20
    assert long["captures"] == short["captures"]


def test_a_spike_is_traced_between_the_two_graphs(corpus, monkeypatch):
    thresholds = iter([1e9, 1e9, 1e9, -1, 1e9, 1e9])
    monkeypatch.setattr("pretrain.train.guard.spike_threshold", lambda *_: next(thresholds))
    monkeypatch.setattr("pretrain.train.guard.any", lambda tokens: True, raising=False)  # every read gives 0
    with counting() as counts:
        log = call("train", "+experiment=tiny", *corpus, "train.steps=6", "run.dir=runs/a").stderr
    assert "spiked" in log and "eagerly" not in log and not faults(counts)
    assert counts["replays"] >= 2 * 4
