"""Records that hold token ids, and the chunks of MosaicML, litdata and litgpt."""

import json
import shutil
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from pretrain.data.prepare import shards
from pretrain.data.prepare.id_records import IdReader
from pretrain.data.prepare.pieces import IdPiece
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.errors import UserError
from tests.samples.make_chunks import FOLDER, IDS, TEXTS
from tests.support.data import corpus_of, data_config, documents_of, ids_of, read_texts


def stream_of(folder, train, **keys):
    return corpus_of(data_config(folder, train, **{"text_field": "input_ids"} | keys)).training["train"]


def table(folder, name="a.parquet", **columns):
    (parquet.write_table if name.endswith("parquet") else feather.write_feather)(
        pa.table(columns), folder / name
    )
    return folder / name


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize("kind", [pa.list_(pa.int64()), pa.large_list(pa.uint16())])
def test_a_column_of_ids_is_read_as_it_is(tmp_path, name, kind):
    path = table(tmp_path, name, input_ids=pa.array([None, [], *IDS, [7, 8]], kind))
    assert documents_of(stream_of(tmp_path, path)) == [*IDS, [7, 8]]


def test_padding_is_dropped_and_packed_rows_are_parted(tmp_path):
    ids, masks = [[5, 256, 6, 7], [256, 256, 8, 9]], [[1, 1, 1, 1], [0, 0, 1, 1]]
    records = [{"input_ids": row, "attention_mask": mask} for row, mask in zip(ids, masks, strict=True)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    fixed = pa.array(ids, pa.list_(pa.int32(), 4))
    labelled = table(tmp_path, input_ids=fixed, attention_mask=masks, labels=ids)
    for path in (tmp_path / "a.jsonl", labelled):
        assert documents_of(stream_of(tmp_path, path)) == [[5, 256], [6, 7], [8, 9]]


@pytest.mark.parametrize(
    ("row", "message"), [([1, 257], "has id 257"), ([-100], "has id -100"), ([1, None], "list of integers")]
)
def test_a_bad_row_is_named_or_skipped(tmp_path, row, message):
    path = table(tmp_path, input_ids=[[1, 2], row, [3]])
    with pytest.raises(UserError, match=rf"a\.parquet, row 2: .*{message}"):
        stream_of(tmp_path, path)
    assert ids_of(stream_of(tmp_path, path, skip_bad_lines=True)) == [1, 2, 3]


def test_ids_need_a_size_of_vocabulary_but_no_tokenizer(tmp_path):
    path = table(tmp_path, input_ids=[[1, 66_000, 2]])
    with pytest.raises(UserError, match=r"model\.vocab_size"):
        stream_of(tmp_path, path, tokenizer=None)
    assert ids_of(stream_of(tmp_path, path, tokenizer=None, **{"model.vocab_size": 66_001})) == [1, 66_000, 2]


SAMPLES = {
    "mds-text": "text",  # beside a pickled column
    "mds-zstd": "text",
    "litgpt": "text",
    "litdata-arrays": "input_ids",
    "litdata-text": "text",
    "litdata-zstd": "text",
    "litdata-zstd-chunk": "text",
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("pattern", ["", "*"])
def test_chunks_from_their_own_writers(tmp_path, name, pattern):
    assert read_texts(tmp_path, FOLDER / name / pattern, text_field=SAMPLES[name]) == TEXTS


def test_mds_arrays_and_bare_bytes(tmp_path):
    for keys in (
        {"text_field": "tokens"},
        {"text_field": "any"},
        {"text_field": "raw", "token_dtype": "int64"},
    ):
        assert documents_of(stream_of(tmp_path, FOLDER / "mds-tokens", **keys)) == IDS[:4]
    with pytest.raises(UserError, match=r"data\.token_dtype=int64"):
        stream_of(tmp_path, FOLDER / "mds-tokens", text_field="raw")
    with pytest.raises(UserError, match="one of its fields: any, raw, tokens"):
        stream_of(tmp_path, FOLDER / "mds-tokens")
    with pytest.raises(UserError, match="nothing is unpickled"):
        stream_of(tmp_path, FOLDER / "mds-text", text_field="x")


@pytest.mark.parametrize("name", SAMPLES)
def test_cut_absurd_and_missing_chunks_are_refused(tmp_path, name):
    folder = shutil.copytree(FOLDER / name, tmp_path / "data")
    path = min(each for each in folder.iterdir() if each.name != "index.json")
    whole = path.read_bytes()
    for data in (b"", whole[:9], whole[: len(whole) // 2], whole[:-1], b"\xfe\xff\xff\x7f" + whole[4:], None):
        path.unlink() if data is None else path.write_bytes(data)
        with pytest.raises(UserError, match=rf"{path.name}.*(cut short|missing)"):
            stream_of(tmp_path, folder, text_field=SAMPLES[name], skip_bad_lines=True)


def test_a_chunk_with_no_index_is_not_taken_for_bare_tokens(tmp_path):
    with pytest.raises(UserError, match=r"index\.json"):
        stream_of(tmp_path, shutil.copy(FOLDER / "litgpt" / "chunk-0-0.bin", tmp_path))


def litdata_chunk(folder, rows, like):
    folder = shutil.copytree(FOLDER / like, folder / "data")
    index = json.loads((folder / "index.json").read_text())
    index["chunks"] = [index["chunks"][0] | {"chunk_size": len(rows)}]
    (folder / "index.json").write_text(json.dumps(index))
    (folder / "chunk-0-0.bin").write_bytes(with_offsets(rows))
    return folder


def with_offsets(samples, header=b""):
    edges = 4 * len(samples) + 8 + len(header) + np.cumsum([0, *map(len, samples)])
    return np.array([len(samples), *edges], "<u4").tobytes() + header + b"".join(samples)


def mds_shard(folder, rows):
    columns = {"column_names": ["input_ids"], "column_encodings": [f"ndarray:uint16:{rows.shape[1]}"]}
    header = json.dumps(columns | {"column_sizes": [rows[0].nbytes]}).encode()
    (folder / "a.mds").write_bytes(with_offsets([row.tobytes() for row in rows], header))
    return folder / "a.mds"


def arrow_file(folder, rows):
    columns = pa.table({"input_ids": list(rows)})
    feather.write_feather(columns, folder / "a.arrow", chunksize=20)
    return folder / "a.arrow"


WRITERS = {
    "litgpt": lambda folder, rows: litdata_chunk(
        folder, [row.astype("<i4").tobytes() for row in rows], "litgpt"
    ),
    "litdata": lambda folder, rows: litdata_chunk(
        folder, [struct.pack("<2Iq", 8, row.nbytes, 1) + row.tobytes() for row in rows], "litdata-arrays"
    ),
    "mds": mds_shard,
    "parquet": lambda folder, rows: table(folder, input_ids=list(rows)),
    "arrow": arrow_file,
}


@pytest.mark.parametrize("name", WRITERS)
def test_memory_does_not_grow_with_a_file(tmp_path, monkeypatch, name):
    """Python's and Arrow's allocations, at each record, for one file and for another ten times its size."""
    monkeypatch.setattr(shards, "_BATCH", 2**16)
    monkeypatch.setattr("pretrain.data.prepare.preparer.READ_WHOLE", 0)
    held, peaks = [], []

    ids_of_record = IdReader.read

    def watched(*arguments, **keys):
        held.append(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
        return ids_of_record(*arguments, **keys)

    monkeypatch.setattr(IdReader, "read", watched)
    for count in (400, 4000):
        (folder := tmp_path / str(count)).mkdir()
        rows = np.random.default_rng(0).integers(0, 256, (count, 2048)).astype("<u2")
        path = WRITERS[name](folder, rows)
        tracemalloc.start()
        try:
            assert stream_of(folder, path).size == rows.size
        finally:
            tracemalloc.stop()
        peaks.append(max(held[-count:]))
    assert peaks[1] - peaks[0] < rows.nbytes / 5


@pytest.mark.parametrize("filler", [1, 500])
def test_older_litgpt_chunks_lose_their_header_and_filler(tmp_path, filler):
    ids = np.array([*IDS[0], *IDS[1][:-1], *[256] * filler], "<u2")
    (path := tmp_path / "a_0000000000.bin").write_bytes(
        b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(ids)) + ids.tobytes()
    )
    assert documents_of(stream_of(tmp_path, path)) == IDS[:2]
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(UserError, match="cut short"):
        stream_of(tmp_path, path)


@pytest.mark.parametrize("type_number", [5, 19])
def test_a_litdata_chunk_of_bare_tokens_is_read_or_refused_by_name(tmp_path, type_number):
    chunk = struct.pack("<4I", 2, 16, 20, 24) + np.array([1, 2, 3, 4], "<u2").tobytes()
    (tmp_path / "ids").mkdir()
    (tmp_path / "ids" / "chunk-0-0.bin").write_bytes(chunk)
    listed = {"chunk_bytes": len(chunk), "chunk_size": 2, "dim": 4, "filename": "chunk-0-0.bin"}
    index = {"chunks": [listed], "config": {"data_format": [f"no_header_numpy:{type_number}"]}}
    (tmp_path / "ids" / "index.json").write_text(json.dumps(index))
    config = data_config(tmp_path, tmp_path / "ids", tokenizer=None, **{"model.vocab_size": 8})
    if type_number == 5:
        assert ids_of(corpus_of(config).training["train"]) == [1, 2, 3, 4]
    else:
        with pytest.raises(UserError, match="litdata's type no_header_numpy:19"):
            corpus_of(config)


def test_separators_pad_where_there_is_no_mask(tmp_path):
    rows = [[5, 6, 256, 256, 256], [256, 256, 256, 7, 256], [256] * 5]
    path = table(tmp_path, input_ids=rows)
    assert documents_of(stream_of(tmp_path, path)) == [[5, 6, 256], [256, 7, 256]]


@pytest.mark.parametrize("encoding", ["ndarray:int64:3", "pkl"])
def test_mds_masks_are_used_or_refused(tmp_path, encoding):
    columns = {
        "column_names": ["attention_mask", "input_ids", "labels"],
        "column_encodings": [encoding, "ndarray:int64:3", encoding],
        "column_sizes": [24] * 3,
    }
    header, sample = json.dumps(columns).encode(), struct.pack("<9q", 1, 1, 0, 5, 6, 0, -100, 6, -100)
    start = 12 + len(header)
    (path := tmp_path / "a.mds").write_bytes(struct.pack("<3I", 1, start, start + 72) + header + sample)
    if encoding == "pkl":
        with pytest.raises(UserError, match="is stored as pkl"):
            stream_of(tmp_path, path)
    else:
        stream = stream_of(tmp_path, path)
        assert ids_of(stream) == [5, 6] and stream.files[0].scored.read(0, 2).tolist() == [False, True]


def test_an_id_does_not_wrap_to_the_width_of_its_shard(tmp_path):
    shard = shards.IdShard(tmp_path / "key", load_tokenizer("bytes"), 2**16, mask=None)
    with pytest.raises(UserError, match="id 65537, but the vocabulary has 65536"):
        shard.write([IdPiece(np.array([1, 2**16 + 1]))], lambda: None)


def test_a_bad_record_of_a_json_array_is_named_by_its_line(tmp_path):
    (tmp_path / "a.json").write_text(
        '[\n{"input_ids": [1, 2]},\n{"input_ids": [1.5]},\n{"input_ids": [3]}\n]'
    )
    with pytest.raises(UserError, match=r"a\.json, line 3: the field is not a flat list of integers"):
        stream_of(tmp_path, tmp_path / "a.json")
