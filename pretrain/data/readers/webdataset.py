"""WebDataset: a tar file in which the members that share a name, up to its first dot, are one sample."""

import itertools
import json
import tarfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pretrain.data.readers.json_records import text_of_json
from pretrain.data.readers.names import ABOUT_THE_DATA, Splits
from pretrain.data.readers.opening import (
    COMPRESSED,
    DAMAGE,
    LONGEST_RECORD,
    BadRecord,
    TextFile,
    decompressed,
)
from pretrain.data.readers.options import Note
from pretrain.errors import UserError

_LONGEST_HEADER = 2**20
_EXTENSIONS = (b"x", b"g", b"X", b"L", b"K")  # the types of header that tarfile reads whole


class _Header(tarfile.TarInfo):
    """tarfile takes a cut or damaged header for the end of the archive, and believes any size."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            member = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            if kind == "EOFHeaderError":  # a block of zeros, which ends each of several joined archives
                archive.may_end = True
            elif kind != "EmptyHeaderError" or not archive.may_end:
                raise tarfile.ReadError(str(error)) from None
            raise
        archive.may_end = False
        return member

    def _proc_member(self, archive: Any) -> Any:
        if self.size < 0 or (self.type in _EXTENSIONS and self.size > _LONGEST_HEADER):
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class _Archive(tarfile.TarFile):
    tarinfo = _Header
    may_end = False


class _Doubts:
    """Signs of an ordinary archive, whose members would be chosen by name if it were a folder."""

    SKIPPED = "members skipped for want of a suffix"
    ABOUT = "samples read though named like a README"
    HELD = "samples read though they are named like held-out data"
    LEFT_OUT = "samples left out as a README or as of another split"

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.firsts: dict[str, str] = {}

    def add(self, doubt: str, name: str) -> None:
        self.counts[doubt] += 1
        self.firsts.setdefault(doubt, name[:200])

    def note(self, samples: int) -> Note | None:
        told = "; ".join(
            f"{doubt} ({count:,}, such as {self.firsts[doubt]!r})"
            for doubt, count in self.counts.items()
            if doubt != self.HELD or count < samples
        )
        return Note(f"is read as a WebDataset, with {told}. To choose, unpack it.") if told else None


def read_webdataset(file: TextFile, field: str) -> Iterator[str | BadRecord]:
    """READMEs and the samples of another split are left out, unless the archive has nothing else.

    The file's `line` counts samples.
    """
    is_empty = True
    for text in _samples(file, field, file.options.split):
        is_empty = False
        yield text
    if is_empty and file.line:
        with file.again() as again:
            for text in _samples(again, field, None):
                file.line = again.line
                yield text
            file.note = again.note


def _samples(file: TextFile, field: str, split: str | None) -> Iterator[str | BadRecord]:
    """With no `split`, the samples of every split."""
    doubts = _Doubts()
    try:
        with _Archive.open(fileobj=file.bytes, mode="r|", ignore_zeros=True) as archive:
            for key, members in itertools.groupby(_members(archive, doubts), lambda member: member[0]):
                file.line += 1
                if doubt := _reason_to_leave_out(key, split):
                    if not file.options.has_old_rules:
                        doubts.add(doubts.LEFT_OUT, key)
                        continue
                    doubts.add(doubt, key)
                try:
                    yield _text(file, field, archive, members)
                except BadRecord as problem:
                    yield BadRecord(f"in {key[:200]}, {problem}")
    except (tarfile.TarError, ValueError, RecursionError, *DAMAGE) as error:
        raise UserError(
            f"{file.name}, sample {file.line} or soon after: the file is cut short or damaged ({error}); "
            "copy or download it again."
        ) from None
    file.note = doubts.note(file.line)


def _reason_to_leave_out(key: str, split: str | None) -> str | None:
    names = key.split("/")
    if ABOUT_THE_DATA.fullmatch(names[-1]):
        return _Doubts.ABOUT
    unwanted = {"train": ("validation", "test"), "validation": ("train",), None: ()}[split]
    return _Doubts.HELD if Splits().of(names) in unwanted else None


def _members(archive: Any, doubts: _Doubts) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """(sample, suffix, member)."""
    while member := archive.next():
        archive.members.clear()  # it would keep every header
        folder, slash, name = member.name.rpartition("/")
        stem, _, suffix = name.partition(".")
        if member.issparse():
            raise tarfile.ReadError("it has a sparse member")
        if stem and suffix and not member.isdir():
            yield folder + slash + stem, COMPRESSED.sub("", suffix.lower()), member
        elif stem and not member.isdir():
            doubts.add(doubts.SKIPPED, member.name)
        while (left := archive.offset - archive.fileobj.tell()) > 0:  # its own seek never notices the end
            if not archive.fileobj.read(min(left, 2**16)):
                raise EOFError("it ends within a member")


def _text(file: TextFile, field: str, archive: Any, members: Iterator[tuple[str, str, Any]]) -> str:
    """The member whose suffix is the field, where `txt` stands for `text`, or else a field of the JSON."""
    wanted = [field.lower(), *["txt"] * (field == "text"), "json"]
    suffixes: list[str] = []
    texts: dict[str, bytes] = {}
    for _, suffix, member in members:
        if suffix in texts:
            raise BadRecord(f"two members end in .{suffix}")
        suffixes = [*suffixes[:19], suffix[:40]]
        if suffix in wanted:
            if not member.isfile():
                raise BadRecord("the text is a link; pack it with tar --dereference --hard-dereference")
            texts[suffix] = decompressed(archive.extractfile(member)).read(LONGEST_RECORD + 1)
    if not (chosen := next((suffix for suffix in wanted if suffix in texts), None)):
        raise BadRecord(
            f"no member holds {field}; set data.text_field to one of its suffixes ({', '.join(suffixes)}), "
            "or unpack the file if it is no WebDataset"
        )
    if len(texts[chosen]) > LONGEST_RECORD:
        raise BadRecord(f"the member is longer than the limit of {LONGEST_RECORD:,} bytes; split it")
    text = file.decode(texts[chosen])
    try:
        return text_of_json(text, field.removeprefix("json.")) if chosen == "json" else text
    except json.JSONDecodeError as error:
        raise BadRecord(f"this is not valid JSON ({error}); unpack the file if it is no WebDataset") from None
