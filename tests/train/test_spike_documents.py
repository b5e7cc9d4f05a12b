"""A document of noise is named by file and line, on any layout, and looking for it changes no bit."""

import json
import random

import pytest

from tests.support.ranks import run_cli
from tests.support.runs import call

LINE = 123
KEYS = (
    "model.layers=2",
    "train.steps=40",
    "train.global_batch=4",
    "schedule.decay=1",
    "guard.spike_sigmas=4",
)


def plant(place):
    """One epoch, and a seed that brings the noise late in it."""
    lines = [json.dumps({"text": "muon muon muon "})] * 160
    lines[LINE - 1] = json.dumps(
        {"text": "".join(random.Random(0).choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=15))}
    )
    place.text.write_text("\n".join(lines))
    for seed in range(20):
        place.train(f"look-{seed}", *KEYS, f"train.seed={seed}", "train.stop_at=0")
        shown = (
            call("data", "show", place.folder / f"look-{seed}", "--step", step).stdout
            for step in range(25, 40)
        )
        if any(sum(map(str.isupper, text)) > 8 for text in shown):
            return f"train.seed={seed}"
    raise AssertionError("no seed brings it late")


def check(place, name, kind="spike"):
    event = place.events(name, kind)[0]
    worst = event["rows"][0]["documents"][0]
    assert (worst["file"], worst["record"]) == (str(place.text), LINE)
    assert f"text.jsonl, record {LINE}" in call("status", place.folder / name).stdout


@pytest.mark.parametrize("policy", ["warn", "skip", "rollback"])
def test_the_document_is_named(place, policy):
    place.train("a", *KEYS, plant(place), f"guard.on_spike={policy}")
    check(place, "a", "skip" if policy == "skip" else "spike")
    call("report", place.folder / "a")
    assert f"record {LINE}" in (place.folder / "a/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    ["parallel.shard=parameters", "parallel.tp=2", "parallel.cp=2", "parallel.pp=2", "parallel.ep=2"],
)
def test_on_any_layout_and_with_no_effect_on_the_run(place, layout):
    keys = (
        *KEYS,
        plant(place),
        layout,
        *["model.moe.experts=4", "model.moe.bias_rate=0.01"] * ("ep" in layout),
    )
    for name, rise in (("a", 0.2), ("blind", 100)):
        assert run_cli(*place.words(name, *keys, f"guard.spike_rise={rise}"), ranks=2).status == 0
    check(place, "a")
    assert not place.events("blind", "spike") and place.state("a") == place.state("blind")
