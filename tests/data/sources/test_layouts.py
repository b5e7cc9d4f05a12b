"""Folders as other tools lay them out. Each file has an id of its own, so a batch shows which were read."""

import gzip
import json
import os
import random
import re
import stat

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from pretrain.data.loader import Loader, Origin
from pretrain.data.prepare import preparer as prepare
from pretrain.data.tokens import full_hashes
from pretrain.errors import UserError
from tests.data.readers.test_archives import tar
from tests.support.data import corpus_of, data_config, ids_of, prose, read_texts, texts_of, write_jsonl

FIRST_MARKER = ord("A")
# A name with "+" is training data, and one with "?" is validation data. The others are neither.
LAYOUTS = {
    "hub": "README.md +data/train-00000-of-00002.parquet +data/train-00001-of-00002.parquet "
    "?data/validation-00000-of-00001.parquet data/test-00000-of-00001.parquet",
    "hub with configs": "+en/train/0.parquet ?en/test/0.parquet +fr/train/0.parquet ?fr/test/0.parquet",
    "ultrachat": "+data/train_sft-00000-of-00001-a3ecf.parquet ?data/test_sft-00000-of-00001-f7dfa.parquet",
    "c4": "+en/c4-train.00000-of-01024.json.gz ?en/c4-validation.00000-of-00008.json.gz",
    "pile": "+train/00.jsonl +train/01.jsonl ?val.jsonl test.jsonl SHA256SUMS.txt",
    "wikitext": "+wiki.train.txt ?wiki.valid.txt wiki.test.txt",
    "tinystories": "+TinyStoriesV2-GPT4-train.txt ?TinyStoriesV2-GPT4-valid.txt",
    "languages": "+train_en.txt +Training_de.txt ?dev_en.txt testing_de.txt",
    "hive": "+split=train/part-0.parquet ?split=eval/part-0.parquet",
    "no train in a name": "+a.jsonl +contest.jsonl ?x_holdout_0.jsonl ?x/dev1.jsonl testset/0.jsonl",
    "nanogpt": "input.txt +train.bin ?val.bin meta.pkl prepare.py",
    "fineweb": "+edufineweb_train_000001.npy ?edufineweb_val_000000.npy",
    "olmo": "+part-0-00000.npy +part-1-00000.npy doc_lengths.npy offsets_0.npy ?eval/part-0-00000.npy",
    "dolma": "+documents/cc/0.json.gz attributes/quality/cc/0.json.gz urls.txt ?documents/heldout/0.json.gz",
    "webdataset": "+shard-train-000.tar ?shard-val-000.tar sizes.json",
    "side arrays": "+part-0.jsonl lengths.npy train_indices.npy labels.npy embeddings.npy ?valid.jsonl",
    "glue": "+train/0.jsonl ?validation_matched/0.jsonl test_matched/0.jsonl test-clean/0.jsonl",
    "seen and unseen": "+train.txt ?valid_seen.txt test_unseen.txt",
    "lone splits": "+train/train-00000.jsonl ?val_set/train-00000.jsonl ?train_holdout.jsonl",
    "camel case": "+wikiTrain.jsonl ?wikiValid.jsonl wikiTest.jsonl",
    "other words": "+0.jsonl ?devtest.jsonl ?evals.jsonl tests.jsonl testA.jsonl testing.jsonl",
    "lengths": "+tokens.npy doclens.npy positions.npy ?val.npy",
    "titles": "+dev-guide.md +test-plan.md +testing.md +dev-tools/a.md +how-to-train-a-dog.md ?val.txt",
}


def write(path, marker):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = chr(marker) * 40
    line = json.dumps({"text": text}).encode()
    match path.suffix:
        case ".parquet":
            parquet.write_table(pa.table({"text": [text]}), path)
        case ".npy":
            np.save(path, np.full(40, marker, "<u2"))
        case ".bin":
            np.full(40, marker, "<u2").tofile(path)
        case suffix:
            contents = {".gz": gzip.compress(line), ".jsonl": line, ".tar": tar({"0.txt": text.encode()})}
            path.write_bytes(contents.get(suffix, text.encode()))


def build(root, layout):
    """Marker -> the name with its sign."""
    names = dict(enumerate(LAYOUTS[layout].split(), FIRST_MARKER))
    for marker, name in names.items():
        write(root / name.lstrip("+?"), marker)
    return names


def trained_markers(config, corpus):
    batch = config.replace({"train.global_batch": corpus.training["train"].samples(1)})
    return set(Loader(batch, corpus, Origin(1, {})).read(1).tokens.ravel().tolist()) - {256}


