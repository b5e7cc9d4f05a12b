"""Line charts as inline SVG, which need no script and no network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple

WIDTH = 560
HEIGHT = 280
LEFT = 56
RIGHT = 18
TOP = 16
BOTTOM = 40
COLOURS = ("#2a78d6", "#e8710a", "#1a9e6e", "#c8438b", "#7a5cd6", "#b58b00", "#2aa7b8", "#8a6d5a")
DASHES = ("none", "7 3", "2 3", "9 3 2 3")
MARKS = {"restart": "▼", "spike": "▲", "rollback": "◀", "change": "◆", "failure": "✕"}


class Point(NamedTuple):
    """The mean and the extremes of neighbouring steps."""

    x: float
    mean: float
    low: float
    high: float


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


def stroke(style: int) -> str:
    dashes = DASHES[style // len(COLOURS) % len(DASHES)]
    return f'fill="none" stroke="{colour(style)}" stroke-width="1.6" stroke-dasharray="{dashes}"'


def short(number: float, digits: int = 3) -> str:
    for size, unit in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e4, "k")):
        if size <= abs(number) < 1e15:
            return f"{number / (size if unit != 'k' else 1e3):.{digits}g}{unit}"
    return f"{number:.{digits if abs(number) < 1e3 else max(digits, 4)}g}"


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Round numbers within the range."""
    rough = max((high - low) / 6, least_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    if high < 3 * low:
        return _ticks(low, high)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1, 2, 3, 5, 7) if high < 20 * low else (1, 3) if high < 1e3 * low else (1,)
    ticks = [tick for power in powers for factor in factors if low <= (tick := factor * 10.0**power) <= high]
    return ticks[:: len(ticks) // 8 + 1]


def draw(chart: Chart, x_name: str) -> str:
    points = [point for line in chart.lines for point in line.points]
    last = 1.005 * max(1.0, *(point.x for point in points), *(mark.x for mark in chart.marks))
    first = 0.0
    x_scale = math.log if chart.against else float
    if chart.against:
        x_name = chart.against
        xs = [point.x for point in points]
        first = min(xs) / 1.15
        last = max(xs) * 1.15
    low = min(point.low for point in points)
    high = chart.ceiling
    logarithmic = chart.logarithmic and low > 0
    low = min(low, 0) if chart.from_zero else low
    margin = (high - low) * 0.04 if high - low > 1e-6 * abs(high) else abs(high) * 0.05 or 1
    high += margin
    low = low / (high / low) ** 0.03 if logarithmic else low - (margin if low else 0)
    scale = math.log if logarithmic else float

    def across(x: float) -> float:
        share = (x_scale(x) - x_scale(first)) / (x_scale(last) - x_scale(first))
        return round(LEFT + (WIDTH - LEFT - RIGHT) * share, 1)

    def down(y: float) -> float:
        y = min(y, high)
        return round(TOP + (HEIGHT - TOP - BOTTOM) * (scale(high) - scale(y)) / (scale(high) - scale(low)), 1)

    floor = HEIGHT - BOTTOM
    parts = []
    for tick in _log_ticks(low, high) if logarithmic else _ticks(low, high):
        parts.append(f'<path class="grid" d="M{LEFT} {down(tick)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{down(tick) + 4}" text-anchor="end">{short(tick, 6)}</text>')
    for tick in _log_ticks(first, last) if chart.against else _ticks(0, last, least_step=1):
        label = f"{tick:.3g}" if chart.against else short(tick)
        parts.append(f'<path class="grid" d="M{across(tick)} {TOP}V{floor + 4}"/>')
        parts.append(f'<text x="{across(tick)}" y="{floor + 17}" text-anchor="middle">{label}</text>')
    parts.append(
        f'<text x="{(LEFT + WIDTH - RIGHT) / 2}" y="{HEIGHT - 5}" text-anchor="middle">{x_name}</text>'
    )

    for line in chart.lines:
        path = " ".join(f"{across(point.x)},{down(point.mean)}" for point in line.points)
        hint = f"<title>{escape(line.label)}: {short(line.points[-1].mean, 5)} at the end</title>"
        if any(point.low < point.high for point in line.points):
            edge = [(p.x, p.high) for p in line.points] + [(p.x, p.low) for p in reversed(line.points)]
            band = " ".join(f"{across(x)},{down(y)}" for x, y in edge)
            paint = colour(line.style)
            parts.append(f'<polygon points="{band}" fill="{paint}" stroke="{paint}" opacity=".25"/>')
        parts.append(f'<polyline points="{path}" {stroke(line.style)}>{hint}</polyline>')
        if len(line.points) <= 30:
            for point in line.points:
                at = f"{point.x:.3g}" if chart.against else f"{point.x:,.0f}"
                hint = f"<title>{escape(line.label)}: {short(point.mean, 5)} at {x_name} {at}</title>"
                place = f'cx="{across(point.x)}" cy="{down(point.mean)}"'
                parts.append(f'<circle {place} r="2.5" fill="{colour(line.style)}">{hint}</circle>')
    kinds = [kind for kind in MARKS if any(mark.kind == kind for mark in chart.marks)]
    for mark in chart.marks:
        x = across(mark.x)
        paint = colour(mark.style)
        y = TOP - 3 + 11 * kinds.index(mark.kind)  # a row for each kind, since they come together
        parts.append(
            f'<g class="{mark.kind}"><title>{escape(mark.text)}</title>'
            f'<path d="M{x} {TOP}V{floor}" stroke="{paint}" stroke-dasharray="2 4" opacity=".6"/>'
            f'<text x="{x}" y="{y}" text-anchor="middle" style="fill:{paint}">{MARKS[mark.kind]}'
            "</text></g>"
        )
    label = escape(chart.title)
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
