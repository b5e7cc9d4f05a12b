"""Opens a file as text, whatever its compression and encoding, and says where it goes wrong."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from pretrain.data.readers.options import Note, ReadOptions
from pretrain.errors import MachineFault, UserError, is_transient, refuse_placeholder
from pretrain.zstd import zstd

LONGEST_RECORD = 64 * 2**20  # characters
TOO_LONG = f"the record is longer than the limit of {LONGEST_RECORD:,} characters; split it"
COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


class BadRecord(Exception):
    """One line or row cannot be used, but the next may be."""


class _Members(io.RawIOBase):
    """Of bz2 or xz. Python's own readers take a later member that is damaged for the end of the file."""

    def __init__(self, file: io.BufferedReader, decompressor: Callable[[], Any]) -> None:
        self._file = file
        self._decompressor = decompressor
        self._member = decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = b""
        while not block:
            if self._member.eof:
                data = self._member.unused_data
                while not (data := data.lstrip(b"\0")):  # zeros may pad a member
                    if not (data := self._file.read(2**16)):
                        return 0
                self._member = self._decompressor()
            elif not self._member.needs_input:
                data = b""
            elif not (data := self._file.read(2**16)):
                raise EOFError("it ends within a member")
            block = self._member.decompress(data, len(buffer))
        buffer[: len(block)] = block
        return len(block)


def decompressed(file: io.BufferedReader) -> Any:
    """The first bytes decide, since suffixes lie."""
    head = file.peek(10)[:10]
    if head.startswith(b"\x1f\x8b\x08"):  # the first two alone may count an MDS shard's samples
        return gzip.GzipFile(fileobj=file)
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # or pzstd's skippable frame
        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})  # --long=31
    if head.startswith(b"BZh") and head[4:] in (b"1AY&SY", b"\x17rE8P\x90"):
        return io.BufferedReader(_Members(file, bz2.BZ2Decompressor))
    if head.startswith(b"\xfd7zXZ\x00"):
        return io.BufferedReader(_Members(file, lzma.LZMADecompressor))
    return file


def is_binary(start: str) -> bool:
    """Text has few control characters. UTF-16 that is read as UTF-8 has a zero beside each letter."""
    return len(re.findall(r"[\0-\x08\x0e-\x1a]", start)) > 4 + len(start) // 32 or start.startswith("%PDF-")


def _encoding_of(head: bytes, default: str) -> str:
    """A byte-order mark overrides the configured encoding."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    return default


class TextFile:
    """Every kind of line end reads as a line feed. `line` is the number of the last line read."""

    def __init__(
        self, path: Path, name: str, encoding: str = "utf-8", options: ReadOptions | None = None
    ) -> None:
        """A list or an index has no `options`: no key says how it is read."""
        self._path = path
        self._is_data = options is not None
        self.options = options or ReadOptions()
        self.note: Note | None = None
        self.name = name
        self.line = 0
        self._within_line = False
        self.raw = path.open("rb")
        try:
            self.bytes = decompressed(self.raw)
            self.head = self._guarded(self.bytes.peek, 4096)[:4096]
            refuse_placeholder(self.head, name)
        except BaseException:
            self.raw.close()
            raise
        self.encoding = _encoding_of(self.head, encoding)
        self._text = io.TextIOWrapper(self.bytes, self.encoding, errors="surrogateescape")

    def again(self) -> "TextFile":
        """For a second pass, from the start."""
        return TextFile(self._path, self.name, self.encoding, self.options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.raw.close()
        if isinstance(error, BadRecord):
            raise UserError(f"{self.name}, line {self.line}: {error}.") from None

    def _guarded(self, read: Any, size: int) -> Any:
        try:
            return read(size)
        except UnicodeError:
            cause = f"this is not valid {self.encoding}; the file may be cut short"
        except DAMAGE as error:
            if is_transient(error):
                raise MachineFault(f"Cannot read {self.name}: {error}.") from None
            cause = f"the file is cut short or damaged ({error}); copy or download it again"
        raise UserError(f"{self.name}, line {self.line + 1} or soon after: {cause}.")

    def check(self, text: str) -> str:
        """Refuses bytes that did not decode."""
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                byte = ord(text[error.start]) & 0xFF
                remedy = "save the file as UTF-8"
                if self._is_data:
                    remedy = (
                        "name this file's encoding, such as "
                        f"{self.options.override_for(self.name, encoding='cp1252')} "
                        "(match may be a folder or a glob; data.encoding is for all files)"
                    )
                raise BadRecord(f"byte 0x{byte:02x} is not valid {self.encoding}; {remedy}") from None
        return text

    def read_bytes(self, size: int) -> bytes:
        return self._guarded(self.bytes.read, size)

    def decode(self, member: bytes) -> str:
        """An archive's member, as a file of its own would be read."""
        encoding = _encoding_of(member[:4096], self.options.encoding)
        try:
            text = io.TextIOWrapper(io.BytesIO(member), encoding, errors="surrogateescape").read()
        except UnicodeError:
            raise BadRecord(f"this is not valid {encoding}") from None
        if is_binary(text[:4096]):
            raise BadRecord(f"this is binary data, not text. {self.utf16_advice()}")
        return self.check(text)

    def utf16_advice(self) -> str:
        override = self.options.override_for(self.name, encoding="utf-16-le")
        return f"If it is UTF-16 with no byte-order mark, add {override}, or the same with utf-16-be"

    def block(self, size: int) -> str:
        """The next `size` characters, checked. `line` then counts the lines that have ended."""
        text = self._guarded(self._text.read, size)
        try:
            self.check(text)
        except BadRecord:
            for line in text.split("\n"):
                self.line += 1
                self.check(line)
        self.line += text.count("\n")
        return text

    def next_line(self) -> str:
        """Empty at the end. After a BadRecord, the next call gives the line after it."""
        if self._within_line:
            while (rest := self._guarded(self._text.readline, 2**20)) and not rest.endswith("\n"):
                pass
        line = self._guarded(self._text.readline, LONGEST_RECORD + 1)
        self.line += bool(line)
        self._within_line = len(line) > LONGEST_RECORD and not line.endswith("\n")
        if self._within_line:
            raise BadRecord(TOO_LONG)
        return self.check(line)

    def lines(self) -> Iterator[str]:
        return iter(self.next_line, "")
