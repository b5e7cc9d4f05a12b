"""MosaicML's MDS shards and litdata's chunks, which litgpt writes.

Both start with a count of samples and a table of their offsets. Only the wanted field is decoded, and
nothing is unpickled. Their own libraries would bring in every cloud's client.
"""

import functools
import itertools
import json
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.data.cache import stamp
from pretrain.data.readers.fields import MASKS, side_names, split_field, text_of
from pretrain.data.readers.opening import DAMAGE, BadRecord, TextFile, decompressed
from pretrain.data.readers.tables import records_of
from pretrain.errors import UserError
from pretrain.files import read_json

MOST_SAMPLES = 2**24  # in one file
LARGEST_SAMPLE = 2**28  # bytes
_INDEX = "index.json"
_LITDATA_NAME = re.compile(r"(^|/)chunk-\d+-\d+(\.zstd(:\d+)?)?\.bin$")
_MDS_TYPES = {8: "u1", 9: "i1", 16: "<u2", 17: "<i2", 32: "<u4", 33: "<i4", 64: "<u8", 65: "<i8"}
_LITDATA_TYPES = {
    "no_header_tensor": {11: "u1", 12: "i1", 13: "<i2", 14: "<i2", 15: "<i4", 16: "<i4", 17: "<i8", 18: "<i8"}
    | {20: "<u2"},
    "no_header_numpy": dict(enumerate(["i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4", "<u8"])),
}
_FRAMED = b"LDFZ01\0\0"
_ARROW_FOOTER = b"LDARW01\0"
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, struct.error, *DAMAGE)


@contextmanager
def _explained(name: Path | str) -> Iterator[None]:
    try:
        yield
    except BadRecord as problem:
        raise UserError(f"{name}: {problem}.") from None
    except _MALFORMED as error:
        raise UserError(
            f"{name} is cut short or damaged ({error!s:.200}). Copy or download it again."
        ) from None


def is_litdata(name: str) -> bool:
    return bool(_LITDATA_NAME.search(name)) and Path(name).with_name(_INDEX).is_file()


def is_chunk_index(path: Path) -> bool:
    if path.name != _INDEX or not path.is_file():
        return False
    with path.open("rb") as file:
        start = rb'\s*\{\s*"(shards"\s*:\s*\[\s*\{\s*"column_|chunks"\s*:\s*\[\s*\{\s*"chunk_)'
        return bool(re.match(start, file.read(256)))


def listed_chunks(folder: Path) -> list[Path] | None:
    """In the order of the folder's index, if it has one. An MDS shard may be there compressed or not."""
    if not is_chunk_index(index := folder / _INDEX):
        return None
    with _explained(index):
        values = read_json(index)
        choices = [[chunk["filename"]] for chunk in values.get("chunks", [])] + [
            [shard[form]["basename"] for form in ("raw_data", "zip_data") if shard.get(form)]
            for shard in values.get("shards", [])
        ]
        listed = []
        for names in choices:
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
                raise BadRecord(f"it lists {names[0]:.200}, which lies outside its folder")
            if not (there := [folder / name for name in names if (folder / name).is_file()]):
                raise BadRecord(
                    f"{names[-1]:.200} is missing. Fetch it, or give a glob of the files you have"
                )
            if there[0].suffix in (".br", ".snappy"):
                raise BadRecord(f"{there[0].name} has a compression that we do not read. Unpack it first")
            listed.append(there[0])
    return listed


def _take(stream: Any, size: int) -> bytes:
    if not 0 <= size <= LARGEST_SAMPLE:
        raise ValueError(f"it claims a part of {size:,} bytes, and the limit is {LARGEST_SAMPLE:,}")
    if len(data := stream.read(size)) < size:
        raise EOFError("it ends early")
    return data


def _offsets(stream: Any, count: int) -> np.ndarray:
    if count > MOST_SAMPLES:
        raise ValueError(f"it claims {count:,} samples, and the limit is {MOST_SAMPLES:,}")
    return np.frombuffer(_take(stream, 4 * count + 4), "<u4")


def _samples(file: TextFile, stream: Any, offsets: np.ndarray) -> Iterator[bytes]:
    for start, end in itertools.pairwise(map(int, offsets)):
        file.line += 1
        yield _take(stream, end - start)
    if stream.read(1):
        raise ValueError("it goes on after its last sample")


def _cell(sample: bytes, sizes: Sequence[int | None], column: int) -> bytes:
    """A sample starts with those of its cells' sizes that are not fixed."""
    varying = struct.unpack_from(f"<{sizes.count(None)}I", sample)
    given = iter(varying)
    lengths = [next(given) if size is None else size for size in sizes]
    edges = list(itertools.accumulate(lengths, initial=4 * len(varying)))
    if edges[-1] != len(sample):
        raise ValueError("a sample's cells do not add up to its size")
    return sample[edges[column] : edges[column + 1]]


def _decoded(cell: bytes, encoding: str, name: str) -> Any:
    """Text stays bytes."""
    kind, *details = encoding.split(":")
    if kind in ("str", "text", "bytes"):
        return cell
    if kind == "mds json":
        return json.loads(cell)
    if kind in _LITDATA_TYPES and int(details[0]) in _LITDATA_TYPES[kind]:
        return np.frombuffer(cell, _LITDATA_TYPES[kind][int(details[0])])
    if kind in _LITDATA_TYPES:
        raise BadRecord(
            f"litdata's type {encoding:.40} is no type of integer. Write the ids as uint16 or int32"
        )
    if kind == "ndarray" and (details or cell[0] in _MDS_TYPES):  # the type and shape, unless they are fixed
        dtype, start = (np.dtype(details[0]), 0) if details else (np.dtype(_MDS_TYPES[cell[0]]), 1)
        if len(details) < 2:
            axes, width = divmod(cell[start], 4)
            start += 1 + axes * 2**width
        return np.frombuffer(cell, dtype, offset=start)
    raise BadRecord(
        f"{name} is stored as {encoding:.40}, and we read only text, and flat arrays of integers; "
        "nothing is unpickled. Set data.text_field to another field, or write the data anew"
    )


