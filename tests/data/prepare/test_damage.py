"""Files that are damaged, cut or overwritten, and locks that keep nobody out."""

import errno
import fcntl
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pretrain.data.cache import Cache
from pretrain.data.corpus import open_corpus
from pretrain.data.prepare import preparer as prepare
from pretrain.data.prepare import records, shards
from pretrain.data.tokenizer.loading import open_tokenizer
from pretrain.errors import Failure, UserError
from tests.samples.make_token_files import END, bare, datatrove, megatron, olmo, random_documents
from tests.support.data import corpus_of, data_config, documents_of, ids_of, prose, texts_of, write_jsonl

TEXTS = [prose(seed, 60) for seed in range(200)]


@pytest.fixture
def config(tmp_path):
    return data_config(tmp_path, write_jsonl(tmp_path / "a.jsonl", TEXTS))


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr("pretrain.console.log.propagate", True)
    return caplog


def stream_of(config):
    return corpus_of(config).training["train"]


def cached(config, suffix):
    (record,) = Path(config.data.cache).glob("tokens/*.json")
    return record.with_name(record.stem + suffix)


def overwrite(path, at, data):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def zero_half(path):
    overwrite(path, path.stat().st_size // 2, bytes(path.stat().st_size // 2))


@pytest.mark.parametrize("suffix", [".tokens", ".ends", ".tokens.crc", ".json"])
@pytest.mark.parametrize("harm", [zero_half, lambda path: path.write_bytes(path.read_bytes() * 2)])
def test_a_damaged_shard_is_made_again(config, suffix, harm):
    stream_of(config)
    harm(cached(config, suffix))
    assert texts_of(stream_of(config)) == TEXTS


def test_damage_that_the_start_does_not_see_is_caught_when_read(config, monkeypatch):
    monkeypatch.setattr(prepare, "READ_WHOLE", 0)
    stream_of(config)
    overwrite(tokens := cached(config, ".tokens"), 20_000, b"x")
    with pytest.raises(Failure, match=f"{tokens} has been damaged near byte 16,384"):
        ids_of(stream_of(config))
    assert texts_of(stream_of(config)) == TEXTS


def test_a_shard_without_checksums_is_checked_by_its_separators(tmp_path, warnings):
    folder = shutil.copytree(Path(__file__).parents[2] / "samples" / "token-cache-v1", tmp_path / "sample")
    config = data_config(tmp_path, folder / "corpus.jsonl", cache=folder / "cache")
    zero_half(tokens := cached(config, ".tokens"))
    assert texts_of(stream_of(config)) == ["One small document.", "Et un deuxième."]
    assert f"{tokens} is damaged" in warnings.text


def test_a_shard_without_checksums_is_checked_for_runs_of_zeros(config):
    ids = ids_of(stream_of(config := config.replace({"data.separator": 0})))
    cached(config, ".tokens.crc").unlink()
    zero_half(cached(config, ".tokens"))
    assert ids_of(stream_of(config)) == ids


@pytest.mark.parametrize("name", ["tokenizer.json", "pretrain_tokenizer.json"])
def test_a_damaged_tokenizer_is_made_again(tmp_path, config, name):
    ids = ids_of(stream_of(config := config.replace({"data.tokenizer": "bpe:270"})))
    zero_half(next(tmp_path.glob(f".cache/tokenizers/*/{name}")))
    assert ids_of(stream_of(config)) == ids


def test_a_resumed_preparation_does_not_keep_a_damaged_start(config, monkeypatch):
    flush, calls = shards._flush, iter(range(5, -99, -1))
    monkeypatch.setattr(shards, "_BATCH", 1000)
    monkeypatch.setattr(shards, "COMMIT_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(shards, "_flush", lambda *files: (flush(*files), 1 / next(calls)))
        stream_of(config)
    monkeypatch.setattr(shards, "COMMIT_SECONDS", 9)
    assert json.loads(cached(config, ".json").read_text())["tokens"] > 100
    overwrite(cached(config, ".tokens"), 10, b"x")
    assert texts_of(stream_of(config)) == TEXTS


def test_writers_that_no_lock_keeps_apart_do_no_harm(config, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    together, flush = threading.Barrier(2, timeout=30), shards._flush
    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(shards, "_BATCH", 10_000)
    monkeypatch.setattr(shards, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(
        shards.CorpusShard, "reload", shards.CorpusShard.restart
    )  # nor see the other's record
    monkeypatch.setattr(shards, "_flush", lambda *files: (flush(*files), together.wait()))
    with ThreadPoolExecutor(2) as pool:
        streams = list(pool.map(stream_of, [config] * 2))
    assert [texts_of(stream) for stream in streams] == [TEXTS] * 2


def test_a_lock_whose_holder_is_frozen_is_waited_for_only_so_long(config, monkeypatch):
    def taken(*arguments):
        raise BlockingIOError(errno.EAGAIN, "taken")

    monkeypatch.setattr(fcntl, "flock", taken)
    monkeypatch.setattr("pretrain.data.cache.LOCK_WAIT_S", 0.1)
    assert texts_of(stream_of(config)) == TEXTS


@pytest.mark.parametrize("inner", ["", "file"])
def test_the_first_entry_to_be_finished_stays(tmp_path, inner):
    def write(path, text):
        (path / inner).parent.mkdir(exist_ok=True)
        (path / inner).write_text(text)

    def slower(path):
        Cache(str(tmp_path)).once("kind/entry", lambda other: write(other, "first"))
        write(path, "second")

    assert (Cache(str(tmp_path)).once("kind/entry", slower) / inner).read_text() == "first"
    assert not list((tmp_path / "drafts").iterdir())


def test_a_damaged_value_is_computed_again(tmp_path):
    cache = Cache(str(tmp_path))
    assert cache.remember("kind/a.json", lambda: 1) == cache.remember("kind/a.json", lambda: 2) == 1
    zero_half(tmp_path / "kind" / "a.json")
    assert cache.remember("kind/a.json", lambda: 3) == 3


def in_place(folder, path, **keys):
    return stream_of(data_config(folder, path, tokenizer=None, **{"model.vocab_size": END + 1} | keys))


@pytest.mark.parametrize("harm", [zero_half, lambda path: os.truncate(path, 10), Path.unlink])
@pytest.mark.parametrize(
    ("write", "pattern"), [(bare, "*.bin"), (megatron, "*.idx"), (datatrove, "*.ds.index")]
)
def test_a_token_file_that_changes_in_use_is_named(tmp_path, write, pattern, harm):
    stream = in_place(tmp_path, write(tmp_path, random_documents(0, 2000), "<u2"))
    (path,) = tmp_path.glob(pattern)
    harm(path)
    with pytest.raises(UserError, match=str(path)):
        documents_of(stream)


def test_a_token_file_that_is_only_touched_or_copied_anew_goes_on(tmp_path):
    path = bare(tmp_path, random_documents(0), "<u2")
    stream = in_place(tmp_path, path)
    ids = ids_of(stream)
    os.utime(path, (1, 1))
    assert ids_of(stream) == ids
    Path(shutil.copy(path, tmp_path / "copy")).replace(path)
    assert ids_of(stream) == ids


def test_the_copy_of_olmos_table_is_checked_too(tmp_path):
    path = olmo(tmp_path, documents := random_documents(0), "<u2")
    in_place(tmp_path, path)
    zero_half(copy := next(tmp_path.glob(".cache/bounds/*/ends")))
    with pytest.raises(Failure, match=str(copy)):
        in_place(tmp_path, path)
    assert documents_of(in_place(tmp_path, path)) == documents


def test_masks_never_do_nothing_in_silence(tmp_path):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, 40
    (path := tmp_path / "web.bin").write_bytes(
        header.tobytes() + np.array([1, 7, 8, 9] * 10, "<u2").tobytes()
    )
    small = {"model.vocab_size": 1024, "mask_documents": True}
    with pytest.raises(UserError, match=r"Set data\.separator"):
        in_place(tmp_path, path, **small)
    assert documents_of(in_place(tmp_path, path, separator=1, **small)) == [[1, 7, 8, 9]] * 10
    for keys in ({"mask_documents": True}, small | {"separator": 2}):
        with pytest.raises(UserError, match="finds no end of a document"):
            in_place(tmp_path, path, **keys)
        in_place(tmp_path, path, **keys | {"mask_documents": False})


def test_a_rank_leaves_the_whole_check_to_its_launcher(config):
    stream_of(config)
    overwrite(cached(config, ".tokens"), 20_000, b"x")
    stream = open_corpus(config, open_tokenizer(config), checked=True).training["train"]
    with pytest.raises(Failure, match="has been damaged"):
        ids_of(stream)


def test_a_transient_fault_does_not_make_ids_look_like_text(tmp_path, monkeypatch):
    (path := tmp_path / "ids.jsonl").write_text('{"input_ids": [5, 6, 7]}\n' * 9)
    config = data_config(tmp_path, path, text_field="input_ids")
    faults, real = [OSError(errno.EIO, "failover")], records.TextFile

    def opening(*arguments):
        if faults:
            raise faults.pop()
        return real(*arguments)

    monkeypatch.setattr(records, "TextFile", opening)
    assert ids_of(stream_of(config))[:3] == [5, 6, 7] and not faults
