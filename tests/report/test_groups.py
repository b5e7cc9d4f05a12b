import json
import re

import numpy as np
import pytest
from scipy import stats

from pretrain.report.groups import difference, mean_of
from pretrain.run.directory import RunDirectory
from tests.report.test_compare import compare, finished
from tests.report.test_report import charts, made_up_run, points, report, shapes
from tests.support.runs import call, told_once

LOSSES = {0.01: [3.00, 3.10, 2.90], 0.02: [3.05, 3.16, 2.94], 0.04: [3.11, 3.02, 2.93]}


def sweep(folder):
    for rate, losses in LOSSES.items():
        for seed, loss in enumerate(losses):
            finished(folder, f"{rate}-{seed}", loss, **{"optim.lr": rate, "train.seed": seed})
    return folder


def test_groups_have_scipys_intervals(tmp_path):
    best, noisy, worse = compare(sweep(tmp_path))["groups"]
    assert [group["differences"]["optim.lr"] for group in (best, noisy, worse)] == [0.01, 0.04, 0.02]
    assert best["seeds"] == [0, 1, 2] and "versus_best" not in best
    assert (best["low"], best["high"]) == pytest.approx(
        stats.ttest_1samp(LOSSES[0.01], 0).confidence_interval()
    )
    paired = stats.ttest_rel(LOSSES[0.02], LOSSES[0.01]).confidence_interval()
    assert worse["versus_best"] == pytest.approx({"mean": 0.05, "low": paired.low, "high": paired.high})
    verdicts = re.findall(r"^optim\.lr=(\S+) .*  (\w[\w ]*)$", call("compare", tmp_path).stdout, re.MULTILINE)
    assert verdicts == [("0.01", "best"), ("0.04", "within the noise"), ("0.02", "worse")]


@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_intervals_cover_the_truth_as_often_as_they_claim(seeds):
    generator = np.random.default_rng(seeds)
    covered = []
    for _ in range(1500):
        luck = generator.normal(0, 0.05, seeds)
        best, other = (dict(enumerate(mean + luck + generator.normal(0, 0.02, seeds))) for mean in (3, 3.1))
        estimates = {3: mean_of(list(best.values())), 0.1: difference(other, best)}
        covered.append([estimate.low < truth < estimate.high for truth, estimate in estimates.items()])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.02)


def test_without_common_seeds_the_interval_is_welchs():
    one, other = [3.0, 3.2, 3.1], [2.9, 2.95]
    estimate = difference(dict(enumerate(one)), dict(enumerate(other, 10)))
    assert estimate[1:] == pytest.approx(stats.ttest_ind(one, other, equal_var=False).confidence_interval())


def test_one_seed_gives_no_interval_even_on_two_layouts(tmp_path):
    finished(tmp_path, "a", 3.0)
    finished(tmp_path, "b", 3.001, **{"train.micro_batch": 2})
    finished(tmp_path, "c", 3.2, **{"optim.lr": 0.1})
    groups = compare(tmp_path)["groups"]
    assert [(group["seeds"], group["low"]) for group in groups] == [([0], None)] * 2
    assert "One seed gives no interval" in call("compare", tmp_path).stderr


def test_a_run_that_is_behind_stays_out_of_the_mean(tmp_path):
    made_up_run(sweep(tmp_path) / "late", [{"step": 2, "val_loss": 9}], **{"optim.lr": 0.01, "train.seed": 7})
    assert compare(tmp_path)["groups"][0]["mean"] == pytest.approx(3.0)
    assert "leaves out 1 of its runs" in call("compare", tmp_path).stderr


def test_other_tokenizers_rank_by_bits_per_byte_and_sets_show(tmp_path):
    for name, loss, bits in (("bytes", 1.5, 2.2), ("bpe:300", 3.0, 2.0)):
        line = {
            "step": 1,
            "val_loss": loss,
            "val_bits_per_byte": bits,
            "val_loss/a": 1.25,
            "val_loss/b": loss,
        }
        made_up_run(tmp_path / name[:3], [line], **{"data.tokenizer": name})
    ranking = compare(tmp_path)
    assert [group["mean"] for group in ranking["groups"]] == [2.0, 2.2]
    assert ranking["runs"][0]["validation"] == {"a": 1.25, "b": 3.0}


def test_a_report_draws_a_line_and_a_band_for_each_group(tmp_path):
    for variant in (1, 2):
        for seed in range(3):
            lines = [
                {"step": step, "val_loss": 3 - step / 20 + variant / 5 + seed / 50} for step in (1, 2, 3)
            ]
            lines[0]["initial/val_loss"] = 11
            made_up_run(
                tmp_path / "s" / f"{variant}-{seed}", lines, **{"optim.lr": variant, "train.seed": seed}
            )
    page = report(tmp_path, tmp_path / "s")
    chart = charts(page)["Validation loss"]
    assert len(shapes(chart)) == len(shapes(chart, "band")) == 2 and "optim.lr=2.0 (3 seeds)" in page
    first, second = (points(line)[-1][1] for line in shapes(chart))
    assert first - second > 50  # with step 0 on the axis, they would be 4 points apart


def test_a_sweep_varies_whole_files(place, monkeypatch):
    monkeypatch.chdir(place.folder)
    for name, activation in (("a", "gelu"), ("b", "relu2")):
        (place.folder / f"{name}.yaml").write_text(f"model: {{activation: {activation}}}")
    result = place.train("s", "--multirun", "--jobs=1", "--json", "a.yaml,b.yaml", "train.steps=5")
    runs = {run["run"].rpartition("/")[2]: run["differences"] for run in json.loads(result.stdout)["runs"]}
    assert runs == {"a.yaml": {"model.activation": "gelu"}, "b.yaml": {"model.activation": "relu2"}}
    assert "--multirun" in told_once(place.train("t", "a.yaml,b.yaml", status=2))
    watched = call("status", place.folder / "s", "--watch").stdout.splitlines()
    assert [line.split()[:3] for line in watched[1:]] == [["a.yaml", "done", "5"], ["b.yaml", "done", "5"]]


def test_a_group_that_is_still_training_gets_no_verdict(tmp_path):
    for seed in range(2):
        keys = {"optim.lr": 0.5, "train.seed": seed}
        run = made_up_run(tmp_path / f"early-{seed}", [{"step": 2, "val_loss": 5 + seed / 99}], **keys)
        RunDirectory(run).set_status(state="stopped")
    assert compare(sweep(tmp_path))["groups"][-1]["versus_best"]["low"] is None
    assert "different steps" in call("compare", tmp_path).stderr