@pytest.mark.parametrize("pattern", ["", "**/*.*"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_training_files_reach_a_batch(tmp_path, said, layout, pattern):
    root = tmp_path / "test" / "corpus"  # names above the source say nothing
    names = build(root, layout)
    for validation in (None, root / pattern):
        config = data_config(tmp_path, root / pattern, validation=validation)
        corpus = corpus_of(config)
        trained = {names[marker] for marker in trained_markers(config, corpus)}
        assert trained == {name for name in names.values() if name[0] == "+"}
    scored = {names[marker] for marker in set(ids_of(corpus.validation["validation"])) - {256}}
    assert scored == {name for name in names.values() if name[0] == "?"}
    assert "WARNING" not in said.text


@pytest.mark.parametrize(
    ("layout", "read"),
    [("pile", "+train/00.jsonl +train/01.jsonl ?val.jsonl test.jsonl"), ("side arrays", "")],
)
def test_a_run_of_an_earlier_release_keeps_its_files_and_says_how_to_leave(tmp_path, said, layout, read):
    names = build(tmp_path / "corpus", layout)
    config = data_config(tmp_path, tmp_path / "corpus", version=1)
    expected = set(read.split()) or {name for name in names.values() if name.endswith(".npy")}
    assert {names[marker] for marker in trained_markers(config, corpus_of(config))} == expected
    assert re.search(r"includes .*(test\.jsonl|lengths\.npy)(.|\n)*run\.dir=NEW data\.version=2", said.text)


def test_files_that_are_named_are_read_but_a_list_is_a_folder(tmp_path):
    train, test = (write_jsonl(tmp_path / "data" / f"{name}.jsonl", [name]) for name in ("train", "test"))
    assert read_texts(tmp_path, [train, test]) == ["train", "test"]
    assert read_texts(tmp_path, tmp_path / "data" / "te*") == ["test"]
    (tmp_path / "list.txt").write_text(f"{test}\n{train}\n")
    assert read_texts(tmp_path, f"@{tmp_path}/list.txt") == ["train"]
    write_jsonl(train.with_name("valid.jsonl"), ["valid"])
    train.unlink()
    with pytest.raises(UserError, match="all named like held-out data"):
        read_texts(tmp_path, train.parent)


def advised_glob(refusal):
    return re.search(r"such as (\S+\*\.\w+)", str(refusal.value))[1]


@pytest.mark.parametrize(
    "array", [np.arange(30), np.ones((30, 64), "f4"), np.random.default_rng(0).integers(2**32, size=(30, 64))]
)
def test_an_array_of_any_name_never_replaces_the_text(tmp_path, array):
    texts = [prose(seed, 30) for seed in range(30)]
    np.save(write_jsonl(tmp_path / "data" / "a.jsonl", texts).with_name("extra.npy"), array)
    with pytest.raises(UserError, match=r"extra\.npy beside") as refusal:
        read_texts(tmp_path, tmp_path / "data")
    assert read_texts(tmp_path, advised_glob(refusal)) == texts


def test_a_file_is_read_once_under_any_spelling_or_copy(tmp_path):
    path = write_jsonl(tmp_path / "data" / "a.jsonl", ["a"])
    (tmp_path / "link").symlink_to(path.parent)
    os.link(path, tmp_path / "hard.jsonl")
    for other in (path, "link/a.jsonl", "data/../data/a.jsonl", "hard.jsonl", "data"):
        assert read_texts(tmp_path, [path, tmp_path / other]) == ["a"]
    assert read_texts(tmp_path, [path, path], version=1) == ["a", "a"]
    write_jsonl(path.parent / "backup" / "a (1).jsonl", ["a"])
    write_jsonl(path.parent / "b.jsonl", ["b"])
    assert read_texts(tmp_path, path.parent) == ["a", "b"]


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "parquet/0.parquet"])
def test_a_copy_in_another_format_is_refused(tmp_path, name):
    texts = ["one two", "three"]
    path = write_jsonl(tmp_path / "data" / "a.jsonl", texts)
    (copy := path.parent / name).parent.mkdir(exist_ok=True)
    if copy.suffix == ".parquet":
        parquet.write_table(pa.table({"text": texts}), copy)
    else:
        copy.write_text("text\n" * (copy.suffix == ".csv") + "\n".join(texts))
    with pytest.raises(UserError, match="copy in another format") as refusal:
        read_texts(tmp_path, path.parent)
    assert read_texts(tmp_path, advised_glob(refusal)) == texts
    with pytest.raises(UserError, match=r"of data\.validation, so it seems to be a copy"):
        read_texts(tmp_path, path, validation=copy)


