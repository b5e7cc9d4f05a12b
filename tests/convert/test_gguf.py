"""GGUF files, as transformers' own reader sees them, and as llama.cpp does where it is installed."""

import json
import shutil
import subprocess

import pytest
import torch

import pretrain
from pretrain.convert.gguf_file import _splitting
from pretrain.errors import UserError
from tests.support.runs import call, told_once, write_text

KEYS = ("model.dim=32", "model.heads=4", "model.kv_heads=2", "model.ffn_dim=64", "data.tokenizer=bpe:290")
PROMPT = "every matrix, 1234 times: é  once"


def exported(place, *keys):
    pytest.importorskip("gguf")
    place.train("a", *KEYS, "train.precision=fp32", "model.init_std=0.3", *keys)
    call("export", place.folder / "a", "--format", "gguf", "--out", place.folder / "a.gguf")
    return place.folder / "a.gguf"


@pytest.mark.parametrize("tied", [False, True])
def test_transformers_reads_the_same_model(place, tied):
    from transformers import AutoModelForCausalLM

    path = exported(place, f"model.tie_embeddings={tied}", "model.base_dim=16")
    theirs = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    ids = torch.arange(20)[None]
    torch.testing.assert_close(
        theirs(ids).logits, pretrain.load_model(place.folder / "a")(ids), atol=1e-4, rtol=0
    )


def test_scaled_rope_is_written_as_a_divisor_of_each_frequency(place):
    path = exported(place, "model.rope_scaling={rope_type:linear,factor:4}")
    tensors = {tensor.name: tensor.data for tensor in pytest.importorskip("gguf").GGUFReader(path).tensors}
    assert tensors["rope_freqs.weight"].tolist() == pytest.approx([4] * 4)


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ([{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}], "smollm"),
        ([{"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "a"}}], None),
        ([{"type": "Metaspace"}], None),
    ],
)
def test_only_a_splitting_that_llama_cpp_knows_is_named(steps, name):
    rules = {"model": {"type": "BPE"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    if name:
        assert _splitting(rules) == name
    else:
        with pytest.raises(UserError, match="would split text"):
            _splitting(rules)


@pytest.mark.parametrize(
    "key",
    [
        "model.mlp_bias=true",
        "model.rope_scaling={rope_type:yarn,factor:2,original_max_position_embeddings:8}",
    ],
)
def test_a_llama_with_other_parts_is_refused(place, key):
    pytest.importorskip("gguf")
    place.train("a", key, "train.stop_at=0")
    words = ("export", place.folder / "a", "--format", "gguf", "--out", place.folder / "a.gguf")
    assert "does not write" in told_once(call(*words, status=2))


def test_what_cannot_be_written_is_refused(place):
    path = exported(place)
    again = ("export", place.folder / "a", "--format", "gguf", "--out", path)
    assert "already exists" in told_once(call(*again, status=2))
    place.train("b", "model.qk_norm=true")
    other = ("export", place.folder / "b", "--format", "gguf", "--out", place.folder / "b.gguf")
    assert "Llama-shaped" in told_once(call(*other, status=2))
    assert [file.name for file in place.folder.glob("*.gguf*")] == ["a.gguf"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp")
@pytest.mark.parametrize(
    "key",
    [
        "train.seed=0",
        "data.tokenizer=bytes",
        "model.rope_scaling={rope_type:llama3,factor:4,original_max_position_embeddings:16}",
    ],
)
def test_llama_cpp_gives_our_ids_and_our_greedy_text(place, key):
    from tokenizers import Tokenizer

    words = write_text(place.text, documents=100).read_text().replace('"}\n{"text": "', " ")
    place.text.write_text(words)  # one document, so that no sample ends early
    path = exported(place, key, "data.seq_len=64", "train.steps=30")

    def llama(program, *words):
        command = [program, "-m", path, *words]
        return subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout

    ours = Tokenizer.from_file(str(place.folder / "a/tokenizer/tokenizer.json")).encode(PROMPT).ids
    assert json.loads(llama("llama-tokenize", "-p", PROMPT, "--ids")) == ours
    words = ("--temperature", 0, "--max-new-tokens", 12, "--json", "--prompt", PROMPT)
    (sample,) = json.loads(call("generate", place.folder / "a", *words).stdout)["samples"]
    theirs = llama("llama-simple", "-n", "12", PROMPT)
    assert sample["text"].strip() and sample["text"].strip() in theirs.decode()
