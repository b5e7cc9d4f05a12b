"""Line charts, drawn by matplotlib as SVG that needs no script and no network."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree import ElementTree

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pretrain.console import short
from pretrain.report.runs import Point

WIDTH = 420  # points
HEIGHT = 210
COLOURS = ("#2a78d6", "#e8710a", "#1a9e6e", "#c8438b", "#7a5cd6", "#b58b00", "#2aa7b8", "#8a6d5a")
DASHES = ((), (5, 2), (1, 2), (6, 2, 1, 2))
MARKS = {"restart": "▼", "spike": "▲", "rollback": "◀", "change": "◆", "failure": "✕"}
MOST_MARKED_POINTS = 30
STYLE: Any = {
    "axes.grid": True,
    "axes.edgecolor": "#8888",
    "axes.facecolor": "none",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.facecolor": "none",
    "font.size": 9,
    "grid.color": "#8884",
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "path.simplify": False,
    "svg.fonttype": "none",  # text stays text, which the page's style can colour
    "svg.hashsalt": "pretrain",  # the same chart gives the same bytes
    "text.parse_math": False,
    "xtick.minor.size": 0,
    "xtick.major.size": 0,
    "ytick.minor.size": 0,
    "ytick.major.size": 0,
}
_SVG = "http://www.w3.org/2000/svg"
ElementTree.register_namespace("", _SVG)
ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")


class Mark(NamedTuple):
    x: float
    kind: str
    text: str
    style: int


@dataclass(frozen=True)
class Line:
    label: str
    style: int
    points: Sequence[Point]
    sets_scale: bool = True  # if not, it runs along the top where it lies above the others


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    marks: list[Mark] = field(default_factory=list)
    logarithmic: bool = False
    from_zero: bool = False
    against: str = ""  # the name of a logarithmic x, in place of the run's progress

    @property
    def ceiling(self) -> float:
        scaling = [line for line in self.lines if line.sets_scale] or self.lines
        return max(point.high for line in scaling for point in line.points)


def colour(style: int) -> str:
    return COLOURS[style % len(COLOURS)]


def dashes(style: int) -> tuple[int, ...]:
    return DASHES[style // len(COLOURS) % len(DASHES)]


def plot(axes: Axes, chart: Chart, x_name: str) -> None:
    """Lines get the SVG ids `line-N`, their bands `band-N`, and marks `mark-N`."""
    ceiling = chart.ceiling
    floor = min(point.low for line in chart.lines for point in line.points)
    if chart.logarithmic and floor > 0 and ceiling > 3 * floor:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5) if ceiling < 100 * floor else (1,)))
    if chart.against:
        axes.set_xscale("log")

    for index, line in enumerate(chart.lines):
        xs = [point.x for point in line.points]
        means, lows, highs = ([min(point[part], ceiling) for point in line.points] for part in (1, 2, 3))
        paint = colour(line.style)
        marker = "o" if len(xs) <= MOST_MARKED_POINTS else ""
        linestyle = (0, dashes(line.style))
        axes.plot(xs, means, color=paint, linestyle=linestyle, marker=marker, gid=f"line-{index}")
        if lows != highs:
            axes.fill_between(xs, lows, highs, color=paint, alpha=0.25, gid=f"band-{index}")

    kinds = [kind for kind in MARKS if any(mark.kind == kind for mark in chart.marks)]
    for index, mark in enumerate(chart.marks):
        paint = colour(mark.style)
        height = 1 - 0.06 * kinds.index(mark.kind)  # a row for each kind, since they come together
        place = axes.get_xaxis_transform()
        axes.axvline(mark.x, color=paint, linestyle=":", linewidth=0.8, alpha=0.6)
        axes.text(
            mark.x, height, MARKS[mark.kind], transform=place, color=paint, ha="center", gid=f"mark-{index}"
        )

    if chart.from_zero and floor >= 0:
        axes.set_ylim(bottom=0)
    if not chart.against:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: short(value, 5))
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.set_xlabel(chart.against or x_name)


def as_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()


def draw(chart: Chart, x_name: str) -> str:
    """An <svg> element for a web page, with a tooltip on each line and mark."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(WIDTH / 72, HEIGHT / 72))
        plot(figure.add_axes((0.12, 0.16, 0.85, 0.78)), chart, x_name)
        svg = ElementTree.fromstring(as_svg(figure))

    tooltips = {f"mark-{index}": (mark.kind, mark.text) for index, mark in enumerate(chart.marks)}
    for index, line in enumerate(chart.lines):
        tooltips[f"line-{index}"] = ("line", f"{line.label}: {short(line.points[-1].mean, 5)} at the end")
        tooltips[f"band-{index}"] = ("band", f"{line.label}: the extremes")
    for group in list(svg.iter(f"{{{_SVG}}}g")):
        # The page holds many charts, so their groups' ids would repeat.
        if tooltip := tooltips.get(group.attrib.pop("id", "")):
            group.set("class", tooltip[0])
            ElementTree.SubElement(group, f"{{{_SVG}}}title").text = tooltip[1]
    svg.attrib = {"viewBox": svg.attrib["viewBox"], "role": "img", "aria-label": chart.title}
    return ElementTree.tostring(svg, encoding="unicode")
