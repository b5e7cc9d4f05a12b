import gzip
import runpy

import pytest

from pretrain.data.tokenizer.loading import open_tokenizer
from pretrain.errors import UserError
from pretrain.registry import READERS
from tests.support.data import data_config, read_texts

PLUGIN = """
from xml.etree import ElementTree
from pretrain.registry import READERS

@READERS.register("xml")
def read(file, field):
    {body}
"""
PARSE = "yield from (each.text for _, each in ElementTree.iterparse(file) if each.tag == field)"


@pytest.fixture
def register(tmp_path, monkeypatch):
    monkeypatch.setattr(READERS, "_choices", {name: READERS[name] for name in READERS})

    def run(body):
        (tmp_path / "mine.py").write_text(PLUGIN.format(body=body))
        runpy.run_path(str(tmp_path / "mine.py"), run_name="mine")

    return run


def test_its_suffix_chooses_it_also_compressed_and_in_folders(tmp_path, register):
    register(PARSE)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.XML").write_text("<a><text>café</text><text> </text><b>no</b></a>", "utf-16")
    (tmp_path / "data/b.xml.gz").write_bytes(gzip.compress(b"<a><text>two</text><b>yes</b></a>"))
    assert read_texts(tmp_path, tmp_path / "data") == ["café", "two"]
    assert read_texts(tmp_path, tmp_path / "data", text_field="b") == ["no", "yes"]


def test_a_changed_reader_makes_new_tokens_and_a_new_tokenizer(tmp_path, register):
    (path := tmp_path / "a.xml").write_text("one one\ntwo two\n")
    vocabularies = []
    for body, texts in [
        ("return [line.strip() for line in file]", ["one one", "two two"]),
        ("yield file.read().upper()", ["ONE ONE\nTWO TWO\n"]),
    ] * 2:
        register(body)
        assert read_texts(tmp_path, path) == texts
        vocabularies.append(open_tokenizer(data_config(tmp_path, path, tokenizer="bpe:260")).fingerprint)
    assert len(set(vocabularies)) == len(list((tmp_path / ".cache/tokens").glob("*.json"))) == 2


@pytest.mark.parametrize(
    ("body", "content", "message"),
    [
        (PARSE, b"<a><text>", r"reader read \(.*mine\.py, line 7\) failed with ParseError"),
        (PARSE, gzip.compress(b"<a><text>one</text></a>", mtime=0)[:-3], "cut short"),
        (PARSE, b"<a>\n<text>caf\xe9</text></a>", "line 2: byte 0xe9"),
        ("return file.read()", b"one", "must yield documents"),
        ("yield {field: 'one'}", b"one", "must be a str"),
    ],
)
def test_a_failure_names_the_file_and_the_cause(tmp_path, register, body, content, message):
    register(body)
    (tmp_path / "a.xml").write_bytes(content)
    with pytest.raises(UserError, match=rf"a\.xml.*{message}"):
        read_texts(tmp_path, tmp_path / "a.xml")


def test_a_built_in_suffix_cannot_be_taken():
    with pytest.raises(UserError, match="jsonl is already a reader"):
        READERS.register("jsonl")(lambda file, field: [])