def test_a_title_is_no_split(tmp_path):
    for name in ("Turing test.txt", "Kapil Dev.txt", "MyTest.txt", "Alan Turing.txt"):
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / "data" / name).write_text(name)
    assert len(read_texts(tmp_path, tmp_path / "data")) == 4


def test_the_advised_glob_takes_one_format_from_every_folder(tmp_path):
    for language in ("de", "en"):
        (tmp_path / "data" / language).mkdir(parents=True)
        (tmp_path / "data" / language / "a.csv.gz").write_bytes(gzip.compress(f"text\n{language}".encode()))
        (tmp_path / "data" / language / "a.jsonl.gz").write_bytes(gzip.compress(f'"{language}"'.encode()))
    with pytest.raises(UserError, match="copy in another format") as refusal:
        read_texts(tmp_path, tmp_path / "data")
    assert read_texts(tmp_path, re.search(r"such as (\S+)\.$", str(refusal.value))[1]) == ["de", "en"]


def test_compressed_and_joined_copies_are_refused(tmp_path):
    parts = [write_jsonl(tmp_path / "data" / f"{part}.jsonl", [prose(part, 2000)]) for part in (0, 1)]
    (packed := tmp_path / "other.jsonl.gz").write_bytes(gzip.compress(parts[0].read_bytes()))
    with pytest.raises(UserError, match="seems to be a copy"):
        read_texts(tmp_path, parts, validation=packed)
    (tmp_path / "data" / "all.jsonl").write_bytes(b"".join(part.read_bytes() for part in parts))
    with pytest.raises(UserError, match=r"all\.jsonl begins with all of .*0\.jsonl"):
        read_texts(tmp_path, tmp_path / "data")
    assert len(read_texts(tmp_path, tmp_path / "data" / "[01].jsonl")) == 2


@pytest.mark.parametrize(
    "text", ["GPT-2 has:\n```\n<|endoftext|>\n```\nIt ends.", "was <s>$10</s> now $5\n" * 10]
)
def test_an_end_token_in_a_code_block_or_in_html_stays_text(tmp_path, text):
    (tmp_path / "a.md").write_text(text)
    assert read_texts(tmp_path, tmp_path / "a.md") == [text]


def test_an_old_run_says_that_it_reads_conversations_as_prose(tmp_path, said):
    text = json.dumps([{"role": "user", "content": "hi"}])
    assert read_texts(tmp_path, write_jsonl(tmp_path / "a.jsonl", [text]), version=1) == [text]
    assert re.search(r"conversations in strings.*data\.version=2", said.text)


@pytest.mark.parametrize("name", ["loss_masks", "response_mask", "loss_weights", "label", "my_mask"])
def test_no_mask_is_ignored_for_its_name(tmp_path, name):
    mask = [-100, -100, 7, 8] if name == "label" else [0, 0, 1, 1]
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [5, 6, 7, 8], name: mask}))
    config = data_config(tmp_path, path, text_field="input_ids")
    if name == "my_mask":
        with pytest.raises(UserError, match="my_mask may be a loss mask"):
            corpus_of(config)
        assert not corpus_of(config.replace({"data.chat_loss": "all"})).training["train"].is_masked
    else:
        assert corpus_of(config).training["train"].files[0].scored.read(0, 4).tolist() == [0, 0, 1, 1]


def test_validation_data_is_never_trained_on(tmp_path):
    first, second = (write_jsonl(tmp_path / "data" / f"{name}.jsonl", [name] * 9) for name in "ab")
    copy = write_jsonl(tmp_path / "copy.jsonl", ["b"] * 9)
    (tmp_path / "list.txt").write_text("data/a.jsonl\ndata/../data/b.jsonl\n")
    for train in (first.parent, [first, second], f"@{tmp_path}/list.txt"):
        for validation in (second, copy):
            assert read_texts(tmp_path, train, validation=validation) == ["a"] * 9
    for train, validation in [(first.parent, first.parent), (second, copy)]:
        with pytest.raises(
            UserError, match=r"also in data\.validation.*data\.validation=null data\.holdout="
        ):
            read_texts(tmp_path, train, validation=validation)
    assert len(read_texts(tmp_path, first.parent, validation=None, holdout=2)) == 16


