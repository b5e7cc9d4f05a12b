import json
import os
import time
from pathlib import Path

import numpy as np

from pretrain.comm.world import World
from pretrain.data.prepare.shards import CorpusShard
from tests.support.data import prose, write_jsonl
from tests.support.ranks import run_cli

SMALL = ["+experiment=tiny", "model.dim=16", "model.layers=1", "model.ffn_dim=16", "data.seq_len=16"]


def succeed(*words):
    result = run_cli(*words)
    assert result.status == 0, result.stderr
    return result


def shown(run, step):
    return [json.loads(line) for line in succeed("data", "show", run, "--step", step).stdout.splitlines()]


def test_prepare_counts_and_explains(tmp_path):
    for name in "abc":
        write_jsonl(tmp_path / "corpus" / f"{name}.jsonl", [name * 9, name * 19])
    words = [
        "data",
        "prepare",
        f"data.train={tmp_path}/corpus",
        f"data.cache={tmp_path}",
        "data.tokenizer=bytes",
    ]
    part = json.loads(succeed(*words, "--shard", "1/2", "--json").stdout)
    assert (part["documents"], part["tokens"]) == (2, 30)
    assert succeed(*words).stdout == "train: 90 tokens in 6 documents\n"
    for mistake, message in [("data.text_field=body", "a.jsonl, line 1"), ("--shard=2/2", "0/4 to 3/4")]:
        result = run_cli(*words, mistake)
        assert (result.status, result.stdout) == (2, "")
        assert message in result.stderr and "Traceback" not in result.stderr


def test_show_gives_the_batches_of_a_staged_mix(tmp_path):
    texts = {"prose": prose(0, 300), "digits": "0123456789" * 99}
    for name, text in texts.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [text])
    mix = ",".join(f"{name}:{{path:{tmp_path}/{name}.jsonl,weight:1}}" for name in texts)
    keys = [f"data.mix={{{mix}}}", "data.stages=[{start:2,weights:{digits:1},global_batch:3}]"]
    keys += ["data.tokenizer=bytes", f"data.cache={tmp_path}", "train.steps=2", "train.global_batch=4"]
    result = succeed("train", *SMALL, *keys, f"run.dir={tmp_path}/run")
    assert "epochs" in result.stderr
    first, second = shown(tmp_path / "run", 1), shown(tmp_path / "run", 2)
    assert sorted(sample["source"] for sample in first) == ["digits", "digits", "prose", "prose"]
    assert [sample["source"] for sample in second] == ["digits"] * 3
    for sample in first + second:
        assert len(sample["tokens"]) == 17 and bytes(sample["tokens"]) in texts[sample["source"]].encode()
        assert sample["text"] == bytes(sample["tokens"]).decode(errors="replace")
    assert run_cli("data", "show", tmp_path / "run", "--step", 0).status == 2


def _slow_preparation():
    write, join = CorpusShard.write, World.join

    def slow_write(*arguments):
        write(*arguments)
        time.sleep(0.5)

    def checked_join(*arguments, **options):
        (record,) = Path(os.environ["XDG_CACHE_HOME"]).glob("pretrain/tokens/*.json")
        assert json.loads(record.read_text())["complete"], "a timeout is running while data is prepared"
        return join(*arguments, **options)

    CorpusShard.write, World.join = slow_write, checked_join


def test_no_rank_connects_before_the_data_is_ready(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    keys = [f"data.train={write_jsonl(tmp_path / 'a.jsonl', [prose(0, 300)])}", "data.tokenizer=bytes"]
    keys += ["train.kernels=reference", "train.stop_at=0", f"run.dir={tmp_path}/run"]
    result = run_cli("train", *SMALL, *keys, ranks=2, prepare=_slow_preparation)
    assert result.status == 0, result.stderr


def test_tiny_trains_on_token_files_with_no_tokenizer(tmp_path):
    (np.arange(5000) % 300).astype("<u2").tofile(tmp_path / "train.bin")
    keys = [f"data.train={tmp_path}/train.bin", f"data.cache={tmp_path}", "train.steps=1"]
    assert "300" in succeed("train", *SMALL, *keys, f"run.dir={tmp_path}/run").stderr
    sample = shown(tmp_path / "run", 1)[0]
    assert sample["text"].split() == [str(token) for token in sample["tokens"]]
    assert set(np.diff(sample["tokens"]) % 300) == {1}
