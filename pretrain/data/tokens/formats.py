"""The headers and side files of other trainers' tokens: Megatron, llm.c, datatrove, litgpt and NumPy."""

import bisect
import io
import itertools
import math
import os
import struct
import tokenize
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pretrain.data.cache import reading
from pretrain.data.readers.opening import TextFile
from pretrain.data.tokens.columns import WINDOW, Column
from pretrain.data.tokens.stream import Bounds, bounds_at
from pretrain.errors import UserError, refuse_placeholder

GPT2_SEPARATOR = 50256
_HEAD = 4096  # bytes
_PADDING = 64  # so many equal ids at a chunk's end are no text
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC = {20240520: ("<u2", GPT2_SEPARATOR), 20240801: ("<u4", 128000)}  # magic -> type, usual separator
_LLMC_OTHERS = {20240522: "evaluation", 20240328: "tokenizer", 20240326: "model", 20240803: "model"}


@dataclass(frozen=True)
class Layout:
    """What a file says about itself."""

    tokens: Column
    bounds: Bounds | None = None
    documents: int | None = None
    opener: int | None = None  # llm.c: the usual separator, which comes before each document
    index: Column | None = None  # what `bounds` reads
    is_width_assumed: bool = False  # nothing records it


def read_layout(path: Path, dtype: str | None) -> Layout:
    with reading(path):
        with path.open("rb", buffering=0) as file:
            head = file.read(_HEAD)
            size = os.fstat(file.fileno()).st_size
        refuse_placeholder(head, str(path))
        magic = int.from_bytes(head[:4], "little")
        if path.with_suffix(".idx").exists():
            layout = _megatron(path, size)
        elif head.startswith(b"\x93NUMPY"):
            layout = _numpy(path, head, size)
        elif head.startswith(b"LITPKDS") and len(head) >= 24:
            layout = _packed(path, head, size)
        elif path.name.startswith("chunk-") and _is_litdata(head, size):
            raise UserError(f"{path} is a litdata chunk. Put its index.json beside it.")
        elif magic in _LLMC and len(head) >= 1024:
            kind, opener = _LLMC[magic]
            layout = Layout(
                _column(path, size, kind, struct.unpack_from("<i", head, 8)[0], 1024), opener=opener
            )
        elif magic in _LLMC_OTHERS or magic in _LLMC:
            raise UserError(
                f"{path} is llm.c's {_LLMC_OTHERS.get(magic, 'header')} file, not a stream of tokens."
            )
        else:
            layout = _bare(path, head, size, dtype)
    stored_dtype = layout.tokens.dtype
    if dtype and np.dtype(dtype).itemsize != stored_dtype.itemsize:
        raise UserError(
            f"data.token_dtype={dtype} is the wrong width: {path} holds {stored_dtype.name} tokens. "
            f"Set data.token_dtype={stored_dtype.name}, or leave it out."
        )
    return layout


def _column(path: Path, size: int, dtype: str | np.dtype, count: int, offset: int = 0) -> Column:
    column = Column(path, np.dtype(dtype), count, offset)
    if size != (wanted := offset + count * column.dtype.itemsize):
        raise UserError(
            f"{path} has {size:,} bytes, but {count:,} {column.dtype.name} tokens need {wanted:,}. "
            "It is cut short, or its header or index belongs to another file; copy it again."
        )
    return column