def _side_columns(
    file: TextFile, sample: bytes, names: list[str], sizes: Sequence[int | None], encodings: list[str]
) -> dict[str, Any]:
    """The columns that bear on ids or a conversation."""
    beside = {}
    for name in side_names(names):
        column = names.index(name)
        try:
            value = _decoded(_cell(sample, sizes, column), encodings[column], name)
        except BadRecord:
            is_one_number = re.match(r"u?int|float|bool", encodings[column])  # a class, say
            if file.options.has_old_rules or is_one_number:
                continue
            value = BadRecord(  # raised where the column is used
                f"{name} is stored as {encodings[column]:.40}, and nothing is unpickled; write it as an array"
            )
        if encodings[column] in ("str", "text"):
            value = value.decode()
        if not file.options.has_old_rules or (name in MASKS and isinstance(value, list | np.ndarray)):
            beside[name] = value
    return beside


def mds_records(file: TextFile, field: str, masks: bool = True) -> Iterator[dict[str, Any]]:
    with _explained(file.name):
        count = int.from_bytes(_take(file.bytes, 4), "little")
        offsets = _offsets(file.bytes, count)
        columns = json.loads(_take(file.bytes, int(offsets[0]) - 4 * count - 8))
        names = columns["column_names"]
        sizes = columns["column_sizes"]
        column = names.index(name := split_field(field, names)[0])
        # litdata's json is binary
        encodings = [re.sub("^json$", "mds json", encoding) for encoding in columns["column_encodings"]]
        for sample in _samples(file, file.bytes, offsets):
            beside = _side_columns(file, sample, names, sizes, encodings) if masks else {}
            yield beside | {name: _decoded(_cell(sample, sizes, column), encodings[column], name)}


@functools.lru_cache(maxsize=2)
def _litdata_index(stamped: tuple[str, int, int, int]) -> tuple[dict[str, Any], dict[str, Any]]:
    with _explained(stamped[0]):
        index = read_json(Path(stamped[0]))
        return index["config"], {chunk["filename"]: chunk for chunk in index["chunks"]}


def _leaves(spec: dict[str, Any], path: tuple[str, ...] = ()) -> list[str]:
    """The dotted names of a pytree's leaves."""
    if spec["type"] is None:
        return [".".join(path)]
    children = spec["children_spec"]
    keys = json.loads(spec["context"]) if spec["type"] == "builtins.dict" else range(len(children))
    return [
        name for key, child in zip(keys, children, strict=True) for name in _leaves(child, (*path, str(key)))
    ]


def litdata_records(file: TextFile, field: str, masks: bool = True) -> Iterator[dict[str, Any]]:
    path = Path(file.name)
    config, chunks = _litdata_index(stamp(path.with_name(_INDEX)))
    with _explained(path):
        if path.name not in chunks:
            raise BadRecord(f"the {_INDEX} beside it does not list it")
        if config.get("encryption") or config.get("compression_level") == "sample":
            raise BadRecord("we do not read chunks that are encrypted, or compressed sample by sample")
        chunk = chunks[path.name]
        stream = file.bytes
        if file.head.startswith(_FRAMED):  # the samples are zstd frames, after a table of those
            *_, count, _, frames = struct.unpack("<8sHHIII", _take(stream, 24))
            offsets = _offsets(stream, count)
            stream.seek(24 * frames, 1)
            stream = decompressed(stream)
        else:
            offsets = _offsets(stream, count := int.from_bytes(_take(stream, 4), "little"))
        if count != chunk["chunk_size"]:
            raise ValueError(f"it claims {count:,} samples, and {_INDEX} says {chunk['chunk_size']}")
        if offsets[0] == offsets[-1] and stream.peek(6).startswith(b"ARROW1"):
            yield from _arrow_records(file, field, count)
            return
        names = _leaves(json.loads(config["data_spec"])[1]) if config.get("data_spec") else [""]
        name = field if names == [""] else split_field(field, names)[0]
        column = 0 if names == [""] else names.index(name)
        sizes = [None] * len(names)
        encodings = config["data_format"]
        for sample in _samples(file, stream, offsets):
            cell = sample if chunk.get("dim") else _cell(sample, sizes, column)
            beside = _side_columns(file, sample, names, sizes, encodings) if masks else {}
            yield beside | {name: _decoded(cell, encodings[column], name)}


def _arrow_records(file: TextFile, field: str, count: int) -> Iterator[dict[str, Any]]:
    """Records of plain values are an Arrow file within the chunk, and so a stream after its first 8 bytes."""
    import pyarrow as pa

    start = file.raw.tell() + 8
    file.raw.seek(-len(_ARROW_FOOTER), 2)
    if file.raw.read() != _ARROW_FOOTER:
        raise EOFError("it ends early")
    file.raw.seek(start)
    for batch in pa.ipc.open_stream(file.raw):
        yield from records_of(file, batch, split_field(field, batch.schema.names)[0])
    if file.line != count:
        raise ValueError(f"it has {file.line:,} of its {count:,} samples")


def _texts(records: Any, file: TextFile, field: str) -> Iterator[str | BadRecord]:
    for record in records(file, field, masks=False):
        try:
            yield text_of(record, field)
        except BadRecord as problem:
            yield problem


read_mds = functools.partial(_texts, mds_records)
read_litdata = functools.partial(_texts, litdata_records)
