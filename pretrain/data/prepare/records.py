"""Records whose field holds no text, but token ids or a conversation."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, Literal

import numpy as np

from pretrain.config.data import HOW_TO_BRANCH
from pretrain.data.cache import Cache, digest, reading
from pretrain.data.prepare.embedded import structure_in
from pretrain.data.prepare.pieces import IdPiece
from pretrain.data.readers import (
    ARTICLES,
    COLUMNAR,
    CSV,
    JSON,
    LITDATA,
    MDS,
    PLAIN,
    Documents,
    Note,
    ReadOptions,
    format_in,
    format_of,
)
from pretrain.data.readers.chunks import litdata_records, mds_records
from pretrain.data.readers.delimited import read_csv
from pretrain.data.readers.fields import LOSS_MASKS, split_field
from pretrain.data.readers.json_records import BLANK_LINE, read_json
from pretrain.data.readers.opening import BadRecord, TextFile
from pretrain.data.readers.tables import read_columnar
from pretrain.data.sources.paths import DataFile
from pretrain.errors import UserError

Content = Literal["text", "ids", "chat"]
Convert = Callable[[Any, dict[str, Any]], IdPiece]  # (the field's value, its record)
_RECORDS: dict[Any, Callable[[TextFile, str], Iterator[Any]]] = {
    JSON: lambda file, field: read_json(file, None),
    COLUMNAR: lambda file, field: read_columnar(file, field, as_records=True),
    CSV: lambda file, field: read_csv(file, field, as_records=True),
    MDS: mds_records,
    LITDATA: litdata_records,
}
_LISTS: dict[type, Content] = {dict: "chat", int: "ids", float: "ids"}  # floats are then refused as ids
_VOTES = 4  # records that agree on what a file holds


class Records(Documents):
    """Bad records are told, skipped and counted as those of text are."""

    def values(self, convert: Callable[[Any, dict[str, Any]], Any]) -> Any:
        """Of the records whose field is not empty."""
        with reading(self.name), TextFile(self.path, self.name, self.options.encoding, self.options) as file:
            kind = format_in(file)
            if kind.records is None:
                raise UserError(
                    f"{self.name} has no records, as the files before it do. Make it a source apart."
                )
            records = _RECORDS.get(kind, kind.records)(file, self.options.field)
            for value, _ in self._documents(
                file, (self._one(record, convert) for record in records), kind.unit
            ):
                self.bytes_read = file.raw.tell()
                yield value
            self.note = self.note or file.note

    def _one(self, record: Any, convert: Callable[[Any, dict[str, Any]], Any]) -> Any:
        if record is BLANK_LINE or isinstance(record, BadRecord):
            return record
        try:
            value = record
            rest = self.options.field
            beside: dict[str, Any] = {}  # the fields at each level of a dotted path
            while rest and isinstance(value, dict):
                if not (beside and self.options.has_old_rules):
                    beside = beside | value
                name, rest = split_field(rest, value)
                value = value[name]
            if value is None or (isinstance(value, str | bytes | list | np.ndarray) and not len(value)):
                return None
            if self.options.has_old_rules:
                self.note = self.note or _ignored_mask(beside)
            return convert(value, beside)
        except BadRecord as problem:
            return problem


def _ignored_mask(record: dict[str, Any]) -> Note | None:
    for name, unscored in {"labels": -100, **dict.fromkeys(LOSS_MASKS, 0)}.items():
        if isinstance(values := record.get(name), list | np.ndarray) and unscored in values:
            return Note(
                f"has {name} of {unscored}, which are not used: every token counts in the loss. "
                + HOW_TO_BRANCH
            )
    return None


class Contents:
    """Tells what a source's files hold, by the first records of the first file that is read the same way."""

    def __init__(self, options: ReadOptions, cache: Cache) -> None:
        self._options = options
        self._cache = cache
        self._known: dict[Any, Content | None] = {}

    def of(self, file: DataFile) -> Content:
        if file.holds_tokens:
            return "ids"
        kind = format_of(file.name)
        field = self._options.of(file.name).field
        is_named_text = field == "text" and kind is not LITDATA  # its samples may have no names
        if self._options.has_old_rules:
            if kind not in _RECORDS or kind is CSV or is_named_text:
                return "text"
        elif kind in (PLAIN, ARTICLES) or (is_named_text and not (kind and file.path)):
            return "text"
        key = kind, field, file.local().parent if kind is LITDATA else None
        if not self._known.get(key):
            entry = digest(file.name, field) if self._options.has_old_rules else digest(file.name, field, 2)
            self._known[key] = (
                self._look(file)
                if file.path  # otherwise it is not downloaded again
                else self._cache.remember(f"hub/{entry}.json", lambda: self._look(file))
            )
        return self._known[key] or "text"

    def _look(self, file: DataFile) -> Content | None:
        """What most of them hold, since a corpus of text may well have a document that is JSON."""
        records = Records(file.local(), file.name, self._options)
        votes: Counter[Content] = Counter()
        try:
            with closing(records.values(lambda value, record: [value])) as values:
                for (value,) in values:
                    content = self._content_of(value, records.options.field)
                    votes[content] += 1
                    if self._options.has_old_rules or votes[content] == _VOTES:
                        break
        except UserError:
            # Other formats usually hold text, and their faults are reported when that is read.
            if not votes and format_of(file.name) in (LITDATA, MDS):
                raise
        return votes.most_common(1)[0][0] if votes else None

    def _content_of(self, value: Any, field: str) -> Content:
        if isinstance(value, np.ndarray) or (isinstance(value, bytes) and b"\0" in value):
            return "ids"
        if isinstance(value, list) and type(value[0]) in _LISTS:
            return _LISTS[type(value[0])]
        if self._options.has_old_rules:
            return "text"
        if isinstance(value, list) and isinstance(value[0], str):  # Arrow's JSON type: a string a message
            value = f"[{value[0]}]" if value[0].startswith("{") else ""
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        return (isinstance(value, str) and structure_in(value, field)) or "text"
