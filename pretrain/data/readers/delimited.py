"""CSV and TSV: one column of a table."""

import csv
import itertools
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, Literal

from pretrain.data.readers.fields import find_field, matches, side_names
from pretrain.data.readers.opening import COMPRESSED, LONGEST_RECORD, TOO_LONG, BadRecord, TextFile
from pretrain.data.readers.options import Note

_LINES_ABOVE_HEADER = 50
_LINES_READ_AGAIN = 100_000
_ENOUGH_SIGNS = 100
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold: spreadsheets do not quote the other kinds


def read_csv(file: TextFile, field: str, as_records: bool = False) -> Iterator[Any]:
    """Each row's cell, or `as_records` a record of that cell and those that bear on it."""
    csv.field_size_limit(LONGEST_RECORD)
    header, delimiter = _find_header(file, field)
    if header:
        yield from _below_header(file, field, header, delimiter, as_records)


def _splits(line: str) -> list[tuple[list[str], str]]:
    """The line's cells under each delimiter, the most cells first."""
    splits = [(next(csv.reader([line[: 2**20]], delimiter=mark)), mark) for mark in _DELIMITERS]
    return sorted(splits, key=lambda split: -len(split[0]))


def _find_header(file: TextFile, field: str) -> tuple[list[str], str]:
    """The first line that has the field as a cell, and the delimiter that makes it so."""
    widest: list[str] = []
    widest_line = 1
    for line in itertools.islice(file.lines(), _LINES_ABOVE_HEADER):
        for cells, delimiter in _splits(line):
            if matches(field, cells):
                return cells, delimiter if len(cells) > 1 else _ONE_COLUMN
            if len(cells) > len(widest) and (len(widest) < 2 or not all(widest)):
                widest = cells
                widest_line = file.line
    if widest:
        file.line = widest_line
        find_field(field, widest)
    return [], ","


def _split_rows(
    file: TextFile, delimiter: str, spaced: bool, quoting: bool
) -> Iterator[tuple[list[str] | BadRecord, int, list[str]]]:
    """Each row, its first line's number, and its lines. Those that a stray quote swallowed are read again."""
    taken: list[str] = []
    again: deque[str] = deque()

    def next_line() -> str:
        file.line += bool(again)
        line = again.popleft() if again else file.next_line()
        if line and len(taken) < _LINES_READ_AGAIN:
            taken.append(line)
        return line.removeprefix("\ufeff") if len(taken) == 1 else line  # joined files keep their marks

    style: Literal[0, 3] = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    while True:
        first_line = file.line + 1
        taken.clear()
        lines = iter(next_line, "")
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, quoting=style, strict=True)
        try:
            if (row := next(rows, None)) is None:
                return
            yield row, first_line, taken
        except BadRecord as problem:
            yield problem, first_line, []
        except csv.Error as error:
            unclosed = (
                f"a double quote is not closed, or not doubled within quoted text ({error}); if this file's "
                f"quotes are all text, add {file.options.override_for(file.name, quoting=False)}"
            )
            stray = BadRecord(TOO_LONG if "field limit" in str(error) else unclosed)
            last_line = file.line
            file.line = first_line
            if last_line - first_line >= len(taken):
                raise stray from None
            again.extendleft(reversed(taken[1:]))
            yield stray, first_line, taken


def _sign(row: list[str] | BadRecord, lines: list[str], delimiter: str, width: int) -> str:
    """What a row with a double quote, read as quoted, says about its writer."""
    if isinstance(row, BadRecord) or len(row) > width:
        return "broken"
    if lines[0].removeprefix("\ufeff").removesuffix("\n").split(delimiter) == row:
        return "within"  # no cell starts with a quote, so both readings agree
    if len(row) == width and any(line.count(delimiter) != width - 1 for line in lines):
        return "quoting"
    if any('"' in cell for cell in row) and any('""' in line for line in lines):
        return "quoting"  # they were doubled
    return "rows" if len(lines) > 1 and width > 1 else "either"  # each line would be a whole row


