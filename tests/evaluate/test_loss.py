import json
import math

import pytest
import torch

from pretrain.data.tokenizer.loading import load_tokenizer
from tests.support.checkpoints import command, refusal
from tests.support.pretrained import tiny_model
from tests.support.ranks import run_cli

TEXTS = {"english": "The sled was without runners.", "french": "Déjà vu, à côté d'un été très chaud et sec."}


@pytest.fixture
def model(tmp_path):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path / "model")
    load_tokenizer("bytes").save(tmp_path / "model")
    for name, text in TEXTS.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": text}))
    return model


def nats(model, text, seq_len):
    ids = torch.tensor([*text.encode(), 256])
    samples = [ids[None, at : at + seq_len + 1] for at in range(0, len(ids) - 1, seq_len)]
    with torch.no_grad():
        return sum(model(sample, labels=sample).loss.item() * (sample.numel() - 1) for sample in samples)


def test_loss_and_bits_per_byte_by_source_on_one_rank_and_on_more_ranks_than_rows(tmp_path, capsys, model):
    files = ",".join(f"{name}:'{tmp_path / name}.jsonl'" for name in TEXTS)
    words = [
        "eval",
        tmp_path / "model",
        f"data.validation={{{files}}}",
        "data.seq_len=16",
        "train.global_batch=3",
    ]
    alone = command(capsys, *words)
    shared = run_cli(*words, "--json", "parallel.ep=2", "parallel.shard=parameters", ranks=4)
    assert shared.status == 0, shared.stderr
    totals = {name: nats(model, text, 16) for name, text in TEXTS.items()}
    for report in (alone, json.loads(shared.stdout)):
        for name, text in TEXTS.items():
            size = len(text.encode())  # every byte but the first is a target, and so is the separator
            expected = {
                "loss": totals[name] / size,
                "bits_per_byte": totals[name] / math.log(2) / (size - 1),
                "tokens": size,
            }
            assert report["sources"][name] == pytest.approx(expected, abs=1e-4)
        assert report["tokens"] == len("".join(TEXTS.values()).encode())
        assert report["loss"] == pytest.approx(sum(totals.values()) / report["tokens"], abs=1e-4)


def test_eval_refuses_what_cannot_work(tmp_path, capsys, model):
    source, data = tmp_path / "model", f"data.validation={tmp_path}/french.jsonl"
    assert command(capsys, "eval", source, data, "eval.tokens=10")["tokens"] == 10
    assert "nothing to score" in refusal(capsys, "eval", source)
    assert "contradicts" in refusal(capsys, "eval", source, data, "model.dim=48")
    assert "parallel.tp" in refusal(capsys, "eval", source, data, "parallel.tp=2")
    assert "does not exist" in refusal(capsys, "eval", tmp_path / "absent", data)
    for file in source.glob("*tokenizer*"):
        file.unlink()
    assert "data.tokenizer" in refusal(capsys, "eval", source, data)


def test_a_limited_score_stands_for_the_whole_set(tmp_path, capsys, model):
    (tmp_path / "long.txt").write_text("a" * 1600 + "z" * 1600)
    (tmp_path / "short.txt").write_text("#" * 320)
    sets = ",".join(f"{name}:'{tmp_path / name}.txt'" for name in ("long", "short"))
    words = ["eval", tmp_path / "model", f"data.validation={{{sets}}}", "data.seq_len=16"]
    whole = command(capsys, *words, "eval.tokens=null")
    part = command(capsys, *words, "eval.tokens=128")
    assert part["tokens"] == 128
    assert abs(nats(model, "a" * 160, 16) - nats(model, "z" * 160, 16)) / 160 > 0.1
    assert part["loss"] == pytest.approx(whole["loss"], abs=0.01)
    assert part["sources"]["long"]["loss"] == pytest.approx(whole["sources"]["long"]["loss"], abs=0.01)


def test_a_loss_that_is_not_finite_is_a_failure(tmp_path, model):
    model.model.norm.weight.data.fill_(3e38)
    model.save_pretrained(tmp_path / "model")
    result = run_cli("eval", tmp_path / "model", f"data.validation={tmp_path}/french.jsonl", "--json")
    assert result.status == 1 and "The loss on validation is" in result.stderr
