import json
import shutil
import time
from pathlib import Path

import pytest

from pretrain.config import Config
from pretrain.report.goodput import time_spent
from pretrain.run import records
from pretrain.run.directory import RunDirectory
from pretrain.train import loop, rank, validation
from pretrain.train.state import Run
from tests.support.runs import Workplace, call


class Clock:
    """Stands still, but for what a test says that each piece of work takes."""

    def __init__(self, monkeypatch):
        self.now, self.monkeypatch = 1e9, monkeypatch
        for module in ("run.directory", "preflight.job", "train.logging.metrics", "train.validation"):
            monkeypatch.setattr(f"pretrain.{module}.time", self)

    def time(self):
        return self.now

    perf_counter = time

    def __getattr__(self, name):
        return getattr(time, name)

    def takes(self, owner, name, seconds):
        def slowed(*arguments, **keywords):
            self.now += seconds
            return work(*arguments, **keywords)

        work = getattr(owner, name)
        self.monkeypatch.setattr(owner, name, slowed)


class Killed(BaseException):
    pass


def test_a_run_with_known_times(tmp_path, monkeypatch):
    place, clock = Workplace(tmp_path), Clock(monkeypatch)
    clock.takes(Run, "__init__", 100)
    clock.takes(Run, "batch", 1)
    clock.takes(Run, "_check_weights", 10)
    clock.takes(Run, "roll_back", 30)
    clock.takes(validation, "evaluate", 7)
    rate, spike, mishaps = loop.learning_rate, rank.Guard._judge, {"kill": 6, "spike": 8}

    def or_killed(config, step, *totals):
        if mishaps.get("kill") == step and mishaps.pop("kill"):
            raise Killed
        return rate(config, step, *totals)

    def or_spiked(guard, step, *values):
        is_due = mishaps.get("spike") == step and mishaps.pop("spike")
        return ("rollback", "A spike.") if is_due else spike(guard, step, *values)

    monkeypatch.setattr(loop, "learning_rate", or_killed)
    monkeypatch.setattr(rank.Guard, "_judge", or_spiked)
    keys = ("checkpoint.every=3", "data.holdout=2", "guard.on_spike=rollback", "guard.rewind=0")
    with pytest.raises(Killed):
        place.train("a", *keys)
    clock.now += 1000
    place.resume("a")
    clock.now += 5000
    place.resume("a")  # already done, so this is no part of the run

    # The saves after steps 3 and 6 were followed by steps that were lost: 4 and 5, and 7 and 8.
    known = {"steps": 8, "start_up": 200, "lost": 12 + 42, "saving": 10, "evaluation": 14, "waiting": 1000}
    status = json.loads(call("status", tmp_path / "a", "--json").stdout)
    assert status["seconds"] == pytest.approx(known) and status["goodput"] == pytest.approx(8 / 1286)
    assert "0.6% of 0:21:26; start-up 15.6%" in call("status", tmp_path / "a").stdout
    call("report", tmp_path / "a")
    assert "<td>1,286 s</td><td>0.6%</td><td>15.6%</td>" in (tmp_path / "a/report.html").read_text()


def test_saves_skips_a_frozen_rank_and_a_rollback_by_hand(tmp_path):
    run = RunDirectory(tmp_path)
    run.write_config(Config())
    events = [
        {"kind": "start", "step": 0, "time": 110, "began": 100},
        {"kind": "frozen", "step": 3, "time": 180},
        {"kind": "start", "step": 3, "time": 185, "began": 100, "last_step_time": 120},  # the same launcher
        {"kind": "rollback", "step": 4, "time": 900, "last_step_time": 195},
        {"kind": "start", "step": 4, "time": 1003, "began": 1000, "last_step_time": 187},
    ]
    lines = [
        {"step": 1, "time": 112, "tokens_per_s": 4},
        {"step": 2, "time": 118, "tokens_per_s": 8 / 6, "save_seconds": 4},
        {"step": 3, "time": 120, "tokens_per_s": 4, "skipped": True},
        {"step": 4, "time": 187, "tokens_per_s": 4},
        {"step": 5, "time": 1010, "tokens_per_s": 4, "val_loss": 3.0},  # as the first release wrote it
    ]
    run.events_file.write_text("".join(map(records.as_line, events)))
    run.metrics_file.write_text(
        "".join(records.as_line(each | {"tokens": 8 * each["step"]}) for each in lines)
    )
    known = {"steps": 8, "start_up": 18, "lost": 2 + 60 + 8, "saving": 4, "evaluation": 5, "waiting": 805}
    assert time_spent(run) == known and sum(known.values()) == 1010 - 100


def test_a_start_that_fails_before_its_first_step_is_start_up(tmp_path):
    run = RunDirectory(tmp_path)
    events = [
        {"kind": "frozen", "step": 0, "time": 130, "began": 100},
        {"kind": "start", "step": 0, "time": 140, "began": 135},  # whose node then goes down
        {"kind": "error", "step": 0, "time": 1020, "began": 1000},
    ]
    run.events_file.write_text("".join(map(records.as_line, events)))
    spent = time_spent(run)
    assert (spent["start_up"], spent["waiting"], spent["lost"]) == (30 + 5 + 20, 5 + 860, 0)


def test_a_released_run_has_its_goodput_and_its_size(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "samples/run-v1/run", tmp_path / "run")
    status = json.loads(call("status", run, "--json").stdout)
    assert status["goodput"] == pytest.approx((16 / 17.443 + 16 / 201.12) / (8.494 - 7.093), abs=0.002)
    first = next(RunDirectory(run).metrics())
    assert status["parameters"] == 1152 and status["flops"] > 32 * 6 * 600 and "flops" not in first
    (compared,) = json.loads(call("compare", run, "--json").stdout)["runs"]
    assert compared["flops"] == status["flops"]
