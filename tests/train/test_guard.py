"""Spikes, non-finite gradients and rollbacks."""

import json
import math
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from pretrain.config.run import GuardConfig
from pretrain.data.loader import Loader
from pretrain.engine.engine import Engine
from pretrain.train.guard import WINDOW, spike_threshold
from tests.support.ranks import run_cli
from tests.support.runs import call, told_once, write_text

LONG = ("train.steps=50", "checkpoint.every=10", "guard.rewind=2")


@pytest.fixture
def poisoned(place, monkeypatch):
    """The samples that a plain run meets at step 35 turn into noise, wherever they come."""
    write_text(place.text, documents=120)
    place.train("plain", *LONG)
    bad, read = place.batch("plain", 35), Loader.read

    def read_with_noise(loader, step):
        batch = read(loader, step)
        if batch.tokens.tolist() == bad:
            batch.tokens[:] = np.random.default_rng(0).integers(128, 256, batch.tokens.shape)
        return batch

    monkeypatch.setattr(Loader, "read", read_with_noise)
    return place


def falsify(monkeypatch, steps, **values):
    """The engine reports these values at these steps. A non-finite norm comes with such a gradient."""
    real = Engine.forward_backward

    def forward_backward(engine, batch):
        result = real(engine, batch)
        if batch.step not in steps:
            return result
        if "grad_norm" in values:
            for shard in engine.shards:
                shard.gradient.fill_(math.nan)
        return result._replace(**values)

    monkeypatch.setattr(Engine, "forward_backward", forward_backward)


@pytest.mark.parametrize("seed", range(5))
def test_ordinary_noise_is_no_spike_and_a_jump_is(seed):
    noise = random.Random(seed)
    # Noise with a long upper tail, as small batches give, on a loss that falls fast and then flattens.
    losses = [2 + 6 / (1 + step / 30) + 0.15 * noise.gammavariate(4, 0.5) for step in range(1000)]
    limits = [spike_threshold(losses[max(0, at - WINDOW) : at], GuardConfig()) for at in range(1000)]
    assert all(loss < limit for loss, limit in zip(losses, limits, strict=True))
    assert all(limit < 2 * loss for loss, limit in zip(losses[200:], limits[200:], strict=True))


@pytest.mark.slow
def test_a_thousand_real_steps_set_off_nothing(place):
    keys = ("data.train=builtin:python-docs", "data.seq_len=64", "train.steps=1000", "train.precision=fp32")
    place.train("a", *keys, "guard.on_spike=stop")
    assert place.run("a").status().state == "done" and not place.events("a", "spike")


def test_a_planted_spike_is_rolled_back_once_and_the_run_replays(poisoned):
    place = poisoned
    place.train("a", *LONG, "guard.on_spike=rollback")
    assert [event["step"] for event in place.events("a", "rollback")] == [30]
    assert [event["step"] for event in place.events("a", "spike")] == [35]
    losses, state = place.column("a", "loss"), place.state("a")
    assert place.column("a", "step") == list(range(1, 51)) and max(losses[30:]) < losses[15]
    assert place.batch("a", 30) == place.batch("plain", 30) and place.batch("a", 31) == place.batch(
        "plain", 36
    )
    call("rollback", place.run("a").path, "--to", 10)
    assert place.column("a", "step")[-1] == 10 and place.saved("a") == [10]
    place.resume("a", "guard.on_spike=warn")  # the record alone now steers round the spike
    assert (place.column("a", "loss"), place.state("a")) == (losses, state)


def test_warn_skip_and_stop(poisoned):
    place = poisoned
    keys = ("train.steps=50", "checkpoint.every=17", "checkpoint.keep_every=0")
    assert place.train("warn", *keys, "train.stop_at=36").stderr.count("spiked") == 1
    assert not any(place.column("warn", "skipped"))
    place.train("stop", *keys, "guard.on_spike=stop")
    assert (place.run("stop").status().state, place.saved("stop")[-1]) == ("stopped", 35)
    assert "spiked" in place.run("stop").status().error
    assert place.state("stop", 35) == place.state("stop", 34)
    place.train("skip", *keys, "guard.on_spike=skip")
    assert [line["step"] for line in place.run("skip").metrics() if line.get("skipped")] == [35]
    shutil.rmtree(place.checkpoint("stop", 35))
    told = place.resume("stop", "guard.on_spike=warn").stderr  # replays the recorded skip
    assert "step 35 is gone" in told
    assert place.state("stop") == place.state("skip")


def test_a_spike_that_keeps_coming_back_ends_the_run(place, monkeypatch):
    falsify(monkeypatch, {7}, loss=100.0)
    result = place.train("a", "guard.on_spike=rollback", "checkpoint.every=2", "guard.rewind=1", status=1)
    assert "after 3 rollbacks" in told_once(result)
    assert [event["step"] for event in place.events("a", "rollback")] == [4, 4, 4]
    assert (place.run("a").status().state, place.run("a").status().fault) == ("failed", "run")


def test_with_no_checkpoint_a_rollback_starts_again(place, monkeypatch):
    place.train("manual", "train.stop_at=1")
    call("rollback", place.run("manual").path, "--to", 0, "--skip", 3)
    place.resume("manual")
    steps = {3}
    falsify(monkeypatch, steps, loss=math.nan, grad_norm=math.nan)
    monkeypatch.setattr("pretrain.train.state.log.warning", lambda *_: steps.clear())
    place.train("auto", "guard.on_spike=rollback")
    assert place.state("auto") == place.state("manual")


