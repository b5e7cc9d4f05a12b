"""JSON Lines files that grow by a line at a time. A kill may leave the last line torn."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pretrain.errors import retried
from pretrain.files import sync

Record = dict[str, Any]
LONGEST_LINE = 2**26


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN, so a number that is not finite becomes null."""
    return json.dumps({key: _finite(value) for key, value in record.items()}) + "\n"


def append(path: Path, record: Mapping[str, Any]) -> None:
    _append_bytes(path, as_line(record).encode())


def _append_bytes(path: Path, lines: bytes) -> None:
    size = None

    @retried
    def write() -> None:
        nonlocal size
        with path.open("ab") as file:
            if size is not None:  # what a failed attempt has left
                file.truncate(size)
            else:
                size = file.tell()
            file.write(lines)

    write()


@retried
def flush(path: Path) -> None:
    if path.exists():
        sync(path)


def parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


def read(path: Path) -> Iterator[Record]:
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(parse, iter(lambda: file.readline(LONGEST_LINE), b"")))


def _backwards(path: Path) -> Iterator[tuple[Record, int]]:
    """Whole records from the last to the first, each with the offset of its end."""
    if not path.exists():
        return
    with path.open("rb") as file:
        end = file.seek(0, 2)
        reach = 2**16
        while end > 0 and reach <= LONGEST_LINE:
            start = file.seek(max(0, end - reach))
            lines = file.read(end - start).splitlines(keepends=True)
            whole = lines[1:] if start else lines
            reach *= 1 if whole else 2
            for line in reversed(whole):
                if line.endswith(b"\n") and (record := parse(line)):
                    yield record, end
                end -= len(line)


@retried
def last(path: Path, having: str = "step") -> Record | None:
    return next((record for record, _ in _backwards(path) if having in record), None)


def _size_through(path: Path, step: float) -> int:
    return next((end for record, end in _backwards(path) if record["step"] <= step), 0)


def copy_after(path: Path, step: int, target: Path) -> None:
    """Append the whole lines of later steps to `target`."""

    @retried
    def later_lines() -> bytes:
        if not path.exists():
            return b""
        with path.open("rb") as file:
            file.seek(_size_through(path, step))
            return b"".join(line for line in file if line.endswith(b"\n"))

    if lines := later_lines():
        cut_after(target, math.inf)
        _append_bytes(target, lines)


@retried
def cut_after(path: Path, step: float) -> None:
    """Drop a torn line and the lines of later steps, which are about to be taken again."""
    size = _size_through(path, step)
    if not path.exists() or path.stat().st_size > size:
        with path.open("ab") as file:
            file.truncate(size)
