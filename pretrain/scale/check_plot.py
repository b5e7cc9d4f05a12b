"""The coordinate check as one SVG file: a panel for each activation, with its size and its change."""

import math

import matplotlib
from matplotlib.figure import Figure

from pretrain.report.chart import STYLE, Chart, Line, as_svg, plot
from pretrain.report.runs import Point
from pretrain.scale.check import Check

COLUMNS = 2


def drawn(check: Check) -> str:
    names = [name for name in check.values if not name.endswith("_change")]
    rows = math.ceil(len(names) / COLUMNS)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(5.5 * COLUMNS, 3 * rows), facecolor="white", layout="constrained")
        for index, name in enumerate(names, 1):
            keys = [key for key in (name, f"{name}_change") if key in check.values]
            lines = [_line(check, key, style) for style, key in enumerate(keys)]
            if lines := [line for line in lines if line.points]:
                axes = figure.add_subplot(rows, COLUMNS, index)
                plot(axes, Chart(name, lines, from_zero=True, against=check.axis), check.axis)
                axes.set_xticks(check.sizes)
                axes.legend([line.label for line in lines])
        return as_svg(figure)


def _line(check: Check, key: str, style: int) -> Line:
    pairs = zip(check.sizes, check.values[key], strict=True)
    points = [Point(size, y, y, y) for size, y in pairs if 0 < y < math.inf]
    verdict = ", failed" if key in check.failed else ""
    return Line(f"{key}: slope {check.slopes[key]:+.2f}{verdict}", style, points)
