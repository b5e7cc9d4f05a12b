import json

import pytest

from pretrain.report.chart import HEIGHT
from tests.report.test_report import charts, made_up_run, points, report, shapes
from tests.support.runs import Workplace, call, told_once, write_text


def finished(folder, name, val_loss, flops=1e9, **changes):
    line = {"step": 9, "loss": 1.0, "val_loss": val_loss, "tokens": 90, "flops": flops, "parameters": 5}
    return made_up_run(folder / name, [line], **changes)


def compare(*runs):
    return json.loads(call("compare", *runs, "--json").stdout)


def test_runs_are_ranked_with_their_differences(tmp_path):
    for name, loss, rate in [
        ("a", 3.2, 0.001),
        ("b", 3.1, 0.002),
        ("a/deep/c", None, 0.008),
        ("d", 3.3, 0.004),
    ]:
        finished(tmp_path, name, loss, **{"optim.lr": rate})
    found = compare(tmp_path, tmp_path / "a")
    assert [run["differences"] for run in found["runs"]] == [{"optim.lr": lr / 1000} for lr in (2, 1, 4, 8)]
    wanted = {"run": str(tmp_path / "b"), "state": "done", "val_loss": 3.1, "parameters": 5, "tokens": 90}
    assert found["runs"][0].items() >= wanted.items() and not found["warnings"]
    assert call("compare", tmp_path).stdout.splitlines()[1].split() == [
        *("b", "done", "3.1000", "5", "90", "1e+09", "optim.lr=0.002")
    ]
    assert "does not exist" in told_once(call("compare", tmp_path / "e", status=2))


@pytest.mark.parametrize(
    ("best", "edges"),
    [
        ((2, 0.1), []),
        ((4, 0.1), ["optim.lr=4"]),
        ((1, 0.3), ["optim.lr=1", "optim.weight_decay=0.3"]),
        ((2, 0), []),
    ],
)
def test_the_edge_of_a_grid_is_told(tmp_path, best, edges):
    for rate in (1, 2, 4):
        for decay in (0, 0.1, 0.3):
            for seed in (1, 2):
                keys = {"optim.lr": rate, "optim.weight_decay": decay, "train.seed": seed}
                finished(tmp_path, f"{rate}-{decay}-{seed}", 3 - ((rate, decay) == best) + seed / 9, **keys)
    assert [warning.split()[2] for warning in compare(tmp_path)["warnings"]] == edges


def test_the_edge_is_told_without_validation_too(tmp_path):
    for rate in (1, 2, 4):
        made_up_run(tmp_path / str(rate), [{"step": 9, "loss": 9 - rate}], **{"optim.lr": rate})
    assert "optim.lr=4 is at the edge" in compare(tmp_path)["warnings"][0]


def test_other_validation_is_told_and_names_stay_text(tmp_path):
    for name in ("a\x1b[2J", "b"):
        finished(tmp_path, name, 3.0, **{"data.validation": name})
    shown = call("compare", tmp_path)
    assert "covers other tokens" in shown.stderr and "\x1b" not in shown.stdout + shown.stderr


def test_files_that_were_edited_between_runs_are_told(tmp_path):
    place, held = Workplace(tmp_path), write_text(tmp_path / "held.jsonl", 3)
    place.train("runs/a", f"data.validation={held}")
    place.train("runs/b", f"data.validation={held}", "model.dim=8", "train.global_batch=3")
    assert "other" not in call("compare", tmp_path / "runs").stderr
    held.write_text(held.read_text().replace("a", "b"))  # of the same size
    place.train("runs/c", f"data.validation={held}")
    assert "data.validation: the content" in call("compare", tmp_path / "runs").stderr
    assert "data.validation: the content" in told_once(call("scale", "fit", tmp_path / "runs", status=2))
    write_text(place.text, seed=1)
    place.train("runs/d", f"data.validation={held}")
    (warning,) = compare(tmp_path / "runs/c", tmp_path / "runs/d")["warnings"]
    assert "text.jsonl: its content changed" in warning
    place.run("runs/d").history_file.write_text("{")
    pair = tmp_path / "runs/c", tmp_path / "runs/d"
    assert len(compare(*pair)["runs"]) == 2
    assert "history.json" in told_once(call("scale", "fit", *pair, status=2))


def test_the_report_draws_loss_against_rate_and_compute(tmp_path):
    for rate, loss in {0.001: 3.4, 0.01: 3.0, 0.1: 3.2}.items():
        for flops in (1e9, 1e12):
            keys = {"optim.lr": rate, "train.flops": flops, "checkpoint.every": int(flops)}
            finished(tmp_path / "s", f"{rate}-{flops}", loss - (flops > 1e9), flops, **keys)
    drawn = charts(report(tmp_path, tmp_path / "s"))
    by_rate, by_compute = (
        list(map(points, shapes(drawn[f"Final validation loss against {name}"])))
        for name in ("learning rate", "compute")
    )
    assert [len(line) for line in by_rate] == [3, 3] and [len(line) for line in by_compute] == [2, 2, 2]
    (left, worst), (middle, best), (right, between) = by_rate[0]
    assert middle == pytest.approx((left + right) / 2, abs=0.2) and worst < between < best < HEIGHT
    assert all(short[0] < long[0] and short[1] < long[1] for short, long in by_compute)


def test_a_validation_loss_stands_beside_the_tokens_at_which_it_was_measured(tmp_path):
    lines = [{"step": step, "loss": 9 - step, "tokens": 10 * step, "flops": 1e9 * step} for step in (1, 2, 3)]
    lines[1]["val_loss"] = 7.5
    (row,) = compare(made_up_run(tmp_path / "a", lines))["runs"]
    assert row.items() >= lines[1].items()
