"""One self-contained HTML page that compares runs."""

import html
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from pretrain.config.training import LENGTH_KEYS
from pretrain.console import printable, short
from pretrain.report import goodput, groups
from pretrain.report.chart import MARKS, Chart, Line, Mark, colour, dashes, draw
from pretrain.report.results import Result, as_overrides, families, ranking_metric, validation_differences
from pretrain.report.runs import BINS, Point, RunSummary

MOST_EVENTS = 200  # of one run, the latest
MOST_KEYED_LINES = 32
TITLES = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_s": "Tokens a second",
    "mfu": "Model FLOPs utilisation",
    "peak_memory_bytes": "Peak memory, bytes",
}
SPARSE_TITLES = {
    "max_load": "Busiest expert's load",
    "entropy": "Routing entropy",
    "dropped": "Dropped share",
}
SUMMARY = {
    "step": "Step",
    "tokens": "Tokens",
    "parameters": "Parameters",
    "flops": "FLOPs",
    "loss": "Loss",
    "val_loss": "Validation loss",
    "tokens_per_s": "Tokens/s",
}
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
:root { color-scheme: light dark; --faint: #8884; --soft: color-mix(in srgb, CanvasText 68%, Canvas) }
body { font: 15px/1.45 system-ui, sans-serif; margin: 0 auto; padding: 8px 20px 40px; max-width: 1240px }
h1 { font-size: 24px } h2 { font-size: 18px; margin: 30px 0 8px } p { color: var(--soft); margin: 6px 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr)); gap: 20px }
figure { margin: 0 } figcaption { font-weight: 600 } figure > svg { width: 100%; height: auto }
text { fill: var(--soft) }
.key { display: inline-block; margin-right: 14px; overflow-wrap: anywhere } .key svg { margin-right: 5px }
figure .key { font-size: 13px } .scroll { overflow-x: auto } table { border-collapse: collapse }
th, td { text-align: left; vertical-align: top; padding: 4px 20px 4px 0 }
tr { border-bottom: 1px solid var(--faint) }
td { font-variant-numeric: tabular-nums; white-space: pre-wrap; overflow-wrap: break-word; max-width: 760px }
"""


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _seed_groups(runs: Sequence[RunSummary]) -> list[tuple[str, list[RunSummary]]]:
    """Each gets one colour. Runs share a group only if each has a seed of its own."""
    summaries = {run.result.path: run for run in runs}
    named = []
    for differences, results in groups.by_settings([run.result for run in runs]):
        members = [summaries[result.path] for result in results]
        if len(members) > 1 and len({result.config.train.seed for result in results}) == len(members):
            named.append((f"{as_overrides(differences) or 'all runs':.200} ({len(members)} seeds)", members))
        else:
            named += [(run.name, [run]) for run in members]
    return named


def _styled(runs: Sequence[RunSummary]) -> list[tuple[int, RunSummary]]:
    styles = {run.name: style for style, (_, members) in enumerate(_seed_groups(runs)) for run in members}
    return [(styles[run.name], run) for run in runs]


def _over_seeds(curves: Sequence[Sequence[Point]]) -> list[Point]:
    """The mean of some runs, as far as all have come. The band spans their lowest and highest."""
    if len(curves) == 1:
        return list(curves[0])
    longest = max(curves, key=len)
    end = min(curve[-1].x for curve in curves)
    xs = [point.x for point in longest if point.x <= end] or [end]
    values = np.array([np.interp(xs, *np.array(curve)[:, :2].T) for curve in curves])  # [runs, xs]
    return list(map(Point, xs, values.mean(0).tolist(), values.min(0).tolist(), values.max(0).tolist()))


def _key(style: int, label: str) -> str:
    pattern = " ".join(map(str, dashes(style))) or "none"
    stroke = f'stroke="{colour(style)}" stroke-width="3" stroke-dasharray="{pattern}"'
    sample = f'<svg width="22" height="10"><path d="M0 5H22" {stroke}/></svg>'
    return f'<span class="key">{sample}{_text(label)}</span>'


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Of cells that are HTML already."""
    lines = ["".join(f"<th>{cell}</th>" for cell in head)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return f'<div class="scroll"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _figures(charts: Iterable[Chart], x_name: str) -> str:
    def figure(chart: Chart) -> str:
        ceiling = chart.ceiling
        keys = "".join(
            _key(line.style, line.label + " (leaves the scale)" * any(p.high > ceiling for p in line.points))
            for line in chart.lines[:MOST_KEYED_LINES]
        )
        return f"<figure><figcaption>{_text(chart.title)}</figcaption>{draw(chart, x_name)}{keys}</figure>"

    return f'<div class="charts">{"".join(map(figure, charts))}</div>'


def _validation_differences(runs: Sequence[RunSummary]) -> list[str]:
    return validation_differences({run.name: run.result for run in runs if "val_loss" in run.series})


def _comparisons(runs: Sequence[RunSummary], keys: Iterable[str]) -> Iterator[Chart]:
    """A chart for each metric, with a line for each run."""
    marks = [
        Mark(
            run.x_of(event.step),
            event.kind,
            printable(f"{run.name}, step {event.step}: {event.message:.300}"),
            style,
        )
        for style, run in _styled(runs)
        for event in run.events[-MOST_EVENTS:]
        if event.kind in MARKS
    ]
    other_tokens = " (not on the same tokens)" * bool(_validation_differences(runs))
    for key in keys:
        from_zero = key in ("lr", "tokens_per_s", "mfu", "peak_memory_bytes")
        lines = []
        for style, (label, members) in enumerate(_seed_groups(runs)):
            if curves := [run.series[key] for run in members if key in run.series]:
                points = _over_seeds(curves)
                if key.startswith("val_") and len(points) > 1:  # an untrained model's loss dwarfs the rest
                    points = [point for point in points if point.x]
                sets_scale = from_zero or not any(run.has_blown_up for run in members)
                lines.append(Line(printable(label), style, points, sets_scale))
        if lines:
            yield Chart(
                printable(TITLES.get(key, key))
                + (other_tokens if key in ("val_loss", "val_bits_per_byte") else ""),
                lines,
                marks if key in ("loss", "grad_norm", "tokens_per_s") else [],
                logarithmic=key in ("loss", "grad_norm"),
                from_zero=from_zero,
            )


def _with_late_loss(charts: list[Chart]) -> list[Chart]:
    """The early fall takes most of the loss's axis, and hides how the runs end."""
    if not charts or charts[0].title != TITLES["loss"]:
        return charts
    lines = [replace(line, points=line.points[len(line.points) // 5 :]) for line in charts[0].lines]
    return [charts[0], Chart("Training loss, without each run's first fifth", lines), *charts[1:]]


def _outcomes(
    runs: Sequence[RunSummary], name: str, x_of: Callable[[Result], float | None], *keys: str
) -> list[Chart]:
    """Finished runs' loss against x, with a line for those that differ in `keys` alone."""
    finished = [run.result for run in runs if run.result.is_finished and x_of(run.result)]
    lines = []
    for style, (label, family) in enumerate(families(finished, *keys).items()):
        places = sorted((x_of(run) or 0, run.val_loss or 0) for run in family)
        points = [Point(x, loss, loss, loss) for x, loss in places]
        lines.append(Line(printable(f"{label:.200}") or "all runs", style, points))
    varies = len({x_of(run) for run in finished}) > 1
    return [Chart(f"Final validation loss against {name}", lines, against=name)] if varies else []


def _goodput(runs: Sequence[RunSummary]) -> str:
    rows = [
        [
            _key(style, run.name),
            f"{sum(run.seconds.values()):,.0f} s",
            *(f"{share:.1%}" for share in goodput.shares(run.seconds).values()),
        ]
        for style, run in _styled(runs)
        if any(run.seconds.values())
    ]
    head = ["Run", "Wall time", *map(str.capitalize, goodput.PARTS.values())]
    return "<h2>Goodput</h2>" + _table(head, rows) if rows else ""


def _sparse_layers(run: RunSummary) -> Iterator[Chart]:
    """A chart for each routing statistic, with a line for each layer."""
    for statistic, title in SPARSE_TITLES.items():
        matches = filter(None, (re.fullmatch(rf"moe/(\d{{1,9}})/{statistic}", key) for key in run.series))
        layers = sorted((int(match[1]), match[0]) for match in matches)
        if layers:
            lines = [
                Line(f"layer {layer}", style, run.series[key]) for style, (layer, key) in enumerate(layers)
            ]
            yield Chart(printable(f"{title}: {run.name}"), lines, from_zero=True)


def _summary(runs: Sequence[RunSummary]) -> str:
    def row(style: int, run: RunSummary) -> list[str]:
        latest = [run.latest.get(key, getattr(run.result, key, None)) for key in SUMMARY]
        cells = ["–" if value is None else short(value, 4) for value in latest[1:]]
        counts = (sum(event.kind == kind for event in run.events) for kind in ("restart", "spike"))
        return [
            _key(style, run.name),
            _text(run.result.state),
            f"{latest[0] or 0:,}",
            *cells,
            *map(str, counts),
        ]

    return _table(
        ["Run", "State", *SUMMARY.values(), "Restarts", "Spikes"], itertools.starmap(row, _styled(runs))
    )


def _seeds(runs: Sequence[RunSummary]) -> str:
    results = [run.result for run in runs]
    ranking = groups.groups_of(results)
    notes = "".join(f"<p>{_text(note)}</p>" for note in groups.notes_on(ranking))
    if not any(len(group.runs) > 1 for group in ranking):
        return notes if len(runs) > 1 else ""
    head, *rows = ([_text(cell) for cell in row] for row in groups.as_rows(ranking, ranking_metric(results)))
    explanation = "<p>In the charts, a group's line is its mean, and its band spans its seeds.</p>"
    return "<h2>Seeds</h2>" + _table(head, rows) + notes + explanation


def _differences(runs: Sequence[RunSummary]) -> str:
    def shown(value: object) -> str:
        return _text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))

    configs = [run.result.values for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config)
    rows = [[_text(key), *(shown(config.get(key)) for config in configs)] for key in keys]
    head = ["Key", *(_key(style, run.name) for style, run in _styled(runs))]
    if len(runs) == 1:
        return f"<h2>Config</h2><details><summary>Every key</summary>{_table(head, rows)}</details>"
    rows = [row for row in rows if len(set(row[1:])) > 1]
    return "<h2>Config differences</h2>" + (_table(head, rows) if rows else "<p>None but run.dir.</p>")


def _event_table(runs: Sequence[RunSummary]) -> str:
    rows = [
        [
            _key(style, run.name),
            f"{event.step:,}",
            _text(f"{MARKS.get(event.kind, '')} {event.kind}".strip()),
            _text(event.message[:2000]),
        ]
        for style, run in _styled(runs)
        for event in run.events[-MOST_EVENTS:]
    ]
    return "<h2>Events</h2>" + _table(["Run", "Step", "Kind", "Message"], rows) if rows else ""


def render(runs: Sequence[RunSummary], x_name: str) -> str:
    other_keys = sorted(
        {key for run in runs for key in run.series if not key.startswith("moe/")} - set(TITLES)
    )
    lengths = [f"train.{key}" for key in LENGTH_KEYS]
    sections = {
        "Rate and compute": [
            *_outcomes(runs, "learning rate", lambda run: run.config.optim.lr, "optim.lr"),
            *_outcomes(runs, "compute", lambda run: run.flops, *lengths),
        ],
        "Training": _with_late_loss(list(_comparisons(runs, TITLES))),
        "Sparse layers": [chart for run in runs for chart in _sparse_layers(run)],
        "Sources, tasks and other metrics": list(_comparisons(runs, other_keys)),
    }
    legend = " &emsp; ".join(f"{symbol} {kind}" for kind, symbol in MARKS.items())
    title = _text(", ".join(run.name for run in runs)[:200])
    body = [
        f"<h1>{'Run' if len(runs) == 1 else f'{len(runs)} runs'}</h1>",
        _summary(runs),
        _seeds(runs),
        *(f"<p><strong>{_text(note)}</strong></p>" for note in _validation_differences(runs)),
        f"<p>{legend} &emsp; Point at a mark for its message.</p>",
        f"<p>Beyond {BINS} steps, a line is the mean of neighbouring steps, and its band their extremes.</p>",
        *(f"<h2>{name}</h2>{_figures(charts, x_name)}" for name, charts in sections.items() if charts),
        _goodput(runs),
        _differences(runs),
        _event_table(runs),
    ]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
            f"<title>{title}</title><style>{STYLE}</style><body>",
            *body,
            "</body></html>\n",
        ]
    )
