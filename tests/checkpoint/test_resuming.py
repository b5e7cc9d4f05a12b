"""Real runs that move to other layouts, or start from other models."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pretrain.checkpoint.catalog import checkpoint_dir
from pretrain.data.tokenizer.loading import load_tokenizer
from tests.support.checkpoints import assemble, command, trained
from tests.support.ranks import run_cli

SPARSE = ["model.moe.experts=4", "model.moe.bias_rate=0.01", "model.tie_embeddings=true"]


@pytest.mark.parametrize("model", [SPARSE, pytest.param([], marks=pytest.mark.slow)], ids=["sparse", "dense"])
def test_a_run_that_moves_between_layouts_equals_the_unmoved_one(tmp_path, capsys, model):
    keys, run, ep = ["train.steps=8", *model], tmp_path / "moved", 2 if model else 1
    expected = trained(tmp_path / "unmoved", *keys)
    trained(run, *keys, "train.stop_at=2", "parallel.tp=3", "checkpoint.compress=true", ranks=3)
    command(capsys, "reshard", run, "--to-world-size", 4, "--pp", 2, "--ep", ep)
    keys.append("checkpoint.compress=false")
    trained(run, *keys, "train.stop_at=4", "parallel.pp=2", f"parallel.ep={ep}", ranks=4)
    trained(run, *keys, "train.stop_at=6", "parallel.cp=2", "parallel.shard=parameters", ranks=2)
    assert trained(run, *keys) == pytest.approx(expected, abs=1e-8)
    ours, theirs = (assemble(checkpoint_dir(folder, 8)) for folder in (run, tmp_path / "unmoved"))
    assert max(np.abs(ours[name] - theirs[name]).max() for name in theirs) < 1e-8


def test_two_anneals_of_one_run_are_averaged_and_trained_on(tmp_path, capsys):
    stable = trained(
        tmp_path / "stable", "train.steps=6", "schedule.decay=0", "schedule.warmup=1", "checkpoint.every=3"
    )
    for name, decay in (("short", 1), ("long", 3)):
        keys = [f"checkpoint.load={checkpoint_dir(tmp_path / 'stable', 3)}", f"schedule.decay={decay}"]
        assert trained(tmp_path / name, *keys, "train.steps=6", "schedule.warmup=1")[-3] == stable[3]
    command(capsys, "average", tmp_path / "short", tmp_path / "long", "--out", tmp_path / "mean")
    trained(tmp_path / "next", f"model.init_from={tmp_path}/mean", "train.steps=1", "train.stop_at=0")
    short, long, start = (
        assemble(checkpoint_dir(tmp_path / name, step))["model.head"]
        for name, step in (("short", 6), ("long", 6), ("next", 0))
    )
    assert np.array_equal(start, (short + long) / 2) and not np.array_equal(short, long)


def test_an_imported_model_keeps_its_weights_tokens_and_ids_through_training(tmp_path, capsys):
    from transformers import AutoTokenizer

    from tests.support.pretrained import reopened, tiny_model

    source, run, out = tmp_path / "source", tmp_path / "run", tmp_path / "out"
    load_tokenizer("bytes").save(tmp_path / "bytes")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "bytes")
    tokenizer.add_special_tokens(
        {"pad_token": "<pad>", "bos_token": "<s>", "extra_special_tokens": ["<end>"]}
    )
    tokenizer.add_tokens(["walrus"])
    tokenizer.chat_template = "{{ messages[0].content }}<end>"
    ids = {"eos_token_id": [256, tokenizer.convert_tokens_to_ids("<end>")]}
    ids |= {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
    model = tiny_model("mistral", sliding_window=None, **ids).bfloat16()
    model.generation_config.max_length = 55
    model.save_pretrained(source)
    tokenizer.save_pretrained(source)
    original = {key: value.clone() for key, value in load_file(source / "model.safetensors").items()}

    keys = [
        "train.steps=2",
        "train.precision=bf16",
        "optim.lr=1e-9",
        "data.seq_len=8",
        "train.global_batch=2",
        "eval.every=0",
    ]
    first = run_cli(
        "train", "+experiment=tiny", f"run.dir={run}", f"model.init_from={source}", *keys, "train.stop_at=1"
    )
    shutil.rmtree(source)
    second = run_cli("train", "--resume", run)
    assert (first.status, second.status) == (0, 0), first.stderr + second.stderr
    command(capsys, "export", run, "--out", out, "--dtype", "bfloat16")

    torch.testing.assert_close(load_file(out / "model.safetensors"), original, atol=1e-6, rtol=0)
    assert type(reopened(out)) is type(model) and reopened(out).generation_config.max_length == 55
    fields, exported = json.loads((out / "config.json").read_text()), AutoTokenizer.from_pretrained(out)
    assert {key: fields[key] for key in ids} == ids and fields["max_position_embeddings"] == 64
    assert (
        exported.get_vocab() == tokenizer.get_vocab()
        and exported.all_special_ids == tokenizer.all_special_ids
    )
    assert exported.apply_chat_template([{"role": "user", "content": "a walrus"}])[
        "input_ids"
    ] == tokenizer.encode("a walrus<end>")
