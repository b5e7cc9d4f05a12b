"""JSON Lines, JSON arrays and indented objects, all streamed."""

import json
import re
from collections.abc import Iterator
from typing import Any, TypeVar

from pretrain.data.readers.fields import text_of
from pretrain.data.readers.opening import LONGEST_RECORD, TOO_LONG, BadRecord, TextFile

T = TypeVar("T")
DEEPEST_NESTING = 100
_TOO_DEEP = f"the record nests deeper than the limit of {DEEPEST_NESTING} levels"
BLANK_LINE = ()  # empty, and no value that JSON gives
_BLOCK = 2**18
_SPACE = re.compile(r"[\s\ufeff]*")
# Raw tabs in strings, and integers of any length
_DECODER = json.JSONDecoder(
    strict=False, parse_int=lambda digits: (int if len(digits) < 99 else float)(digits)
)


def read_json(file: TextFile, field: str | None) -> Iterator[Any]:
    """The content decides the layout, since `.json` files hold any of them. With no field: whole records."""
    start = file.head.decode(file.encoding, "ignore").lstrip("\ufeff \t\r\n")
    is_array = re.match(r"\[\s*([{\"\]]|null|$)", start)
    is_indented = re.match(r"\{\s*[\r\n]\s*\"|\{[^\r\n]*[,\[{][ \t]*\r?\n[ \t]+[\"{]", start)
    return _Values(file).texts(field) if is_array or is_indented else _lines(file, field)


def _lines(file: TextFile, field: str | None) -> Iterator[Any]:
    while True:
        try:
            if not (line := file.next_line()):
                return
            if line := line.strip("\ufeff \t\n\x1a"):  # joined files keep their byte-order marks
                yield _text(_DECODER.decode(line), field)
            else:
                yield BLANK_LINE  # so that a record's number is its line's
        except json.JSONDecodeError as error:
            yield _invalid(error)
        except RecursionError:
            yield BadRecord(_TOO_DEEP)
        except BadRecord as problem:
            yield problem


def text_of_json(record: str, field: str) -> str:
    try:
        return _text(_DECODER.decode(record), field)
    except RecursionError:
        raise BadRecord(_TOO_DEEP) from None


def _invalid(error: json.JSONDecodeError) -> BadRecord:
    return BadRecord(f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})")


def _text(record: Any, field: str | None) -> Any:
    level = [record] if isinstance(record, dict | list) else []
    for _ in range(DEEPEST_NESTING):
        children = (child for value in level for child in (value.values() if type(value) is dict else value))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            break
    else:
        raise BadRecord(_TOO_DEEP)
    if field is None:
        return record
    text = text_of(record, field)
    try:
        text.encode()
    except UnicodeEncodeError:  # half of a surrogate pair, as scraped text has where it was cut
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


class _Values:
    """Records that may span lines or share one, in arrays or one after another."""

    def __init__(self, file: TextFile) -> None:
        self.file = file
        self.buffer = ""
        self.position = 0

    def texts(self, field: str | None) -> Iterator[Any]:
        while self._peek():
            for record, start in self._array() if self._peek() == "[" else [self._value()]:
                try:
                    value = _text(record, field)
                except BadRecord as problem:
                    value = problem
                ended = self.file.line
                yield value if isinstance(value, str) else self._at(start, value)  # it may yet be refused
                self.file.line = ended

    def _array(self) -> Iterator[tuple[Any, int]]:
        self.position += 1
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self.position += 1
            elif self._peek() != "]":
                cause = "a comma is missing" if self._peek() else "the file ends within an array"
                raise self._at(self.position, BadRecord(cause))
        self.position += 1

    def _at(self, position: int, result: T) -> T:
        """Points the file's line number at a place in the buffer."""
        self.file.line += 1 - self.buffer.count("\n", position)
        return result

    def _read_more(self) -> bool:
        block = self.file.block(max(_BLOCK, min(len(self.buffer) - self.position, LONGEST_RECORD // 4)))
        if block:
            self.buffer = self.buffer[self.position :] + block
            self.position = 0
        return bool(block)

    def _peek(self) -> str:
        while True:
            self.position = _SPACE.match(self.buffer, self.position).end()  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _value(self) -> tuple[Any, int]:
        """The next value, and where it starts in the buffer."""
        while True:
            start = self.position
            try:
                value, end = _DECODER.raw_decode(self.buffer, start)
                if end < len(self.buffer) or not self._read_more():  # a number may go on
                    self.position = end
                    return value, start
            except RecursionError:
                raise self._at(start, BadRecord(_TOO_DEEP)) from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if unfinished and len(self.buffer) - start > LONGEST_RECORD:
                    raise self._at(start, BadRecord(TOO_LONG)) from None
                if not (unfinished and self._read_more()):
                    raise self._at(error.pos, _invalid(error)) from None
