"""Shell completion, `status` on a long or a live run, and TensorBoard."""

import json
import random
import struct
import subprocess

import pytest

from pretrain import console
from pretrain.cli import status
from pretrain.report import goodput
from pretrain.run import records
from pretrain.run.directory import RunDirectory
from tests.report.test_report import made_up_run
from tests.support.runs import call


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pretrain ver", ["verify"]),
        ("pretrain data st", ["stats"]),
        ("pretrain status --w", ["--watch"]),
        ("pretrain train train.mic", ["train.micro_batch="]),
        ("pretrain scale ladder +experiment=speed", ["speedrun", "speedrun_124m"]),
        ("pretrain stop train.mic", []),
    ],
)
def test_bash_completes_commands_keys_and_presets(line, expected):
    script = call("completion", "bash").stdout
    script += "COMP_LINE=$1 COMP_POINT=${#1} COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))\n"
    script += '_pretrain; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash", "-c", script, "-", line], text=True).split() == expected


@pytest.mark.parametrize("seed", range(5))
def test_goodput_parses_few_lines_and_equals_that_of_all(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    now = 1000.0
    lines = []
    events = []
    for step in range(1, 3001):
        if step == 1 or chance.random() < 0.001:
            events.append({"kind": "start", "step": step - 1, "began": now + 5, "time": (now := now + 9)})
        if chance.random() < 0.001:
            events.append({"kind": "rollback", "step": step - 1, "time": (now := now + 4)})
        rare = chance.choice([{}] * 500 + [{"eval_seconds": 2}, {"save_seconds": 0.1}, {"skipped": True}])
        seconds = chance.uniform(0.2, 0.4)
        now += seconds + rare.get("eval_seconds", 0)
        lines.append({"step": step, "tokens": 8 * step, "tokens_per_s": 8 / seconds, "time": now, **rare})
    run = RunDirectory(made_up_run(tmp_path / "a", lines))
    run.events_file.write_text("".join(map(records.as_line, events)))

    parsed = []
    monkeypatch.setattr(records, "parse", lambda line: parsed.append(line) or json.loads(line))
    spent = goodput.time_spent(run)
    assert len(parsed) < 500
    monkeypatch.setattr(goodput, "timed_lines", lambda path, *_: records.read(path))
    assert spent == pytest.approx(goodput.time_spent(run), abs=0.01)


def test_watch_prints_each_change_until_the_run_ends(tmp_path, monkeypatch):
    run = RunDirectory(made_up_run(tmp_path / "a", [{"step": 1, "loss": 2.0}]))
    run.set_status(state="queued")
    changes = [
        lambda: None,
        lambda: records.append(run.metrics_file, {"step": 2, "loss": 1.0}),
        lambda: run.set_status(state="done"),
    ]
    monkeypatch.setattr(status.time, "sleep", lambda seconds: changes.pop(0)())
    shown = map(json.loads, call("status", run.path, "--watch", "--json").stdout.splitlines())
    assert [(report["state"], report["step"]) for report in shown] == [
        ("queued", 1),
        ("queued", 2),
        ("done", 2),
    ]


def test_tensorboard_gets_the_metrics_through_a_resume(place):
    from tensorboardX.proto.event_pb2 import Event

    place.train("a", "log.tensorboard=true", "train.stop_at=3")
    place.resume("a")
    losses = {}
    for file in sorted((place.folder / "a/tensorboard").iterdir()):
        data = file.read_bytes()
        while data:  # a length and its checksum, then the event and its checksum
            (size,) = struct.unpack("<Q", data[:8])
            event = Event.FromString(data[12 : 12 + size])
            if scalars := [value.simple_value for value in event.summary.value if value.tag == "loss"]:
                losses[event.step] = scalars[0]
            data = data[16 + size :]
    assert losses == pytest.approx(dict(enumerate(place.column("a", "loss"), 1)))


def test_a_terminal_gets_live_views(place, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console.console, "_force_terminal", True)
    assert "Done" in place.train("a").stderr
    shown = call("status", place.folder / "a", "--watch").stdout
    assert "8 of 8" in shown and "\x1b[" in shown