def _is_quoted(file: TextFile, delimiter: str, spaced: bool, width: int) -> bool:
    """Many writers of TSV never quote. A first pass makes one choice for the file, and tells of any doubt."""
    signs: Counter[str] = Counter()
    with file.again() as ahead:
        try:
            for row, line, lines in _split_rows(ahead, delimiter, spaced, True):
                if not lines and not file.options.skip_bad_lines:
                    break  # the second pass will stop here
                if line == file.line and lines and lines[0].startswith('"'):
                    return True  # even the header is
                if line > file.line and lines and '"' in lines[0]:
                    signs[_sign(row, lines, delimiter, width)] += 1
                    if signs["quoting"] + signs["broken"] >= _ENOUGH_SIGNS:
                        break
        except BadRecord:
            signs["broken"] += 1
    against = signs["broken"] or signs["rows"] or (signs["within"] and signs["either"])
    quoted = signs["quoting"] > signs["broken"] or not against
    if against or (signs["either"] and not signs["quoting"]):
        reading, other = ("as quoting, and dropped", "keep them") if quoted else ("as text", "drop them")
        text = f"has double quotes at the start of cells, which are read {reading}. To {other}, add"
        file.note = Note(text, {"quoting": not quoted})
    return quoted


def _names(cells: list[str]) -> set[str]:
    return {name for cell in cells if len(cell) < 256 and (name := cell.strip('" \t\xa0').casefold())}


def _below_header(
    file: TextFile, field: str, header: list[str], delimiter: str, as_records: bool
) -> Iterator[Any]:
    def layout() -> tuple[int, int]:
        """The field's column, and the number of columns up to the last that has a name."""
        last = max(place for place, name in enumerate(header) if name.strip())
        return header.index(find_field(field, header)), last + 1

    column, named = layout()
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # typed as "id, text"
    may_be_title = named == 1  # one that spells the field, with the real header below it
    if (quoting := file.options.quoting) is None:
        is_tsv = delimiter == "\t" or (
            delimiter == _ONE_COLUMN and COMPRESSED.sub("", file.name.lower()).endswith(".tsv")
        )
        quoting = not is_tsv or _is_quoted(file, delimiter, spaced, len(header))
    doubtful: dict[tuple[str, ...], int] = {}  # rows that spell the field -> their first line
    for row, line, lines in _split_rows(file, delimiter, spaced, quoting):
        if isinstance(row, list):
            if not any(map(str.strip, row)) or row == header:  # joined files repeat their header
                continue
            if may_be_title:
                cells, mark = _splits(delimiter.join(row).partition("\n")[0])[0]
                if len(cells) > 1 and matches(field, cells):
                    yield from _below_header(file, field, cells, mark, as_records)
                    return
                may_be_title = False
            if field.casefold() in (names := _names(row)) and matches(field, row):
                if len(names & _names(header)) > 1 or lines[0].startswith("\ufeff"):
                    header = row  # of a joined file, whose columns may differ
                    column, named = layout()
                    continue
                if len(doubtful) < 4 and len(row) > 1:  # a column of labels makes many, and headers few
                    doubtful.setdefault(tuple(row), line)
            # Empty cells at the end may be missing, but a row that stops at the text may have lost some.
            if len(row) >= min(column + 2, named) and not any(map(str.strip, row[len(header) :])):
                if as_records:
                    wanted = [header[column], *side_names(header)]
                    yield {name: cell for name, cell in zip(header, row, strict=False) if name in wanted}
                else:
                    yield row[column]
                continue
            switch = "" if quoting else f", and add {file.options.override_for(file.name, quoting=True)}"
            row = BadRecord(
                f"the row has {len(row)} cells and the header {named}; "
                f"put text that holds {delimiter!r} or a line break in double quotes{switch}"
            )
        last_line = file.line
        file.line = line
        yield row
        file.line = last_line
    if 0 < len(doubtful) < 4:
        file.note = Note(
            f"has the cell {field} in line {min(doubtful.values())}, which is read as a row. "
            "If it is the header of a joined file, give the files apart."
        )
