"""Nothing that cannot be made again is deleted."""

import json
import random
import shutil

import pytest

from pretrain.engine.engine import Engine
from pretrain.train.state import Run
from tests.support.runs import call, told_once

# At a constant rate, a run may be lengthened.
FLAT = (
    "schedule=constant",
    "schedule.warmup=1",
    "eval.every=0",
    "guard.rewind=0",
)


class Mishaps:
    """The job dies in step `kill`, and its loss spikes in step `spike`."""

    def __init__(self, monkeypatch):
        self.kill = None
        self.spike = None
        real = Engine.forward_backward

        def forward_backward(engine, batch):
            if batch.step == self.kill:
                raise RuntimeError("killed")
            result = real(engine, batch)
            return result._replace(loss=100.0) if batch.step == self.spike else result

        monkeypatch.setattr(Engine, "forward_backward", forward_backward)


@pytest.fixture
def mishaps(monkeypatch):
    return Mishaps(monkeypatch)


def identity(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())["checksum"]


def metric_lines(folder):
    return {
        line for file in folder.rglob("*.jsonl") for line in file.read_text().splitlines() if '"loss"' in line
    }


class Machine:
    """Does what users do, and notes what they would miss. It knows nothing of how retention works."""

    def __init__(self, place, mishaps, seed, monkeypatch):
        self.place = place
        self.mishaps = mishaps
        self.random = random.Random(seed)
        self.steps = 6
        self.precious = {}  # a checkpoint's identity -> why
        self.written = {}  # a step -> the identity of its latest checkpoint
        self.lines = set()
        self.branches = 0
        real = Run._note_save

        def note_save(run, step):
            if run.directory.path.name == "a":
                self.written[step] = identity(self.place.checkpoint("a", step))
            real(run, step)

        monkeypatch.setattr(Run, "_note_save", note_save)

    @property
    def step(self):
        return max(self.place.saved("a"), default=0)

    def train(self):
        choose = self.random.choice
        first = self.step + 1
        if first > self.steps:
            self.steps += choose([3, 5])
        last = min(self.steps, first + choose([2, 5]))
        keep = choose([0, 1, 1, 2, 2])
        keep_every = choose([0, 0, 4])
        self.mishaps.kill = choose([None, None, last])
        self.mishaps.spike = choose([None, None, last - 1])
        before = self.place.saved("a")
        spikes = len(self.place.events("a", "spike"))

        self.place.train(
            "a",
            *FLAT,
            f"train.steps={self.steps}",
            f"train.stop_at={last}",
            f"checkpoint.every={choose([1, 2])}",
            f"checkpoint.keep={keep}",
            f"checkpoint.keep_every={keep_every}",
            "run.allow_change=[train.steps]",
            status=1 if self.mishaps.kill else 0,
        )

        reached = last - 1 if self.mishaps.kill else last
        present = [*before, *(step for step in sorted(self.written) if first <= step <= reached)]
        for step in range(first, reached + 1):
            assert step in self.written or not keep_every or step % keep_every
        for step in present:
            if keep == 0 or (keep_every and step % keep_every == 0):
                self.precious[self.written[step]] = f"step {step} was asked for"
            if step == self.steps:
                self.precious[self.written[step]] = f"step {step} was a finished model"
        for spike in self.place.events("a", "spike")[spikes:]:
            if earlier := [step for step in present if step < spike["step"]]:
                self.precious[self.written[earlier[-1]]] = f"it came before the spike at {spike['step']}"

    def branch(self):
        if not self.step:
            return
        step = self.random.choice(self.place.saved("a"))
        source = self.place.run("a").path if step == self.step else self.place.checkpoint("a", step)
        key = self.random.choice(["checkpoint.load", "model.init_from"])
        self.mishaps.kill = step + 1 if key == "checkpoint.load" else 1
        self.branches += 1
        self.place.train(f"branch-{self.branches}", *FLAT, "train.steps=999", f"{key}={source}", status=1)
        self.precious[self.written[step]] = f"a run began from step {step}"

    def roll_back(self):
        if not self.step:
            return
        step = self.random.choice(self.place.saved("a"))
        call("rollback", self.place.run("a").path, "--to", step, "--skip", self.random.choice([0, 2]))
        self.written = {earlier: name for earlier, name in self.written.items() if earlier <= step}

    def check(self):
        folder = self.place.run("a").path
        present = set(map(identity, folder.glob("checkpoints/*step-*")))
        assert [why for name, why in self.precious.items() if name not in present] == []
        assert self.lines <= metric_lines(folder)
        self.lines = metric_lines(folder)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]
)
def test_no_sequence_of_commands_loses_what_cannot_be_made_again(place, mishaps, monkeypatch, seed):
    machine = Machine(place, mishaps, seed, monkeypatch)
    for action in machine.random.choices([machine.train, machine.branch, machine.roll_back], [5, 1, 1], k=14):
        action()
        machine.check()
    assert machine.precious