def _numpy(path: Path, head: bytes, size: int) -> Layout:
    file = io.BytesIO(head)
    formats = np.lib.format
    try:
        first_version = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if first_version else formats.read_array_header_2_0
        shape, by_columns, dtype = read(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        raise UserError(f"{path} has a damaged NumPy header. Copy it again.") from None
    if dtype.kind not in "iu" or (by_columns and sum(length > 1 for length in shape) > 1):
        problem = "is stored by columns" if dtype.kind in "iu" else f"holds {dtype.name} values"
        raise UserError(f"{path} {problem}. Save the ids as np.ascontiguousarray(ids, np.uint32).")
    return Layout(_column(path, size, dtype, math.prod(shape), file.tell()))


def _packed(path: Path, head: bytes, size: int) -> Layout:
    """Older litgpt, lit-llama and TinyLlama. They fill a last chunk with their separator; we keep one."""
    version, code, count = struct.unpack_from("<QBQ", head, 7)
    if version != 1 or code not in _MEGATRON_TYPES:
        raise UserError(f"{path} has version {version} and type code {code}; we read integers, version 1.")
    tokens = _column(path, size, _MEGATRON_TYPES[code], count, 24)
    last = tokens.read(max(0, count - _PADDING), count)
    if len(last) == _PADDING and (last == last[0]).all():
        while count and not len(
            other := np.flatnonzero(tokens.read(low := max(0, count - WINDOW), count) != last[0])
        ):
            count = low
        tokens = Column(path, tokens.dtype, low + int(other[-1]) + 2 if count else 0, 24)
    return Layout(tokens)


def _is_litdata(head: bytes, size: int) -> bool:
    """A count of samples, and then offsets that start just after their own table."""
    count, first, second = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    return head.startswith(b"LDFZ01") or (count > 0 and 4 * count + 8 == first <= second <= size)


def _megatron(path: Path, size: int) -> Layout:
    index = path.with_suffix(".idx")
    with reading(index), index.open("rb", buffering=0) as file:
        head = file.read(64)
        index_size = os.fstat(file.fileno()).st_size
        refuse_placeholder(head, str(index))
        if not head.startswith(b"MMIDIDX\0\0") or len(head) < 34:
            raise UserError(
                f"{index} is not Megatron's MMIDIDX index. Move it away to read {path.name} as bare tokens."
            )
        version, code, sequences, edges = struct.unpack_from("<QBQQ", head, 9)
        if version != 1 or code not in _MEGATRON_TYPES:
            raise UserError(
                f"{index} has version {version} and type code {code}; we read integers, version 1."
            )
        if index_size - (34 + 12 * sequences + 8 * edges) not in (0, sequences) or not edges:
            raise UserError(
                f"{index} is cut short or damaged: its size does not fit its header. Copy it again."
            )
        dtype = np.dtype(_MEGATRON_TYPES[code])
        count = 0
        if sequences:  # the last one's start and length
            (start,) = struct.unpack("<q", os.pread(file.fileno(), 8, 26 + 12 * sequences))
            (length,) = struct.unpack("<i", os.pread(file.fileno(), 4, 30 + 4 * sequences))
            count = start // dtype.itemsize + length
    # [sequences] starts in bytes, then [edges] the first sequence of each document
    table = Column(index, np.dtype("<i8"), sequences + edges, 34 + 4 * sequences)

    def bounds(low: int, high: int) -> list[int]:
        def position(edge: int) -> int:
            sequence = table[edge]
            return table[sequence] // dtype.itemsize if 0 <= sequence < sequences else count

        firsts = range(sequences, table.size)
        first = bisect.bisect_left(firsts, low, key=position)
        return list(itertools.takewhile(lambda at: at <= high, map(position, firsts[first:])))

    return Layout(_column(path, size, dtype, count), bounds, edges - 1, index=table)


def _bare(path: Path, head: bytes, size: int, dtype: str | None) -> Layout:
    """No header: datatrove's side files tell the width, or else the ids do, or else the user."""
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b\x08\x00", b"\x1f\x8b\x08\x08", b"\x28\xb5\x2f\xfd")):
        raise UserError(
            f"{path} is an archive or a model, not a stream of tokens. Unpack it, or leave it out."
        )
    width = None
    index = Path(f"{path}.index")
    metadata = Path(f"{path}.metadata")
    bounds = documents = count = ends = None
    if path.suffix.lower() == ".ds":
        if metadata.exists():
            with TextFile(metadata, str(metadata)) as file:
                stated = file.next_line().rpartition("|")[2].strip()
                tokens = file.next_line().strip()
            if stated in ("2", "4"):
                width = int(stated)
                count = int(tokens) if tokens.isdecimal() and len(tokens) < 20 else None
        if index.exists() and (documents := index.stat().st_size // 8):
            ends = Column(index, np.dtype("<u8"), documents)
            bounds = bounds_at(ends)
            count = ends[documents - 1]
            width = width or (4 if size > 2 * count else 2)
    is_width_assumed = width is None
    width = width or evident_width(head)
    given = np.dtype(dtype or "<u2").newbyteorder("<")
    token_dtype = given if width in (None, given.itemsize) else np.dtype(f"<u{width}")
    if count is None and size % token_dtype.itemsize:
        raise UserError(
            f"{path} has {size:,} bytes, which is no whole number of {token_dtype.name} tokens. "
            "It is cut short, or data.token_dtype must name another width."
        )
    column = _column(path, size, token_dtype, size // token_dtype.itemsize if count is None else count)
    return Layout(column, bounds, documents, index=ends, is_width_assumed=is_width_assumed)


def evident_width(head: bytes) -> int | None:
    """Wide ids read as narrow ones raise no error, but every second value is then 0 or nearly."""
    for half in (4, 2, 1):
        pairs = np.frombuffer(head, f"<u{half}", len(head) // (2 * half) * 2).reshape(-1, 2)
        if len(pairs) >= 4 and pairs[:, 0].any():
            low, high = pairs.max(axis=0)
            if high == 0 or (half == 2 and high < 16 and low >= 4096):
                return 2 * half
    return None
