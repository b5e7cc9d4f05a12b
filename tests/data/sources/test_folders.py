import gzip
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from pretrain.errors import UserError
from tests.support.data import corpus_of, data_config, ids_of, read_texts, texts_of, write_jsonl
from tests.support.ranks import run_cli


def fill(folder, *names):
    for name in names:
        write_jsonl(folder / name, [name])
    return folder


@pytest.mark.parametrize("pattern", ["", "*", "**/*.jsonl"])
def test_splits_are_told_by_their_folders(tmp_path, said, pattern):
    root = fill(tmp_path / "test" / "slim", "train/a/0.jsonl", "Validation/a/0.jsonl", "test/a/0.jsonl")
    corpus = corpus_of(data_config(tmp_path, root / pattern))
    assert texts_of(corpus.training["train"]) == ["train/a/0.jsonl"]
    assert f"left out, of another split: {root}/Validation/a/0.jsonl, {root}/test/a/0.jsonl" in said.text
    assert "WARNING" not in said.text
    corpus = corpus_of(data_config(tmp_path, root / pattern, validation=root))
    assert texts_of(corpus.validation["validation"]) == ["Validation/a/0.jsonl"]
    assert read_texts(tmp_path, root / "test") == ["test/a/0.jsonl"]


def test_a_compressed_copy_is_left_out(tmp_path, said):
    root = fill(tmp_path / "data", "a.jsonl", "b.jsonl", "b.json")
    (root / "a.jsonl.gz").write_bytes(gzip.compress((root / "a.jsonl").read_bytes()))
    (root / "b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "other"}'))
    assert read_texts(tmp_path, root) == ["a.jsonl", "b.json", "b.jsonl", "other"]
    assert f"a compressed copy of a file that is read: {root}/a.jsonl.gz\n" in said.text


def test_index_maps_are_not_tokens(tmp_path, said):
    (root := tmp_path / "data").mkdir()
    np.arange(1, 100, dtype="<u2").tofile(root / "web.bin")
    for name in (
        "web_train_indexmap_150ns_64sl_1234s_doc_idx",
        "0f" * 16 + "-GPTDataset-train-shuffle_index",
        "0f" * 16 + "_index",
        "web.jsonl.idx",
        "global_indices",
    ):
        np.save(root / f"{name}.npy", np.arange(9))
    assert ids_of(corpus_of(data_config(tmp_path, root)).training["train"]) == list(range(1, 100))
    assert "left out, an index" in said.text and "WARNING" not in said.text


def test_the_root_of_dolma(tmp_path):
    root = fill(tmp_path / "dolma", "documents/cc/0.jsonl")
    (root / "attributes" / "lang").mkdir(parents=True)
    (root / "attributes" / "lang" / "0.jsonl").write_text('{"id": "0", "attributes": {}}')
    assert read_texts(tmp_path, root) == ["documents/cc/0.jsonl"]


def test_the_root_of_the_stack(tmp_path):
    (folder := tmp_path / "stack" / "data" / "c").mkdir(parents=True)
    columns = {f"max_stars_{index}": [1] for index in range(22)} | {"content": ["int x;"]}
    parquet.write_table(pa.table(columns), folder / "train-00000-of-00001.parquet")
    (tmp_path / "stack" / "licenses.json").write_text('["MIT"]')
    (tmp_path / "stack" / "programming-languages.json").write_text('{"C": [".c"]}')
    with pytest.raises(UserError, match=r"data\.text_field=content"):
        read_texts(tmp_path, tmp_path / "stack")
    assert read_texts(tmp_path, tmp_path / "stack", text_field="content") == ["int x;"]


def test_prepare_shows_what_it_read_and_refuses_an_empty_source(tmp_path):
    root = fill(tmp_path / "data", "a.jsonl", "README.md", ".old.jsonl", "get.py", "a.tar")
    words = ["data", "prepare", f"data.cache={tmp_path}/cache", "data.tokenizer=bytes"]
    result = run_cli(*words, f"data.train={root}", "--json")
    reasons = {".old.jsonl": "hidden", "README.md": "about the data", "get.py": "of no known format"}
    reasons["a.tar"] = "an archive beside other data"
    left_out = {str(root / name): reason for name, reason in reasons.items()}
    assert json.loads(result.stdout)["files"]["data.train"] == {
        "read": [f"{root}/a.jsonl"],
        "left_out": left_out,
    }
    assert all(result.stderr.count(f"{reason}: {name}") == 1 for name, reason in left_out.items())
    (tmp_path / "empty.txt").touch()
    for keys in (
        [f"data.train={tmp_path}/empty.txt"],
        [f"data.train={root}", f"data.validation={tmp_path}/empty.txt"],
    ):
        result = run_cli(*words, *keys)
        assert (result.status, result.stdout) == (2, "") and "holds no text or tokens" in result.stderr


@pytest.mark.parametrize(("plain", "packed"), [(2, 9000), (4000, 9000), (9000, 4000)])
def test_the_fuller_of_two_copies_is_read(tmp_path, said, plain, packed):
    texts = [f"document {at}" for at in range(9000)]
    path = write_jsonl(tmp_path / "data" / "a.jsonl", texts[:packed])
    path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    write_jsonl(path, texts[:plain])
    assert read_texts(tmp_path, path.parent) == texts
    assert f"a shorter copy of a file that is read: {path}{'.gz' * (packed < plain)}\n" in said.text