def test_an_archive_gives_each_split_its_own_samples(tmp_path, said):
    members = {f"c/{name}.txt": name.encode() for name in ("README", "train/1", "test/1", "train/dev-guide")}
    (path := tmp_path / "a.tar").write_bytes(tar(members))
    assert read_texts(tmp_path, path) == ["train/1", "train/dev-guide"]
    assert "of another split (2, such as 'c/README')" in said.text
    corpus = corpus_of(data_config(tmp_path, write_jsonl(tmp_path / "b.jsonl", ["b"]), validation=path))
    assert texts_of(corpus.validation["validation"]) == ["test/1"]
    assert len(read_texts(tmp_path, path, version=1)) == 4
    assert re.search(r"held-out data \(1, such as 'c/test/1'\).*data\.version=2", said.text)


@pytest.mark.parametrize("between", ["\n<|endoftext|>\n", "<|endoftext|>", "<|end_of_text|>\n", "\n</s>\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_end_token_between_documents_ends_them(tmp_path, said, between, encoding):
    texts = ["One.", 'She said "two"', "three"]
    (path := tmp_path / "a.txt").write_text(between.join(texts), encoding)
    assert read_texts(tmp_path, path) == texts
    assert read_texts(tmp_path, path, split_on=False) == [between.join(texts)]
    assert "WARNING" not in said.text


def test_an_end_token_in_a_sentence_is_text_and_many_are_refused(tmp_path):
    text = "The token <|endoftext|> ends a text. Write `<|endoftext|>` or '<eos>', not <s>this</s>\n"
    (path := tmp_path / "a.md").write_text(text)
    assert read_texts(tmp_path, path) == [text]
    path.write_text("some words <|endoftext|> " * 9)
    with pytest.raises(UserError, match=r"split_on=\"<\|endoftext\|>\".*split_on=false"):
        read_texts(tmp_path, path)
    assert len(read_texts(tmp_path, path, split_on="<|endoftext|>")) == 9


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize(
    ("dtype", "vocabulary"),
    [
        *(("uint8", size) for size in (27, 65, 256)),
        *(("uint16", size) for size in (65, 300, 2**16)),
        *(("uint32", size) for size in (257, 150_000)),
        ("uint64", 50_257),
    ],
)
def test_a_token_width_is_right_or_refused(tmp_path, dtype, vocabulary, padding):
    chance = random.Random(vocabulary)
    ranked = chance.sample(range(vocabulary), vocabulary)
    ids = [0] * padding + chance.choices(ranked, [1 / rank for rank in range(1, vocabulary + 1)], k=20_000)
    np.array(ids, dtype).tofile(path := tmp_path / "a.bin")
    keys = {"model.vocab_size": max(vocabulary, 2**16)}
    try:
        corpus = corpus_of(data_config(tmp_path, path, **keys))
    except UserError as refusal:
        assert dtype != "uint16"
        advised = re.search(r"data\.token_dtype=(\w+)", str(refusal))[1]
        corpus = corpus_of(data_config(tmp_path, path, token_dtype=advised, **keys))
    assert ids_of(corpus.training["train"]) == ids


@pytest.mark.parametrize(("limit", "edited"), [(2**30, 1), (100, 8000)])
def test_an_edit_of_a_large_token_file_is_noticed_but_a_touch_is_not(tmp_path, monkeypatch, limit, edited):
    ids = np.arange(1_500_000).astype("<u2") % 200
    ids.tofile(path := tmp_path / "a.bin")
    monkeypatch.setattr(prepare, "READ_WHOLE", 100)
    monkeypatch.setattr(full_hashes, "HASHED_WHOLE", limit)

    def fingerprints():
        return [corpus_of(data_config(tmp_path, path, version=version)).fingerprint for version in (1, 2)]

    before = fingerprints()
    path.touch()
    assert fingerprints() == before
    ids[300_001 : 300_001 + edited] += 1
    ids.tofile(path)
    old, new = fingerprints()
    assert old == before[0] and new != before[1]


@pytest.mark.parametrize(("existing", "group"), [(None, 0), (0o755, 0), (0o1777, 0), (0o2770, 0o50)])
@pytest.mark.parametrize("is_default", [True, False])
def test_others_cannot_read_the_cache(tmp_path, monkeypatch, is_default, existing, group):
    root = tmp_path / "pretrain"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if existing:
        root.mkdir()
        root.chmod(existing)
    umask = os.umask(0o022)
    try:
        path = write_jsonl(tmp_path / "a.jsonl", ["secret"])
        read_texts(tmp_path, path, cache=None if is_default else root)
    finally:
        os.umask(umask)
    assert (root / "tokens").is_dir()
    assert {stat.S_IMODE(folder.stat().st_mode) & 0o77 for folder in root.iterdir()} == {group}
