"""Streams the documents of a text file of any format."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from pretrain.data.cache import reading
from pretrain.data.readers.chunks import is_litdata, read_litdata, read_mds
from pretrain.data.readers.delimited import read_csv
from pretrain.data.readers.json_records import read_json
from pretrain.data.readers.opening import COMPRESSED, BadRecord, TextFile, is_binary
from pretrain.data.readers.options import Note, ReadOptions
from pretrain.data.readers.plain import ARTICLE, read_articles, read_plain
from pretrain.data.readers.plugin import read_with, source_hash
from pretrain.data.readers.tables import read_columnar
from pretrain.data.readers.webdataset import read_webdataset
from pretrain.errors import UserError
from pretrain.registry import READERS

_OF_WIKIEXTRACTOR = re.compile(r"(^|/)wiki_\d+(\.bz2)?$")


class Format(NamedTuple):
    """A built-in reader. A plugin's is a plain function."""

    name: str  # part of the token cache's keys
    records: Callable[[TextFile, str], Iterator[str | BadRecord]] | None  # None: plain text
    unit: str = "line"


JSON = Format("json", read_json)
CSV = Format("csv 2", read_csv)
COLUMNAR = Format("columnar", read_columnar, "row")
PLAIN = Format("plain", None)
WEBDATASET = Format("webdataset", read_webdataset, "sample")
ARTICLES = Format("articles", read_articles)
MDS = Format("mds", read_mds, "sample")
LITDATA = Format("litdata", read_litdata, "sample")
for _format, _suffixes in {
    MDS: ("mds",),
    WEBDATASET: ("tar", "tgz"),
    JSON: ("jsonl", "json", "ndjson", "jsonlines"),
    CSV: ("csv", "tsv"),
    COLUMNAR: ("parquet", "pq", "arrow", "feather"),
    PLAIN: ("txt", "text", "md", "markdown", "rst"),
}.items():
    for _suffix in _suffixes:
        READERS.register(_suffix)(_format)


def suffix_of(name: str) -> str:
    return PurePath(COMPRESSED.sub("", name.lower())).suffix


def format_of(name: str) -> Format | None:
    """What a file's suffix chooses. A plugin's format is named by its source, so an edit makes new tokens."""
    if _OF_WIKIEXTRACTOR.search(name):
        return ARTICLES
    if is_litdata(name):
        return LITDATA
    suffix = suffix_of(name)[1:]
    reader = next((READERS[known] for known in READERS if known.lower() == suffix), None)
    if reader is None or isinstance(reader, Format):
        return reader
    return Format(source_hash(reader), functools.partial(read_with, reader))


def format_in(file: TextFile) -> Format:
    """What its suffix and its first bytes say."""
    head = file.head
    kind = format_of(file.name)
    if kind is COLUMNAR or re.match(rb"PAR1\x15|ARROW1\0|\xff\xff\xff\xff", head):
        return COLUMNAR
    if kind and kind in (WEBDATASET, MDS, LITDATA):
        return kind
    if head.startswith((b"PK\x03\x04", b"7z\xbc\xaf")) or head[257:262] == b"ustar":
        raise UserError(f"{file.name} is an archive or a spreadsheet. Unpack it, or save it as CSV.")
    start = head.decode(file.encoding, "ignore")
    if is_binary(start):
        raise UserError(
            f"{file.name}, line 1: this is binary data, not text. "
            "If it holds tokens, give it a name that ends in .bin, and do not compress it. "
            f"{file.utf16_advice()}."
        )
    if kind is ARTICLES and not start.lstrip().startswith(ARTICLE):  # written with --json
        kind = None
    return kind or (JSON if re.match(r"\s*(\[\s*)?\{\s*\"", start) else PLAIN)


def reader_key(name: str) -> str:
    """The suffix, and for a reader that is a plugin's or has changed, also its name."""
    detected = format_of(name)
    if detected is None or detected in (JSON, COLUMNAR, PLAIN):
        return suffix_of(name)
    return f"{suffix_of(name)} {detected.name}"


def options_key(options: ReadOptions, names: Sequence[str]) -> Any:
    """For cache keys. A key that is unset, or means nothing for a file's format, leaves no trace."""
    keys = []
    for name in names:
        file_options = options.of(name)
        kind = format_of(name)
        key: list[Any] = [file_options.field, file_options.encoding, file_options.skip_bad_lines]
        if kind is CSV:
            key += [file_options.quoting, suffix_of(name)]
        if file_options.split_on and kind in (PLAIN, ARTICLES, None):
            key += [file_options.split_on]
        if kind is WEBDATASET and not file_options.has_old_rules:
            key += [file_options.split]
        keys.append(key)
    return keys[0] if keys.count(keys[0]) == len(keys) else keys


class Documents:
    """Iterates over (text, whether it ends its document). Only plain files come in several parts.

    Documents with nothing but white space are left out.
    """

    def __init__(self, path: Path, name: str, options: ReadOptions) -> None:
        self.path = path
        self.name = name
        self.options = options.of(name)
        self.note: Note | None = None
        self.bytes_read = self.skipped = 0
        self.first_skipped: str | None = None
        self.record: int | None = None  # the latest one's number, from 1; None until the file is opened

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        with reading(self.name), TextFile(self.path, self.name, self.options.encoding, self.options) as file:
            kind = format_in(file)
            records = kind.records and kind.records(file, self.options.field)
            for part in self._documents(file, records, kind.unit) if records else self._plain(file):
                self.bytes_read = file.raw.tell()
                yield part
            self.note = file.note

    def _plain(self, file: TextFile) -> Iterator[tuple[str, bool]]:
        self.record = 1
        for text, closes in read_plain(file):
            yield text, closes
            self.record += closes

    def _documents(
        self, file: TextFile, records: Iterator[str | BadRecord], unit: str
    ) -> Iterator[tuple[str, bool]]:
        good = False
        self.record = 0
        for record in records:
            self.record += 1
            if isinstance(record, BadRecord):
                problem = f"{self.name}, {unit} {file.line}: {record}."
                if not self.options.skip_bad_lines:
                    when = "To skip such records" if good else "If only some records are like this"
                    raise UserError(f"{problem} {when}, set data.skip_bad_lines=true.")
                self.skipped += 1
                self.first_skipped = self.first_skipped or problem
            elif record and not (isinstance(record, str) and record.isspace()):
                good = True
                yield record, True
        if self.skipped and not good:
            raise UserError(f"{self.first_skipped} No record of this file can be read.")
