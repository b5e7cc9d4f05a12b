import shutil
from pathlib import Path

import pytest

from pretrain.data.corpus import absolute_paths
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.errors import UserError
from tests.support.data import corpus_of, data_config, read_texts, texts_of, write_jsonl

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    here = tmp_path / "my [data]"
    for name in ("b", "a", "sub/c"):
        write_jsonl(here / "corpus" / f"{name}.jsonl", [name])
    for stray in (
        "README.md",
        "readme.txt",
        "LICENSE",
        ".DS_Store",
        "._a.jsonl",
        "dataset_info.json",
        "get.py",
    ):
        (here / "corpus" / stray).write_text("stray")
    (here / "corpus" / "sub" / "loop").symlink_to(here / "corpus" / "sub")
    (here / "lists").mkdir()
    (here / "lists" / "some.txt").write_text("# mine\r\n../corpus/b.jsonl\r\n\r\n../corpus/sub\r\n", "utf-16")
    monkeypatch.chdir(here)
    return here


@pytest.mark.parametrize(
    ("train", "texts"),
    [
        ("corpus", ["a", "b", "sub/c"]),
        ("corpus/", ["a", "b", "sub/c"]),
        ("corpus/*.jsonl", ["a", "b"]),
        ("corpus/[bs]*", ["b", "sub/c"]),
        (["corpus/b.jsonl", "corpus/a.jsonl"], ["b", "a"]),
        ("@lists/some.txt", ["b", "sub/c"]),
        ("corpus/README.md", ["stray"]),
    ],
)
def test_ways_to_name_files_work_from_any_folder(folder, monkeypatch, train, texts):
    assert read_texts(folder, train) == texts
    config = absolute_paths(data_config(folder, train))
    monkeypatch.chdir(folder.parent)
    assert absolute_paths(config) == config
    assert texts_of(corpus_of(config).training["train"]) == texts


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (None, "data.train is not set"),
        ("corpus/a.json", r"a\.json does not exist. Did you mean .*a\.jsonl"),
        ("missing/a.jsonl", r"missing/a\.jsonl does not exist"),
        ("missing/", "missing does not exist"),
        ("corpus/*.parquet", "has no data files"),
        ("@nothing.txt", r"Cannot read .*nothing\.txt"),
        ("@corpus/README.md", r"README\.md, line 1: .*stray does not exist"),
        ("nowhere://bucket/a.jsonl", "is a URL"),
        ("builtin:python", "The only one is builtin:python-docs"),
    ],
)
def test_a_wrong_path_is_explained(folder, train, message):
    with pytest.raises(UserError, match=message):
        read_texts(folder, train)


def test_a_list_may_be_relative_to_the_working_folder(folder):
    (folder / "lists" / "found.txt").write_text("./corpus/b.jsonl\ncorpus/sub\n")
    assert read_texts(folder, "@lists/found.txt") == ["b", "sub/c"]


def test_validation_files_in_the_training_folder_are_not_trained_on(folder):
    corpus = corpus_of(data_config(folder, "corpus", validation="corpus/b.jsonl"))
    assert texts_of(corpus.training["train"]) == ["a", "sub/c"]
    assert texts_of(corpus.validation["validation"]) == ["b"]


@pytest.mark.parametrize("train", [".", "**/*.json*"])
def test_runs_caches_and_models_beside_the_data_are_not_data(tmp_path, monkeypatch, train):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "news" / "history.json", ["news"])
    (tmp_path / "news" / "config.yaml").write_text("the: scraper's")
    shutil.copytree(SAMPLES / "run-v1" / "run", tmp_path / "runs" / "first")
    shutil.copytree(SAMPLES / "checkpoint-v1", tmp_path / "mean")
    load_tokenizer("bytes").save(tmp_path / "exported")
    for _ in range(2):
        assert read_texts(tmp_path, train, cache="cache") == ["news"]


def test_save_to_disk_folders(tmp_path):
    import datasets

    texts = [f"document {index}" for index in range(7)]
    train, test = (datasets.Dataset.from_dict({"text": part}) for part in (texts, ["held"]))
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "set", num_shards={"train": 3})
    datasets.load_from_disk(tmp_path / "set")["train"].map(lambda row: {"text": "left by map"})
    corpus = corpus_of(data_config(tmp_path, tmp_path / "set", validation=tmp_path / "set"))
    assert texts_of(corpus.training["train"]) == texts
    assert texts_of(corpus.validation["validation"]) == ["held"]
