import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pretrain.data import cache
from pretrain.data.prepare import shards
from pretrain.data.prepare.preparer import prepare_all
from pretrain.data.tokenizer.loading import Tokenizer, load_tokenizer, open_tokenizer
from pretrain.errors import Failure, UserError
from tests.support.data import corpus_of, data_config, prose, read_texts, texts_of, write_jsonl

SAMPLE = Path(__file__).parents[2] / "samples" / "token-cache-v1"
PREPARE = """
import json, os, signal, sys, time
from pretrain.config import Config
from pretrain.data.prepare import preparer as prepare
from pretrain.data.prepare import shards
from pretrain.data.tokenizer import loading as tokenizer
shards._BATCH, shards.COMMIT_SECONDS, flush, flushes = 1000, 0, shards._flush, []
def slow_flush(*files):
    flush(*files)
    flushes.append(time.sleep(0.005))
    if len(flushes) == int(sys.argv[2]):  # the files now hold more than their record says
        os.kill(os.getpid(), signal.SIGKILL)
shards._flush = slow_flush
config = Config.from_dict(json.loads(sys.argv[1]))
print(json.dumps(prepare.prepare_all(config, tokenizer.open_tokenizer(config))))
"""


def start(config, killed_at=0):
    arguments = [sys.executable, "-c", PREPARE, json.dumps(config.to_dict()), str(killed_at)]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE)


def prepared(config, shard=(0, 1)):
    return prepare_all(config, open_tokenizer(config), shard)


@pytest.fixture
def texts(tmp_path):
    texts = [prose(seed, 60) for seed in range(200)]
    for part in range(5):
        write_jsonl(tmp_path / "corpus" / f"{part}.jsonl", texts[part * 40 : part * 40 + 40])
    return texts


@pytest.fixture
def config(tmp_path, texts):
    return data_config(tmp_path, tmp_path / "corpus")


@pytest.mark.parametrize("quick_to_hash", [0, 2**20])
def test_only_changed_content_is_tokenized_again(tmp_path, config, texts, monkeypatch, quick_to_hash):
    monkeypatch.setattr(cache, "QUICK_TO_HASH", quick_to_hash)
    first, before = prepared(config), corpus_of(config).fingerprint
    assert (first["documents"], first["tokenized_files"]) == (200, 5)
    assert first["tokens"] == sum(len(text.encode()) + 1 for text in texts)
    moved = data_config(tmp_path, shutil.copytree(tmp_path / "corpus", tmp_path / "copy"))
    assert prepared(moved)["tokenized_files"] == 0
    assert list(corpus_of(moved).fingerprint.values()) == list(before.values())

    path = tmp_path / "corpus" / "2.jsonl"
    status = path.stat()
    path.write_text(path.read_text().replace("Once", "Oh no", 1).replace("Once", "Ere", 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # the same size and time
    assert prepared(config)["tokenized_files"] == 1
    assert texts_of(corpus_of(config).training["train"])[80].startswith("Oh no")
    assert corpus_of(config).fingerprint[str(path)] != before[str(path)]
    assert prepared(config.replace({"data.separator": 0}))["tokenized_files"] == 5


def test_shards_split_the_work(config):
    parts = [prepared(config, (index, 3)) for index in range(3)]
    assert [part["documents"] for part in parts] == [80, 80, 40]
    assert prepared(config)["tokenized_files"] == 0


def test_a_killed_run_goes_on_within_its_file(tmp_path, texts, monkeypatch):
    config = data_config(tmp_path, write_jsonl(tmp_path / "one.jsonl", texts))
    for _ in range(2):
        with start(config, killed_at=10) as process:
            assert process.wait() == -9
    encoded, encode = [], Tokenizer.encode_batch
    monkeypatch.setattr(
        Tokenizer, "encode_batch", lambda self, some: encoded.extend(some) or encode(self, some)
    )
    assert texts_of(corpus_of(config).training["train"]) == texts
    assert 100 < len(encoded) < 160 and encoded == texts[-len(encoded) :]


def test_processes_that_start_together_share_the_work(config, texts):
    summaries = [json.loads(process.communicate()[0]) for process in [start(config) for _ in range(3)]]
    assert [summary["documents"] for summary in summaries] == [200] * 3
    assert sum(summary["tokenized_files"] for summary in summaries) == 5
    assert texts_of(corpus_of(config).training["train"]) == texts


def test_a_full_disk_or_a_cut_shard_is_repaired_next_time(tmp_path, config, texts, monkeypatch):
    def full(*files):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(Failure, match=r"data\.cache.*No space left"):
        patch.setattr(shards, "_flush", full)
        prepared(config)
    assert prepared(config)["tokenized_files"] == 5
    first, second = sorted((tmp_path / ".cache" / "tokens").glob("*.tokens"))[:2]
    os.truncate(first, 10)
    second.unlink()
    assert prepared(config)["tokenized_files"] == 2
    assert texts_of(corpus_of(config).training["train"]) == texts


def test_many_small_files_share_shards(tmp_path):
    texts = [f"note {index}" for index in range(700)]
    for index, text in enumerate(texts):
        (tmp_path / f"{index:03}.txt").write_text(text)
    assert read_texts(tmp_path, tmp_path) == texts
    assert 1 < len(list((tmp_path / ".cache" / "tokens").glob("*.json"))) < 10
    (tmp_path / "000a.txt").write_text("a new one")
    assert 0 < prepared(data_config(tmp_path, tmp_path))["tokenized_files"] < 700


def test_a_cache_of_format_1_still_serves_and_a_newer_one_is_refused(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "sample")
    config = data_config(tmp_path, folder / "corpus.jsonl", cache=folder / "cache")
    assert prepared(config)["tokenized_files"] == 0
    assert texts_of(corpus_of(config).training["train"]) == ["One small document.", "Et un deuxième."]
    saved = load_tokenizer(folder / "tokenizer")
    assert (saved.kind, saved.eos_id, saved.encode("é")) == ("bytes", 256, [195, 169])
    (record,) = (folder / "cache" / "tokens").glob("*.json")
    record.write_text(record.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UserError, match="newer pretrain"):
        prepared(config)


def test_the_builtin_corpus_is_english_of_a_useful_size(tmp_path):
    texts = read_texts(tmp_path, "builtin:python-docs")
    assert len(texts) > 300 and sum(map(len, texts)) > 10**6
    assert sum(text.count(" the ") for text in texts) > 10**4
