import bz2
import csv
import gzip
import io
import json
import lzma
import random
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from pretrain.data.prepare.preparer import prepare_all
from pretrain.data.readers import Documents, ReadOptions, json_records
from pretrain.data.readers.opening import LONGEST_RECORD
from pretrain.data.tokenizer.loading import open_tokenizer
from pretrain.errors import UserError
from pretrain.zstd import zstd
from tests.support.data import data_config, prose, read_texts

TEXTS = [
    "Plain, with a comma; and more",
    'Two\nlines with "quotes"\tand a tab',
    "naïve 東京 🙂\u2028[{",
    "007",
]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(delimiter=",", header=("id", "text"), rows=None):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *(rows or enumerate(TEXTS))])
    return out.getvalue()


def columnar(write, **columns):
    out = io.BytesIO()
    write(pa.table(columns or {"id": range(len(TEXTS)), "text": TEXTS}), out)
    return out.getvalue()


def arrow_stream(rows, out):
    with pa.ipc.new_stream(out, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=3)


def save(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def with_the_widest_window(content):
    """As `zstd --long=31` writes a stream: a frame header, and one raw block."""
    return b"\x28\xb5\x2f\xfd\x00\xa8" + (len(content) << 3 | 1).to_bytes(3, "little") + content


SKIPPABLE = b"\x50\x2a\x4d\x18\x04\0\0\0note"
SAME_DOCUMENTS = {
    "plain.jsonl": lines(),
    "mark.jsonl": lines().encode("utf-8-sig"),
    "utf16.jsonl": lines().encode("utf-16"),
    "utf32.jsonl": lines().encode("utf-32"),
    "crlf.jsonl": lines().replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + lines().replace("\n", "\n \n"),
    "no-last-newline.jsonl": lines().rstrip("\n"),
    "UPPER.JSONL": lines({"Text": text} for text in TEXTS),
    "lines.json": lines(),
    "no-suffix": lines(),
    "joined.jsonl": lines(ROWS[:2]).encode("utf-8-sig") + lines(ROWS[2:]).encode("utf-8-sig"),
    "metadata.jsonl": lines(
        row | {"meta": meta} for row, meta in zip(ROWS, [1, "a", [{}], None], strict=True)
    ),
    "empty-documents.jsonl": lines([{"text": ""}, *ROWS, {"text": None}, {"text": " \n"}]),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "strings.json": json.dumps(TEXTS),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "plain.csv": table(),
    "excel.CSV": ("sep=;\n" + table(";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": "My corpus, as text\n\n" + table(header=("Id", " TEXT ")) + ",\n",
    "title-like-the-field.csv": "Text\n\n" + table(";"),
    "padded-title.csv": "Text,\n,\n" + table(),
    "one-column.csv": table(";", ["text"], [[text] for text in TEXTS]),
    "spaced.csv": "id, text\n" + "".join('1, "{}"\n'.format(text.replace('"', '""')) for text in TEXTS),
    "ragged.csv": table(header=("text", "id", "note"), rows=[(text, 1) for text in TEXTS]),
    "unicode.tsv": table("\t").encode("utf-16"),
    "plain.parquet": columnar(parquet.write_table),
    "cased.PARQUET": columnar(parquet.write_table, Text=pa.array([*TEXTS, None]).dictionary_encode()),
    "binary.parquet.gz": columnar(parquet.write_table, text=[text.encode() for text in TEXTS]),
    "file.arrow": columnar(feather.write_feather),
    "stream.arrow": columnar(arrow_stream),
    "not-really.jsonl.gz": lines(),
    "padded.jsonl.xz": b"".join(lzma.compress(lines([row]).encode()) + bytes(4) for row in ROWS),
    "really-zstd.jsonl.gz": zstd.compress(lines().encode()),
    "skippable.jsonl.zst": SKIPPABLE
    + b"".join(zstd.compress(lines([row]).encode()) + SKIPPABLE for row in ROWS),
    "long.jsonl.zst": with_the_widest_window(lines().encode()),
    "table.csv.xz": lzma.compress(table().encode()),
    **{
        f"members.jsonl.{suffix}": compress(lines().encode()[:70]) + compress(lines().encode()[70:])
        for suffix, compress in COMPRESSORS.items()
    },
}


@pytest.mark.parametrize("name", SAME_DOCUMENTS)
def test_the_same_documents_however_they_are_saved(tmp_path, name):
    assert read_texts(tmp_path, save(tmp_path, name, SAME_DOCUMENTS[name])) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_plain_file_is_one_document(tmp_path, encoding, line_end):
    text = prose(0, 150_000)  # several blocks
    path = save(tmp_path, "book.md", text.replace("\n", line_end).encode(encoding))
    assert read_texts(tmp_path, path) == [text]


def test_json_arrays_across_any_block_size(tmp_path, monkeypatch):
    chance = random.Random(0)
    for seed in range(25):
        monkeypatch.setattr(json_records, "_BLOCK", chance.randint(1, 40))
        texts = [prose(seed + index, chance.randint(0, 9)) for index in range(6)]
        rows = [{"n": -1.5e-10, "text": text, "ok": [True, None, float("-inf")]} for text in texts]
        path = save(tmp_path, "a.json", json.dumps(rows, indent=chance.choice([None, 1])))
        assert read_texts(tmp_path, path) == texts


def test_nested_fields_other_encodings_and_half_surrogates(tmp_path):
    nested = [{"body": text} for text in TEXTS]
    for path in (
        save(tmp_path, "a.jsonl", lines({"page": page} for page in nested)),
        save(tmp_path, "a.parquet", columnar(parquet.write_table, page=nested)),
    ):
        assert read_texts(tmp_path, path, text_field="page.body") == TEXTS
    assert read_texts(tmp_path, save(tmp_path, "a.txt", b"caf\xe9"), encoding="cp1252") == ["café"]
    assert read_texts(tmp_path, save(tmp_path, "b.jsonl", '{"text": "a\\ud83d"}')) == ["a\ufffd"]


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 12\n"
LONG = lines({"text": prose(seed, 50)} for seed in range(50)).encode()
REFUSED = {
    "line.jsonl": (lines() + "\n{oops\n", "line 6: this is not valid JSON"),
    "field.jsonl": (lines([*ROWS, {"body": "a"}]), "line 5: there is no field text; .* body"),
    "number.jsonl": (lines([{"text": 5}]), "line 1: found a number"),
    "twins.jsonl": (lines([{"Text": "a", "TEXT": "b"}]), "line 1: Text and TEXT could each be"),
    "latin.jsonl": (lines().encode() + b'{"text": "caf\xe9"}', "line 5: byte 0xe9 .* data.encoding"),
    "latin.txt": (b"one\ntwo\ncaf\xe9\nfour", "line 3: byte 0xe9"),
    "unmarked.jsonl": (lines().encode("utf-16-be"), "no byte-order mark, add .*utf-16-le"),
    "half.txt": ("text".encode("utf-16")[:-1], "line 1 .* not valid utf-16"),
    "deep.jsonl": ('{"text": "a", "b": ' + "[" * 100 + "]" * 100 + "}", "line 1: .* 100 levels"),
    "deeper.jsonl": ("[" * 10**6, "line 1: .* 100 levels"),
    "deep.json": ('[\n{"a":' + "[" * 10**6, "line 2: .* 100 levels"),
    "field.json": (json.dumps([*ROWS, {"body": 1}], indent=1), "line 18: there is no field text"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], "line 17: the file ends within an array"),
    "comma.json": ('[\n"a",\n"b"\n"c"]', "line 4: a comma is missing"),
    "field.csv": ("Title\n" + table(header=("id", "body")), "line 2: there is no field text; .* id, body"),
    "cells.csv": ("id,text\n1,fine\n2,not, quoted\n", "line 3: the row has 3 cells"),
    "break.tsv": ("text\tid\nnot\nquoted\t1\n", "line 2: the row has 1 cells"),
    "quote.csv": ('id,text\n1,"open\n2,b\n', "line 2: a double quote is not closed"),
    "field.parquet": (columnar(parquet.write_table, body=["a"]), "no field text; .* body"),
    "number.parquet": (columnar(parquet.write_table, text=[None, 1]), "row 2: found a number"),
    "cut.parquet": (columnar(parquet.write_table)[:-20], "cut short"),
    "cut.arrow": (columnar(arrow_stream)[:-20], "cut short"),
    "archive.zip": (b"PK\x03\x04" + bytes(40), "Unpack it"),
    "picture.txt": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "binary data"),
    "empty.txt": ("", "holds no text"),
    **{f"pointer.{end}": (POINTER, "Git LFS pointer") for end in ("jsonl.gz", "parquet", "txt", "bin")},
    **{f"cut.jsonl.{end}": (pack(LONG)[:-3], r"line \d+ .*cut short") for end, pack in COMPRESSORS.items()},
    **{
        f"second-member.jsonl.{end}": (pack(LONG) + b"?" + pack(LONG)[1:], r"line \d+ .*damaged")
        for end, pack in COMPRESSORS.items()
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_files_are_refused_with_the_place_and_the_cause(tmp_path, name):
    content, message = REFUSED[name]
    path = save(tmp_path, name, content)
    for _ in range(2):  # the first failure must not leave something that passes for a result
        with pytest.raises(UserError, match=f"{name}.*{message}"):
            read_texts(tmp_path, path)


def test_damage_anywhere_gives_a_message_and_never_a_traceback(tmp_path):
    chance, refused = random.Random(0), 0
    for name, content in SAME_DOCUMENTS.items():
        for _ in range(4):
            data = bytearray(content.encode() if isinstance(content, str) else content)
            data[chance.randrange(len(data))] = chance.randrange(256)
            try:
                read_texts(tmp_path, save(tmp_path, name, bytes(data[: chance.randint(5, 2 * len(data))])))
            except UserError as error:
                assert name in str(error)
                refused += 1
    assert refused > 50


def test_bad_lines_are_skipped_and_counted_on_request(tmp_path):
    save(tmp_path, "a.jsonl", (lines(ROWS[:2]) + '{cut\n{"id": 1}\n').encode() + b"\xe9\n")
    save(tmp_path, "b.csv", table(rows=[(0, "a", "b"), *enumerate(TEXTS[2:])]))
    assert read_texts(tmp_path, tmp_path, skip_bad_lines=True) == TEXTS
    config = data_config(tmp_path, tmp_path, skip_bad_lines=True)
    assert prepare_all(config, open_tokenizer(config))["skipped_lines"] == 4  # from the cache
    with pytest.raises(UserError, match=r"a\.jsonl, line 3"):
        read_texts(tmp_path, tmp_path)
    with pytest.raises(UserError, match="No record of this file"):
        read_texts(tmp_path, tmp_path / "a.jsonl", skip_bad_lines=True, text_field="body")


def test_a_stray_quote_costs_no_other_row(tmp_path):
    texts = ['"Well," she said.', '"It goes on', "and on", 'to a 5" nail.', '"To the end', "of the file"]
    raw = save(tmp_path, "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert read_texts(tmp_path, raw) == texts
    broken = save(tmp_path, "a.csv", 'id,text\n1,"open\n2,b\n3,"c"\n4,"open\n5,e\n6,f,g\n')
    assert read_texts(tmp_path, broken, skip_bad_lines=True) == ["b", "c", "e"]
    config = data_config(tmp_path, broken, skip_bad_lines=True)
    assert prepare_all(config, open_tokenizer(config))["skipped_lines"] == 3
    with pytest.raises(UserError, match="line 5: the row has 3 cells"):
        read_texts(tmp_path, save(tmp_path, "b.tsv", 'id\ttext\n1\t"open\n2\tb\n3\tc\n4\td\te\n'))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_no_cut_within_a_later_member_passes_for_the_end(tmp_path, suffix):
    member = COMPRESSORS[suffix](b"some text")
    for size in range(1, len(member)):
        path = save(tmp_path, "a.txt", member + member[:size])
        with pytest.raises(UserError, match="cut short"):
            list(Documents(path, path.name, ReadOptions()))


def test_a_cut_archive_is_never_skipped(tmp_path):
    with pytest.raises(UserError, match="cut short"):
        read_texts(tmp_path, save(tmp_path, "a.jsonl.gz", gzip.compress(LONG)[:-9]), skip_bad_lines=True)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_members_larger_than_a_block_are_read_whole(tmp_path, suffix):
    member = COMPRESSORS[suffix](b"ab" * 2**20)
    assert read_texts(tmp_path, save(tmp_path, f"a.txt.{suffix}", 2 * member)) == ["ab" * 2**21]


READ_UNDER_A_CAP = """
import pathlib, resource, sys
from pretrain.data.readers import Documents, ReadOptions
from pretrain.errors import UserError
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
for name in sys.argv[1:]:
    try:
        list(Documents(pathlib.Path(name), name, ReadOptions()))
    except UserError as error:
        print(error)
"""


def test_an_endless_document_is_refused_under_a_memory_cap(tmp_path):
    gigabytes = zstd.compress(b"a" * 2**24) * 256
    starts = {"a.jsonl.zst": b'{"text": "', "a.json.zst": b'[{"text": "', "a.csv.zst": b'text\n"'}
    paths = [save(tmp_path, name, zstd.compress(start) + gigabytes) for name, start in starts.items()]
    result = subprocess.run([sys.executable, "-c", READ_UNDER_A_CAP, *paths], capture_output=True, text=True)
    assert result.stdout.count(f"limit of {LONGEST_RECORD:,} characters") == 3, result.stderr
