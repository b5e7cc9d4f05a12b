import json

import numpy as np
import pytest

from pretrain.arch.model import parameter_count, unit_flops
from pretrain.config import Config
from pretrain.run.directory import RunDirectory
from pretrain.scale.check_sizes import at_width
from pretrain.scale.law import CONFIDENCE, fit_law
from tests.report.test_report import made_up_run
from tests.support.runs import call, told_once

LAW = {"E": 1.69, "A": 406.4, "B": 410.7, "alpha": 0.34, "beta": 0.28}  # Chinchilla's
BASE = Config().replace({"model.vocab_size": 8000, "model.layers": 8, "data.train": "a", "data.holdout": 9})


def truth(parameters, tokens):
    return LAW["E"] + LAW["A"] / parameters ** LAW["alpha"] + LAW["B"] / tokens ** LAW["beta"]


def ladder(sizes, budgets):
    parameters, flops = (each.ravel() for each in np.meshgrid(sizes, budgets))
    return parameters, flops / 6 / parameters


def test_a_known_law_is_recovered_through_noise():
    parameters, tokens = ladder(np.geomspace(1e7, 1e9, 6), np.geomspace(1e17, 1e20, 5))
    exact = truth(parameters, tokens)
    assert fit_law(parameters, tokens, exact).named() == pytest.approx(LAW, rel=1e-4)
    law = fit_law(parameters, tokens, exact * np.exp(np.random.default_rng(0).normal(0, 0.002, exact.size)))
    assert [law.named()[key] for key in ("E", "alpha", "beta")] == pytest.approx([1.69, 0.34, 0.28], rel=0.05)
    assert law.scatter == pytest.approx(0.002, rel=0.3)


@pytest.mark.parametrize(
    ("sizes", "budgets", "noise"), [(3, 3, 0.002), pytest.param(5, 4, 0.01, marks=pytest.mark.slow)]
)
def test_the_interval_covers_the_truth_as_often_as_it_claims(sizes, budgets, noise):
    parameters, tokens = ladder(np.geomspace(2e7, 3e8, sizes), np.geomspace(3e17, 1e19, budgets))
    chance, targets, covered = np.random.default_rng(1), [(4e8, 1.7e10), (2e9, 8e10)], []  # 4 and 100 times
    for _ in range(200):
        law = fit_law(
            parameters, tokens, truth(parameters, tokens) * np.exp(chance.normal(0, noise, tokens.size))
        )
        covered.append([law.interval(*at)[0] < truth(*at) < law.interval(*at)[1] for at in targets])
    assert np.mean(covered, 0) == pytest.approx([CONFIDENCE] * 2, abs=0.06)  # three standard errors


def size_at(dim):
    model = BASE.replace(at_width(BASE.model, dim)).model
    return parameter_count(model), sum(unit_flops(model, BASE.data.seq_len))


def released_run(folder, dim, budget, worse=0.0, **changes):
    """As the first release wrote them, with neither parameters nor FLOPs."""
    parameters, cost = size_at(dim)
    line = {
        "step": 1,
        "tokens": int(budget / cost),
        "val_loss": truth(parameters, int(budget / cost)) + worse,
    }
    keys = {"model.vocab_size": 8000, "model.layers": 8, "data.train": "a", "data.holdout": 9}
    return made_up_run(
        folder / f"{dim}-{budget}-{worse}", [line], **keys | at_width(BASE.model, dim) | changes
    )


def test_fit_finds_the_best_size_for_a_budget_from_released_runs(tmp_path):
    for dim in (256, 512, 1024):
        for budget in (1e17, 1e18, 1e19):
            released_run(tmp_path, dim, budget)
    released_run(tmp_path, 256, 1e17, worse=0.5, **{"optim.lr": 1.0})
    RunDirectory(released_run(tmp_path, 128, 1e17, worse=9)).set_status(state="stopped")
    result = call("scale", "fit", tmp_path, "--predict", "4e19", "--json")
    found, sizes = json.loads(result.stdout), {dim: size_at(dim) for dim in range(1024, 3072, 32)}
    loss, dim = min((truth(parameters, 4e19 / cost), dim) for dim, (parameters, cost) in sizes.items())
    best = found["prediction"]
    assert best["loss"] == pytest.approx(loss, rel=1e-3) and best["low"] <= best["loss"] <= best["high"]
    assert [best["parameters"], best["tokens"]] == pytest.approx(
        [sizes[dim][0], 4e19 / sizes[dim][1]], rel=0.05
    )
    assert abs(best["dim"] - dim) <= 32 and best["layers"] == 8
    assert len(found["runs"]) == 9 and "is left out: it is stopped" in result.stderr


@pytest.mark.parametrize(
    ("dims", "budgets", "changes", "cause"),
    [
        ((256, 512), (1e17, 1e18), {}, "Too few runs"),
        ((256, 512), (1e17, 1e18, 1e19), {}, "Too few model sizes"),
        ((256, 320, 384, 448, 512, 576), (1e17,), {}, "cannot tell"),
        ((256, 384, 512), (1e17, 1e18), {"data.train": "b"}, "data.train: "),
        ((256, 384, 512), (1e17, 1e18), {"data.tokenizer": "bytes"}, "different data"),
        ((256, 384, 512), (1e17, 1e18), {"eval.tokens": 5}, "eval.tokens"),
    ],
)
def test_runs_that_give_no_law_are_refused(tmp_path, dims, budgets, changes, cause):
    for dim in dims:
        for budget in budgets:
            released_run(tmp_path, dim, budget, **changes if dim == 512 else {})
    assert cause in told_once(call("scale", "fit", tmp_path, status=2))


def test_no_size_is_recommended_beyond_what_the_runs_tried(tmp_path):
    for dim in (64, 96, 128):  # all far too small for their budgets
        for budget in (1e18, 1e19, 1e20):
            released_run(tmp_path, dim, budget)
    report = json.loads(call("scale", "fit", tmp_path, "--json").stdout)
    best = report["prediction"]
    fewest = min(run["tokens"] / run["parameters"] for run in report["runs"])
    assert best["tokens"] / best["parameters"] == pytest.approx(fewest, rel=0.01)
    assert best["edge"] == "larger" and "edge" in report["warnings"][-1]
    far = call("scale", "fit", tmp_path, "--predict", "1e30")
    assert "no optimum" in far.stdout and "--widths" not in far.stdout


def test_runs_from_scratch_and_from_trained_weights_share_no_law(tmp_path):
    released_run(tmp_path, 256, 1e17)
    released_run(tmp_path, 512, 1e17, **{"model.init_from": "some/model"})
    assert "trained weights" in told_once(call("scale", "fit", tmp_path, status=2))
