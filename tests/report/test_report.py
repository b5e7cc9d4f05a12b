import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from pretrain.config import Config
from pretrain.report.chart import HEIGHT, WIDTH
from pretrain.run import records
from pretrain.run.directory import RunDirectory
from tests.support.runs import Workplace, call, told_once

HOSTILE = '<img src=x onerror="document.title=1">&'


def made_up_run(path, lines, events=(), **changes):
    path.mkdir(parents=True)
    run = RunDirectory(path)
    run.write_config(Config().replace(changes))
    run.set_status(state="done")
    run.metrics_file.write_text("".join(map(records.as_line, lines)))
    for event in events:
        run.add_event(*event)
    return path


def report(folder, *words):
    call("report", *words, "--out", folder / "page.html")
    return (folder / "page.html").read_text()


def charts(page):
    svgs = map(ElementTree.fromstring, re.findall(r"<svg xmlns.*?</svg>", page, re.DOTALL))
    return {svg.get("aria-label"): svg for svg in svgs}


def shapes(chart, kind="line"):
    return chart.findall(f".//{{*}}g[@class='{kind}']")


def points(shape):
    path = shape.find("{*}path")
    pairs = re.findall(r"[ML] (\S+) (\S+)", path.get("d"))
    return [(float(x), float(y)) for x, y in pairs]


def test_real_runs_are_compared(tmp_path):
    place = Workplace(tmp_path)
    common = ("model.moe.experts=4", "model.layers=2", "data.holdout=2", "eval.every=4")
    place.train("sweep/a", *common, "train.stop_at=4")
    place.resume("sweep/a")
    place.train("sweep/b", *common, "optim.lr=0.001")
    page = report(tmp_path, tmp_path / "sweep")
    drawn = charts(page)
    for title in ("Training loss", "Validation loss", "Gradient norm", "Learning rate", "Tokens a second"):
        assert len(shapes(drawn[title])) == 2
    for title in ("Busiest expert's load", "Routing entropy", "Dropped share"):
        assert len(shapes(drawn[f"{title}: b"])) == 2  # a line for each layer

    losses, line = place.column("sweep/a", "loss"), points(shapes(drawn["Training loss"])[0])
    assert sorted(range(8), key=lambda step: line[step][1]) == sorted(
        range(8), key=lambda step: -losses[step]
    )
    (restart,) = shapes(drawn["Training loss"], "restart")
    assert float(restart.find("{*}text").get("x")) == pytest.approx(line[3][0])
    differences = page.partition("Config differences")[2].partition("</table>")[0]
    assert "<td>optim.lr</td><td>0.02</td><td>0.001</td>" in differences and differences.count("<tr>") == 2


def test_a_long_run_is_thinned_and_keeps_its_spike(tmp_path):
    lines = (
        {"step": step, "tokens": step * 8, "loss": 9 if step == 15_000 else 2} for step in range(1, 20_001)
    )
    run = made_up_run(tmp_path / "long", lines, [("spike", 15_000, "The loss leapt.")])
    page = report(tmp_path, run, "--x=tokens")
    chart = charts(page)["Training loss"]
    line = points(shapes(chart)[0])
    place = pytest.approx(line[0][0] + 0.75 * (line[-1][0] - line[0][0]), abs=1)
    assert len(page) < 200_000
    band = re.findall(r"L (\S+) (\S+)", shapes(chart, "band")[0].find(".//{*}path").get("d"))
    assert float(min(band, key=lambda point: float(point[1]))[0]) == place
    assert float(shapes(chart, "spike")[0].find("{*}text").get("x")) == place


@pytest.mark.parametrize(
    "values",
    [
        [],
        [0],
        [2.5],
        [None, None],
        [0, 0],
        [1e-300, 1e99],
        [1e308, -1e308, 1],
        [5e-324, 0],
        [-3, "text", [1], True],
    ],
)
def test_any_numbers_stay_on_the_chart(tmp_path, values):
    lines = [
        {"step": step, "loss": value, "lr": value, "task/a": value} for step, value in enumerate(values, 1)
    ]
    run = made_up_run(tmp_path / "odd", lines, [("error", 7, "It failed.")])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    drawn = charts(report(tmp_path, run)).values()
    assert bool(drawn) == any(value is not None for value in values)
    for chart in drawn:
        assert all(0 <= x <= WIDTH and 0 <= y <= HEIGHT for x, y in points(shapes(chart)[0]))


def hostile_runs(folder):
    lines, events = (
        [{"step": 1, "loss": 2.0, f"loss/{HOSTILE}": 1.0}],
        [("spike", 1, HOSTILE), (HOSTILE, 1, "")],
    )
    return [made_up_run(folder / name, lines, events, **{"data.train": name}) for name in (HOSTILE, "plain")]


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(report(tmp_path, *hostile_runs(tmp_path)))
    assert "path" in tags and not {"img", "script", "link", "src", "href", "onerror"} & set(tags)


@pytest.mark.slow
def test_a_browser_builds_the_same_page(tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    page = report(tmp_path, *hostile_runs(tmp_path))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    flags += "--disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [
        browser,
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    ]
    built = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    assert built.stdout.count('class="line"') == page.count('class="line"') == 6
    assert (
        f"<title>{HOSTILE[:-1].replace('<', '&lt;').replace('>', '&gt;')}&amp;, plain</title>" in built.stdout
    )


def test_where_the_page_goes(tmp_path):
    run = made_up_run(tmp_path / "a", [{"step": 1, "loss": 2.0}])
    assert json.loads(call("report", run, "--json").stdout)["path"] == str(run / "report.html")
    assert "no web page" in told_once(call("report", run, "--out", run / "metrics.jsonl", status=2))
    assert "does not exist" in told_once(call("report", run, tmp_path / "b", status=2))


@pytest.mark.parametrize("blown_up", [9, 1e12])
def test_a_diverged_run_does_not_flatten_the_others(tmp_path, blown_up):
    for name, after in (("a", 2.0), ("b", 2.1), ("c", blown_up)):
        losses = [5, 3, 2.3, 2.2, *[after] * 6]
        made_up_run(tmp_path / "s" / name, [{"step": at, "loss": loss} for at, loss in enumerate(losses, 1)])
    page = report(tmp_path, tmp_path / "s")
    whole, late = (list(map(points, shapes(chart))) for chart in charts(page).values())
    assert whole[0][-1][1] - whole[0][0][1] > HEIGHT / 2 and late[0][-1][1] - late[1][-1][1] > HEIGHT / 5
    assert 0 <= late[2][-1][1] < HEIGHT / 8 and page.count("c (leaves the scale)") == 2
