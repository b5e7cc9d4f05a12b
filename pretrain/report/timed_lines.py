"""The few lines of metrics.jsonl that goodput needs, found without parsing the million others."""

import bisect
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path

from pretrain.run import records


def timed_lines(path: Path, marks: Iterable[bytes], times: Iterable[float]) -> Iterator[records.Record]:
    """The first and the last lines, those that hold one of `marks`, and those around each of `times`.

    Each comes with the line before it. Between the lines that are given lie only ordinary steps.
    """
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:

        def start_of(offset: int) -> int:
            return text.rfind(b"\n", 0, max(offset, 0)) + 1

        def line_at(start: int) -> records.Record | None:
            text.seek(start)
            return records.parse(text.readline())

        def time_at(offset: int) -> float:
            time = (line_at(start_of(offset)) or {}).get("time")
            return time if isinstance(time, int | float) else float("inf")

        last = len(text) - 1
        offsets = {0, last}
        for mark in marks:
            offset = -1
            while (offset := text.find(mark, offset + 1)) >= 0:
                offsets.add(offset)
        for time in times:
            offsets.add(bisect.bisect_right(range(last), time, key=time_at))

        starts = set(map(start_of, offsets))
        for _ in range(2):  # the last line may be torn, and a time may equal its line's
            starts |= {start_of(start - 1) for start in starts}
        yield from filter(None, map(line_at, sorted(starts)))
