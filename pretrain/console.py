"""Messages, tables and progress bars. Users' text is shown as text."""

import io
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
log = logging.getLogger("pretrain")
JOB_NAME = "PRETRAIN_JOB_NAME"  # an environment variable: leads the lines of a job that runs beside others

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def readable_json(value: object) -> str:
    """With letters of any script as they are, and only control characters escaped, if the output is UTF-8."""
    text = json.dumps(value, ensure_ascii=not (sys.stdout.encoding or "utf-8").lower().startswith("utf"))
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def short(number: float, digits: int = 3) -> str:
    """12,345,678 as 12.3M."""
    for least, size, unit in ((1e12, 1e12, "T"), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if least <= abs(float(f"{number:.{digits}g}")) < 1e15:  # 999,900 rounds up to 1M
            return f"{number / size:.{digits}g}{unit}"
    return f"{number:.{digits if abs(number) < 1e3 else max(digits, 4)}g}"


def table(rows: Iterable[Sequence[object]], numbers: bool = False) -> str:
    """Aligned columns, one line a row. With `numbers`, all columns but the first align right."""
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(str(cell)).replace("\n", "\\n")) for cell in row))
    for column in grid.columns[1:]:
        column.justify = "right" if numbers else "left"
    text = io.StringIO()
    Console(file=text, width=10**6, force_terminal=False, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        job = f"[{os.environ[JOB_NAME]}] " if JOB_NAME in os.environ else ""
        console.print(printable(job + prefix + record.getMessage()))


def start_logging(leader: bool = True) -> None:
    """The leading rank speaks for the job; the others report only errors of their own."""
    log.handlers = [_ConsoleHandler()]
    log.propagate = False
    log.setLevel(logging.INFO if leader else logging.ERROR)


@contextmanager
def only_errors_logged() -> Iterator[None]:
    """For work that is done again, and has told all that there is to tell."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def progress_bar(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the bar, which shows only on the leader's terminal."""
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal and log.isEnabledFor(logging.INFO)),
    ) as bars:
        task = bars.add_task(printable(description), total=total)
        yield lambda amount: bars.advance(task, amount)


@contextmanager
def live_text(redraw: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows a text on standard output: in place on a terminal, or else if new."""
    output = Console()
    if redraw and output.is_terminal:
        with Live(console=output, auto_refresh=False) as live:
            yield lambda text: live.update(Text(text), refresh=True)
        return
    shown = None

    def show(text: str) -> None:
        nonlocal shown
        if text != shown:
            print(text, flush=True)
        shown = text

    yield show
