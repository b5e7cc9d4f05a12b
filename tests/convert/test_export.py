"""What an export holds besides the weights."""

import json
import os

import pytest

from pretrain.data.tokenizer.loading import load_tokenizer
from tests.support.checkpoints import command, saved
from tests.support.configs import small_config
from tests.support.pretrained import ORIGINAL, YARN, tiny_model
from tests.support.runs import call


@pytest.mark.parametrize("seq_len", [8, 32, 64])
def test_the_context_agrees_with_yarns_factor(tmp_path, capsys, seq_len):
    saved(tmp_path, small_config(**{"model.rope_scaling": YARN | ORIGINAL, "data.seq_len": seq_len}))
    command(capsys, "export", tmp_path, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["max_position_embeddings"] == 4 * 16


def test_the_vocabularys_files_for_other_tools_come_through_a_run(tmp_path, capsys):
    source = tmp_path / "source"
    tiny_model("llama").save_pretrained(source)
    for name, text in load_tokenizer("bytes").files.items():
        (source / name).write_text(text)
    originals = {"tokenizer.model": bytes(range(256)), "merges.txt": b"#version: 0.2\r\n"}
    for name, data in originals.items():
        (source / name).write_bytes(data)
    (tmp_path / "text.txt").write_text("a small green boat " * 50)
    data = [f"data.train={tmp_path}/text.txt", f"data.cache={tmp_path}/cache", "data.seq_len=16"]
    run = [f"run.dir={tmp_path}/run", "train.steps=1", "train.global_batch=2"]
    call("train", f"model.init_from={source}", *data, *run)
    command(capsys, "export", tmp_path / "run", "--out", tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_bytes() for name in originals} == originals


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_every_file_follows_the_umask(tmp_path, capsys, umask):
    saved(tmp_path, small_config())
    before = os.umask(umask)
    try:
        command(capsys, "export", tmp_path, "--out", tmp_path / "out")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "out").iterdir()} == {0o666 & ~umask}
