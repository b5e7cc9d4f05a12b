"""The files of a run directory."""

import json
import random
import shutil
from pathlib import Path

import pytest

from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.run import records
from pretrain.run.directory import RunDirectory, sweep_folders
from tests.support.runs import call

SAMPLE = Path(__file__).parents[1] / "samples" / "run-v1"


@pytest.mark.parametrize("seed", range(10))
def test_records_are_cut_at_any_step_whatever_their_lengths(tmp_path, seed):
    choose, path = random.Random(seed), tmp_path / "metrics.jsonl"
    lines = [{"step": step, "wide": "x" * choose.choice([0, 50, 70_000, 200_000])} for step in range(1, 9)]
    text = "".join(map(records.as_line, lines))
    whole = text[: (size := choose.randrange(len(text) + 1))].count("\n")
    path.write_text(text[:size])
    assert records.last(path) == (lines[whole - 1] if whole else None)
    step = choose.randrange(10)
    records.cut_after(path, step)
    assert path.read_text() == "".join(map(records.as_line, lines[: min(step, whole)]))


@pytest.mark.parametrize("text", ["1e3", "null", "${x}", "a: b", "über 'x' \"y\"\n", "007", "no"])
def test_any_text_survives_config_yaml(tmp_path, text):
    config = Config().replace({"run.dir": str(tmp_path), "wandb.project": text, "optim.eps": 1e-8})
    RunDirectory(tmp_path).write_config(config)
    assert RunDirectory(tmp_path).config() == config


@pytest.mark.parametrize("text", ["", "[", "- 1", "optim: {rl: 1}", "[" * 5000, "a: &a [1]\nb: *a", "\0"])
def test_a_broken_config_yaml_is_named(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=r"config\.yaml"):
        RunDirectory(tmp_path).config()


@pytest.mark.parametrize(
    ("text", "told"),
    [('{"version": 2}', "Upgrade"), ('{"version": 1}', "damaged"), ("{", "damaged"), ("[]", "damaged")],
)
def test_a_newer_or_damaged_history_is_refused(tmp_path, text, told):
    (tmp_path / "history.json").write_text(text)
    with pytest.raises(UserError, match=told):
        RunDirectory(tmp_path).history()


def test_a_sweeps_folders_are_distinct_and_stay_inside():
    jobs = [["x=1", f"data.train={path}"] for path in ("../a", "../a!", "b" * 300)]
    assert sweep_folders(jobs) == ["data.train-..-a", "1", "2"]
    assert sweep_folders([["x=1"]]) == ["0"]


def test_a_run_of_format_1_still_resumes(tmp_path, monkeypatch):
    """It was trained to step 2, rolled back there with two batches skipped, and stopped."""
    monkeypatch.chdir(shutil.copytree(SAMPLE, tmp_path / "sample"))
    expected = json.loads(Path("expected.json").read_text())
    run = RunDirectory("run")
    assert (run.status().state, run.status().step) == ("stopped", 2)
    call(
        "train", "--resume", "run", "data.train=text.txt", "data.cache=cache", "run.allow_change=[data.train]"
    )
    shown = call("data", "show", "run", "--step", 3, "--json").stdout
    assert [json.loads(line)["tokens"] for line in shown.splitlines()] == expected["batch 3"]
    assert [line["loss"] for line in run.metrics()] == pytest.approx(expected["losses"], abs=1e-9)