def test_only_what_has_a_reason_stays(place, mishaps):
    keys = (*FLAT, "checkpoint.every=2", "checkpoint.keep=1", "checkpoint.keep_every=7")
    mishaps.spike = 12
    place.train("a", *keys, "train.steps=4")
    place.train("a", *keys, "train.steps=20")
    assert place.saved("a") == [4, 7, 10, 14, 20]  # finished, asked for, before the spike, asked for, newest
    assert "spike at step 12" in (place.checkpoint("a", 10) / "keep").read_text()


def test_a_branch_starts_again_from_its_own_source_or_is_refused(place, mishaps):
    stable = (*FLAT, "train.steps=100", "checkpoint.every=1", "checkpoint.keep=1")
    branch = (*FLAT, f"checkpoint.load={place.run('stable').path}")
    place.train("stable", *stable, "train.stop_at=3")
    place.train("unbroken", *branch)
    mishaps.kill = 5
    place.train("killed", *branch, status=1)
    mishaps.kill = None

    # The parent goes back, and saves another step 3.
    call("rollback", place.run("stable").path, "--to", 0, "--skip", 1)
    place.train("stable", *stable, "train.stop_at=3")
    source = place.run("stable").path / "checkpoints" / "rollback-step-00000003"
    shutil.move(source, place.folder / "away")
    assert "Put it back" in told_once(place.train("killed", *branch, status=2))
    shutil.move(place.folder / "away", source)
    place.train("killed", *branch)
    assert place.state("killed") == place.state("unbroken")


def test_a_run_that_never_saved_keeps_its_records_when_another_takes_its_folder(place, mishaps):
    mishaps.kill = 4
    for lr in (0.5, 0.1):
        place.train("a", f"optim.lr={lr}", status=1)
    mishaps.kill = None
    place.train("a")
    for number, lr in enumerate((0.5, 0.1), 1):
        assert place.run(f"a/earlier/{number}").config().optim.lr == lr
        assert place.column(f"a/earlier/{number}", "step") == [1, 2, 3]
    assert place.column("a", "step") == list(range(1, 9))
    assert "earlier" not in call("compare", place.run("a").path).stdout


def test_a_url_is_never_taken_for_a_folder(place, monkeypatch):
    monkeypatch.chdir(place.folder)
    place.train("a", "train.steps=1")
    url = "nowhere://bucket/model"
    for command in (
        ["export", "a", "--out", url],
        ["average", "a", "a", "--out", url],
        ["prune", "a", "--out", url],
        ["reshard", "a", "--to-world-size", 2, "--out", url],
        ["report", "a", "--out", f"{url}.html"],
        ["scale", "check", "--plot", f"{url}.svg"],
        ["doctor", "--dir", url],
        ["supervise", url, "--", "true"],
        place.words("b", f"run.dir={url}"),
        place.words("b", f"data.cache={url}"),
    ):
        assert "URL" in told_once(call(*command, status=2)), command
    assert not list(place.folder.glob("nowhere*"))
