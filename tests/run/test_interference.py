"""Run directories that are replaced, emptied, full or left half written."""

import errno
import functools
import json
import os
import shutil

import pytest

from pretrain.engine.engine import Engine
from pretrain.run.directory import RunDirectory
from tests.support.ranks import run_cli
from tests.support.runs import call, told_once


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if path.name != "lock"}


def at_step(patch, step, action):
    real = Engine.forward_backward

    def forward_backward(engine, batch):
        if batch.step == step and not engine.world.rank:
            action()
        return real(engine, batch)

    patch.setattr(Engine, "forward_backward", forward_backward)


def swap(folder):
    (folder / "a").rename(folder / "moved")
    shutil.copytree(folder / "other", folder / "a")


def _swap_at_step_3(folder):
    at_step(pytest.MonkeyPatch(), 3, lambda: swap(folder))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_job_whose_directory_is_replaced_stops_and_leaves_the_new_one_alone(place, ranks):
    place.train("other", "optim.lr=0.5", "train.stop_at=1")
    prepare = functools.partial(_swap_at_step_3, place.folder)
    result = run_cli(*place.words("a"), ranks=ranks, prepare=prepare)
    assert result.status == 1 and "taken by another job" in told_once(result)
    assert sorted(map(str, contents(place.folder / "a").values())) == sorted(
        map(str, contents(place.folder / "other").values())
    )


def test_a_removed_directory_is_not_made_again(place, monkeypatch):
    at_step(monkeypatch, 8, lambda: shutil.rmtree(place.folder / "a"))
    assert "removed" in told_once(place.train("a", status=1))
    assert not (place.folder / "a").exists()


def test_a_save_does_not_take_anothers_checkpoint_for_its_own(place, monkeypatch):
    place.train("other", "optim.lr=0.001")
    theirs, ours = (place.folder / name / "checkpoints" for name in ("other", "a"))
    at_step(monkeypatch, 3, lambda: shutil.copytree(theirs, ours))
    assert "another job's checkpoint" in told_once(place.train("a", status=1))


@pytest.mark.parametrize("leaves", ["nothing", "an empty folder", "a dangling link"])
def test_checkpoints_that_were_taken_away_are_missed(place, leaves):
    place.train("a", "train.stop_at=3")
    run, folder = place.run("a"), place.folder / "a" / "checkpoints"
    run.events_file.write_text("".join(run.events_file.read_text().splitlines(True)[:-1]))  # as if killed
    folder.rename(place.folder / "archive")
    if leaves == "an empty folder":
        folder.mkdir()
    elif leaves == "a dangling link":
        folder.symlink_to(place.folder / "unmounted")
    for result in (place.resume("a", status=2), place.train("a", "optim.lr=0.5", status=2)):
        assert str(folder) in told_once(result) and place.column("a", "step") == [1, 2, 3]
    if leaves == "a dangling link":
        (place.folder / "archive").rename(place.folder / "unmounted")
        assert "steps 4 to 8" in place.resume("a").stderr
    else:
        call(*told_once(result).partition("give: pretrain ")[2].split())
        assert "steps 1 to 8" in place.resume("a").stderr


@pytest.mark.parametrize(
    ("target", "number"),
    [
        ("pretrain.run.lock.hold", errno.EROFS),
        ("pretrain.run.records.as_line", errno.ENOSPC),
        ("pretrain.run.directory.write_versioned", errno.ENOSPC),
    ],
)
def test_a_rollback_that_cannot_write_changes_nothing(place, monkeypatch, target, number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    place.train("a", "train.stop_at=2")
    before = contents(place.folder / "a")
    monkeypatch.setattr(target, fail)
    message = told_once(call("rollback", place.folder / "a", "--to", 0, status=1))
    assert os.strerror(number) in message and "Nothing was rolled back" in message
    assert contents(place.folder / "a") == before


def test_the_next_start_mends_what_a_kill_left(place):
    place.train("a", "train.stop_at=2")
    run = RunDirectory(place.folder / "a")
    with run.events_file.open("a") as file:
        file.write('{"time": 1, "ki')
    (run.path / ".status.json.0a1b2c3d.partial").touch()
    (run.path / ".tokenizer-x" / "new").mkdir(parents=True)
    (run.path / "checkpoints" / ".step-00000003.partial").mkdir()
    place.resume("a", "train.stop_at=2")
    kinds = [json.loads(line)["kind"] for line in run.events_file.read_text().splitlines()]
    assert kinds == ["start", "save", "end", "end"] and not list(run.path.rglob(".*"))


def test_average_takes_a_runs_last_checkpoints(place):
    place.train("a", "checkpoint.every=3")
    run, out = place.folder / "a", place.folder / "out"
    assert "--last" in call("average", run, "--out", out / "one").stderr
    assert "Use --last 3" in told_once(call("average", run, "--last", 4, "--out", out / "no", status=2))
    call("average", run, "--last", 2, "--out", out / "last")
    call("average", place.checkpoint("a", 6), place.checkpoint("a", 8), "--out", out / "named")
    assert place.state("out/last") == place.state("out/named") != place.state("out/one")


def test_an_impossible_mfu_is_left_out(place, monkeypatch):
    monkeypatch.setattr("pretrain.train.logging.metrics.peak_flops", lambda *arguments: 1.0)
    assert "MFU" not in place.train("a", "train.stop_at=1").stderr and place.column("a", "mfu") == [None]


def test_waiting_for_a_core_does_not_lower_the_peak(monkeypatch):
    import torch

    from pretrain.kernels import peak

    clocks = {"perf_counter": 0.0, "process_time": 0.0}

    def product(*_):
        clocks["perf_counter"] += 0.05
        clocks["process_time"] += 0.01

    for name in clocks:
        monkeypatch.setattr(peak.time, name, functools.partial(clocks.get, name))
    monkeypatch.setattr(peak, "matmul", product)
    monkeypatch.setattr(torch, "mm", product)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert peak.measured_flops(torch.device("cpu"), torch.float32) == pytest.approx(2 * 768**3 / 0.01)
