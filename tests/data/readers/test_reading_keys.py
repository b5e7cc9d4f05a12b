"""Encodings, quoting and markers: no file is misread in silence, and each message's advice works."""

import csv
import random
import re
import shlex

import pytest

from pretrain.compose.arguments import compose_config
from pretrain.data.prepare.preparer import prepare_all
from pretrain.data.readers import ReadOptions, options_key, plain
from pretrain.data.tokenizer.loading import open_tokenizer
from pretrain.errors import UserError
from tests.support.data import data_config, prose, read_texts


def advised(message):
    """The keys that a user gets by pasting the message's quoted word into a shell."""
    word = shlex.split(re.search(r"'data\.\w+=.*['](?=[ .]|$)", str(message))[0])[0]
    return compose_config([word], None).to_dict()["data"]


def test_an_encoding_belongs_to_the_files_that_it_names(tmp_path, said):
    (root := tmp_path / "Zoë's [new], data").mkdir()
    texts = {"a.txt": "Zoë in Köln", "b.txt": "naïve", "c.txt": "résumé"}
    for name, text in texts.items():
        (root / name).write_text(text, "utf-8" if name == "a.txt" else "cp1252")
    rules = []
    for name in ("b.txt", "c.txt"):
        with pytest.raises(UserError, match=f"{name}, line 1") as error:
            read_texts(tmp_path, root, files=rules)
        rules = advised(error.value)["files"]
    assert read_texts(tmp_path, root, files=rules) == list(texts.values())
    assert "2 .txt as cp1252, 1 .txt" in said.text
    rules = [
        {"match": "*data", "encoding": "cp1252"},
        {"match": "a.*", "encoding": "utf-8"},
        {"match": "d.txt"},
    ]
    assert read_texts(tmp_path, root, files=rules) == list(texts.values())
    assert "match=d.txt names none" in said.text


@pytest.mark.parametrize("encoding", ["idna", "punycode", "undefined", "rot13", "hex", "a\0"])
def test_codecs_that_cannot_read_files_are_refused(tmp_path, encoding):
    for keys in ({"encoding": encoding}, {"files": [{"match": "*", "encoding": encoding}]}):
        with pytest.raises(UserError, match="is not a text encoding"):
            data_config(tmp_path, **keys)


@pytest.mark.parametrize(
    "texts",
    [
        ['"Great phone', "ok", 'screen is 6"'],
        ['"I went down, said he.', "It was cold.", 'I came home."', "The end."],
        ['"Hello."', '"Well," she said.'],
        ['"Hello."', 'a 5" nail'],
    ],
)
@pytest.mark.parametrize("row", ["1\t{}\n", "1\t{}\t5\n"])
def test_a_tsv_file_that_never_quotes_is_read_as_written(tmp_path, said, texts, row):
    header = row.format("text").replace("1", "id").replace("5", "label")
    (path := tmp_path / "a.tsv").write_text(header + "".join(map(row.format, texts)))
    assert read_texts(tmp_path, path) == texts
    assert "read as text" in said.text


def test_what_the_csv_module_writes_is_read_back(tmp_path):
    chance, path = random.Random(0), tmp_path / "a.tsv"
    for _ in range(40):
        texts = ["a" + "".join(chance.choices('b"\n\t,', k=chance.randint(0, 3))) for _ in range(4)]
        texts.append('say "b"')
        with path.open("w", newline="") as file:
            writer = csv.writer(file, "excel-tab", quoting=chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
            writer.writerows([("id", "text"), *enumerate(texts)])
        assert read_texts(tmp_path, path) == texts


def test_doubtful_quotes_are_told_of_each_time_and_the_key_decides(tmp_path, said):
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"Hello."\n')
    for _ in range(2):
        said.clear()
        assert read_texts(tmp_path, path) == ["Hello."]
        rules = advised(said.messages[-1])["files"]
    assert (
        read_texts(tmp_path, path, files=rules) == read_texts(tmp_path, path, quoting=False) == ['"Hello."']
    )
    (path := tmp_path / "a.csv").write_text('id,text\n1,"open\n2,b\n')
    with pytest.raises(UserError) as error:
        read_texts(tmp_path, path)
    assert read_texts(tmp_path, path, files=advised(error.value)["files"]) == ['"open', "b"]


@pytest.mark.parametrize(
    "second",
    [
        "\ufeffid,text\n2,two",
        '\ufeff"id","text"\n2,two',
        "text,id\ntwo,2",
        "ID,Text\n2,two",
        "text,n,id\ntwo,0,2",
    ],
)
def test_joined_tables(tmp_path, second):
    (path := tmp_path / "a.csv").write_text(f"\ufeffid,text\n1,one\n{second}\n")
    assert read_texts(tmp_path, path) == ["one", "two"]


def test_a_row_that_may_be_a_header_is_named(tmp_path, said):
    (path := tmp_path / "a.csv").write_text("id,text\n1,one\ntext,label\ntwo,2\n")
    read_texts(tmp_path, path)
    assert "has the cell text in line 3" in said.text


def test_a_marker_that_a_file_lacks_is_told_of(tmp_path, said):
    (path := tmp_path / "a.txt").write_text("one\n<|endoftext|>\ntwo\n<|endoftext|>\n")
    read_texts(tmp_path, path, split_on="<eos>")
    assert "does not hold data.split_on=<eos>" in said.text


@pytest.mark.parametrize(("marker", "key"), [("\n<|end|>\n", "<|end|>"), ("\n\n\n", r"\n\n\n")])
def test_splitting_across_any_block_size(tmp_path, monkeypatch, marker, key):
    for size in range(1, 30):
        monkeypatch.setattr(plain, "_BLOCK", size)
        texts = [prose(size + index, 5 * index) for index in range(6)]
        (path := tmp_path / "a.txt").write_text(marker.join(["", *texts]))
        assert read_texts(tmp_path, path, split_on=key) == texts


def test_a_key_makes_new_tokens_only_for_the_files_that_it_affects(tmp_path):
    (root := tmp_path / "data").mkdir()
    for name, content in {"a.txt": "a|b", "b.jsonl": '{"text": "b"}', "c.csv": "text\nc"}.items():
        (root / name).write_text(content)
    rule = {"match": "b.jsonl", "encoding": "cp1252"}
    for keys, count in [({}, 3), ({"split_on": "|"}, 1), ({"quoting": False}, 1), ({"files": [rule]}, 1)]:
        config = data_config(tmp_path, root, **keys)
        assert prepare_all(config, open_tokenizer(config))["tokenized_files"] == count
    assert options_key(ReadOptions(), ["a.txt", "b.jsonl"]) == ["text", "utf-8", False]  # as in version 1
    assert options_key(ReadOptions(), ["c.csv"]) != ["text", "utf-8", False]


@pytest.mark.parametrize(("key", "value"), [("quoting", False), ("split_on", "---"), ("chat_loss", "all")])
def test_a_reading_key_that_fits_no_file_is_told_of(tmp_path, said, key, value):
    (tmp_path / "a.jsonl").write_text('{"text": "one"}')
    assert read_texts(tmp_path, tmp_path / "a.jsonl", **{key: value}) == ["one"]
    assert f"data.{key} has no effect" in said.text