def _troubled():
    """A NaN in step 2's gradients, and a spike the first time that step 6 is taken."""
    patch, spikes = pytest.MonkeyPatch(), [6]
    falsify(patch, {2}, grad_norm=math.nan)
    real = Engine.forward_backward

    def forward_backward(engine, batch):
        result = real(engine, batch)
        if batch.step in spikes:
            spikes.clear()
            return result._replace(loss=100.0)
        return result

    patch.setattr(Engine, "forward_backward", forward_backward)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [("parallel.shard=parameters",), ("parallel.pp=2",)])
def test_skips_rollbacks_evaluations_and_saves_leave_any_layout_on_one_course(place, layout):
    keys = ("model.layers=2", "model.dropout=0.1", "data.holdout=2", "eval.every=2", "checkpoint.every=3")
    for name, ranks, more in (("one", 1, ()), ("two", 2, layout)):
        words = place.words(name, *keys, *more, "guard.rewind=0")
        assert run_cli(*words, "train.stop_at=3", ranks=ranks, prepare=_troubled).status == 0
        assert run_cli(*words, "guard.on_spike=rollback", ranks=ranks, prepare=_troubled).status == 0
        assert [event["step"] for event in place.events(name, "rollback")] == [3]
        assert place.run(name).history().skipped_updates == [2]
    for key in ("loss", "grad_norm", "val_loss"):
        assert place.column("two", key) == pytest.approx(place.column("one", key), abs=1e-10)


def test_a_non_finite_gradient_never_reaches_the_state(place, monkeypatch):
    falsify(monkeypatch, {4}, grad_norm=math.nan)
    place.train("a", "checkpoint.every=1")
    assert place.state("a", 4) == place.state("a", 3) != place.state("a", 5)
    assert place.column("a", "grad_norm")[3] is None and all(map(math.isfinite, place.column("a", "loss")))
    manifest = json.loads((place.checkpoint("a", 8) / "manifest.json").read_text())
    assert manifest["progress"]["updates"] == 7 and manifest["progress"]["history"]["skipped_updates"] == [4]


def test_endless_skipping_ends_the_run_and_pushes_out_no_checkpoint(place, monkeypatch):
    falsify(monkeypatch, range(3, 9), grad_norm=math.inf)
    result = place.train("a", "checkpoint.every=1", "checkpoint.keep=2", "guard.max_skips=3", status=1)
    assert "diverged" in told_once(result)
    assert place.saved("a") == [1, 2, 3]  # the newest two, and the last from before the harm


@pytest.mark.parametrize("lr", ["1e20", "1e38"])
def test_a_real_divergence_is_told_once_and_loses_no_checkpoint(place, lr):
    place.train("a", "train.precision=fp32", "train.stop_at=2")
    state = place.state("a", 2)
    result = place.resume(
        "a", f"optim.lr={lr}", "run.allow_change=[optim.lr]", "checkpoint.every=1", status=1
    )
    assert "diverged" in told_once(result) and place.state("a", 2) == state
    for step in place.saved("a"):
        tensors = load_file(place.checkpoint("a", step) / "rank-00000.safetensors")
        assert all(np.isfinite(tensor).all() for tensor in tensors.values())


def test_weights_that_overflow_are_not_saved(place):
    keys = ("optim.weight_decay=1e30", "optim.lr=1e30", "checkpoint.every=1", "train.precision=fp32")
    assert "weights are not finite" in told_once(place.train("a", *keys, status=1))
    assert place.saved("a") == []


@pytest.mark.parametrize(
    "plan",
    [
        "data.stages=[{start:5,global_batch:2}]",
        "model.dropout=0.1 model.dropout_start=5",
        "model.sparse_attention.block=4 model.sparse_attention.start=5",
        "model.sparse_attention.block=4 model.sparse_attention.until=4",
    ],
)
def test_a_planned_change_may_have_another_level_of_loss(place, monkeypatch, plan):
    falsify(monkeypatch, range(5, 9), loss=100.0)
    place.train("a", "guard.on_spike=stop", "guard.replay=true", *plan.split())
    assert place.run("a").status().state == "done" and not place.events("a", "replay")


def test_a_change_of_the_model_is_no_spike_and_one_of_the_rate_is(place, monkeypatch):
    falsify(monkeypatch, range(5, 9), loss=100.0)
    place.train("a", "guard.on_spike=stop", "train.stop_at=4")
    call("prune", place.run("a").path, "--method", "magnitude", "--out", place.folder / "sparse")
    load = f"checkpoint.load={place.run('a').path}"
    for name, keys, state in [
        ("window", [load, "model.window=4"], "done"),
        ("pruned", [f"checkpoint.load={place.folder / 'sparse'}", "checkpoint.reset=[optimizer]"], "done"),
        ("rate", [load, "optim.lr=0.5"], "stopped"),
    ]:
        place.train(name, "guard.on_spike=stop", *keys)
        assert place.run(name).status().state == state, name


def test_rollback_on_request(place):
    write_text(place.text, documents=40)
    place.train("plain")
    place.train("a", "checkpoint.every=3")
    path = place.run("a").path
    assert "use --to 3" in told_once(call("rollback", path, "--to", 5, status=2))
    told_once(call("rollback", path, "--to", 3, "--skip", -1, status=2))
    assert place.saved("a") == [3, 6, 8]
    call("rollback", path, "--to", 3, "--skip", 1)
    call("rollback", path, "--to", 3, "--skip", 2)
    assert place.saved("a") == [3] and len(list((path / "checkpoints").iterdir())) == 3
    assert (place.run("a").status().state, place.run("a").status().step) == ("stopped", 3)
    assert place.batch("a", 4) == place.batch("plain", 7)
    place.train("a")
    assert place.column("a", "step") == list(range(1, 9))
    assert place.column("a", "loss")[3] != place.column("plain", "loss")[3]
    place.run("a").history_file.unlink()  # each checkpoint has a copy
    place.resume("a")
    assert place.batch("a", 4) == place.batch("plain", 7)
