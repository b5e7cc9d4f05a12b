"""The coordinate check as one SVG file: a panel for each activation, with its size and its change."""

import math

from pretrain.report.chart import HEIGHT, WIDTH, Chart, Line, Point, colour, draw
from pretrain.scale.check import Check

COLUMNS = 2
CAPTION = 24
STYLE = "text { font: 12px sans-serif; fill: #444 } .grid { stroke: #ddd; stroke-width: .7 }"


def drawn(check: Check) -> str:
    names = [name for name in check.values if not name.endswith("_change")]
    panels = []
    for index, name in enumerate(names):
        row, column = divmod(index, COLUMNS)
        place = f'x="{column * WIDTH}" y="{row * (HEIGHT + CAPTION)}"'
        panels.append(f'<svg {place} width="{WIDTH}" height="{HEIGHT + CAPTION}">{_panel(check, name)}</svg>')
    size = f'width="{COLUMNS * WIDTH}" height="{math.ceil(len(names) / COLUMNS) * (HEIGHT + CAPTION)}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{STYLE}</style>'
        f'<rect {size} fill="white"/>{"".join(panels)}</svg>\n'
    )


def _panel(check: Check, name: str) -> str:
    lines = []
    captions = []
    for style, key in enumerate(key for key in (name, f"{name}_change") if key in check.values):
        pairs = zip(check.sizes, check.values[key], strict=True)
        points = [Point(size, y, y, y) for size, y in pairs if 0 < y < math.inf]
        if points:
            lines += [Line(key, style, points)]
        text = f"{key}: slope {check.slopes[key]:+.2f}{', failed' * (key in check.failed)}"
        captions.append(f'<tspan dx="16" fill="{colour(style)}">{text}</tspan>')
    chart = draw(Chart(name, lines, from_zero=True, against=check.axis), check.axis) if lines else ""
    caption = f'<text x="40" y="{CAPTION - 4}">{"".join(captions)}</text>'
    return f'{caption}<svg y="{CAPTION}" height="{HEIGHT}">{chart}</svg>'
