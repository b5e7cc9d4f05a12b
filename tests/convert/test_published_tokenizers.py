"""The reference is the tokenizers library on the published tokenizer.json, never transformers."""

import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from pretrain.data.cache import digest
from pretrain.data.tokenizer.loading import load_tokenizer, open_tokenizer
from pretrain.errors import UserError
from pretrain.evaluate.generate import prompt_tokens
from pretrain.preflight.tokenizer import with_tokenizer
from tests.support.checkpoints import command, refusal, saved
from tests.support.configs import small_config
from tests.support.data import write_jsonl
from tests.support.pretrained import FAMILIES, VARIANTS, reopened, tiny_model
from tests.support.ranks import run_cli

TEXT = "Plan:\n\n1. walk\n\n22. sleep\n[\n    1,\n    2,\n]"
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def published(folder, template=None, **settings):
    """With SmolLM2's rule for digits, which no class of transformers has."""
    backend = tokenizers.Tokenizer(models.BPE())
    level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), level])
    backend.decoder = decoders.ByteLevel()
    options = {"special_tokens": SPECIALS, "initial_alphabet": level.alphabet(), "show_progress": False}
    backend.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=300, **options))
    if template:
        ids = [(token, index) for index, token in enumerate(SPECIALS)]
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=ids)
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    if settings:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIALS[0]} | settings
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return backend


def exported(tmp_path, capsys, tokenizer, **changes):
    """The config, and the export of a checkpoint with it."""
    keys = {"data.tokenizer": str(tokenizer), "data.cache": str(tmp_path / "cache"), "model.vocab_size": None}
    config, _ = with_tokenizer(small_config(**keys | changes))
    command(capsys, "export", saved(tmp_path / "run", config), "--out", tmp_path / "out")
    return config, tmp_path / "out"


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"])
@pytest.mark.parametrize("qwen2", [False, True])
def test_a_class_does_not_replace_the_files_rules(tmp_path, capsys, name, qwen2):
    ids = published(tmp_path / "own", tokenizer_class=name, pad_token="<pad>").encode(TEXT).ids
    config, out = exported(tmp_path, capsys, tmp_path / "own", **{"model.qkv_bias": qwen2})
    tokenizer, theirs = open_tokenizer(config), AutoTokenizer.from_pretrained(out)
    assert tokenizer.encode(TEXT) == prompt_tokens(tokenizer, TEXT) == theirs.encode(TEXT) == ids
    assert tokenizers.Tokenizer.from_file(str(out / "tokenizer.json")).encode(TEXT).ids == ids
    assert tokenizer.encode_prompt("<pad>") == [theirs.pad_token_id]


def test_a_copy_that_lost_rules_serves_its_own_run_and_no_new_one(tmp_path, monkeypatch):
    cache, stale = tmp_path / "cache", load_tokenizer("bytes")
    config = small_config(**{"data.tokenizer": "owner/name", "data.cache": str(cache)})
    stale.save(cache / "tokenizers" / digest("owner/name"))  # where the first release kept it
    stale.save(tmp_path / "run")
    ids = published(tmp_path / "own").encode(TEXT).ids
    fetched = load_tokenizer(tmp_path / "own")
    monkeypatch.setattr("pretrain.data.tokenizer.loading.snapshot_of", lambda name: f"{name}@commit")
    monkeypatch.setattr("pretrain.data.tokenizer.loading.read_published", lambda name: fetched)
    assert open_tokenizer(config).encode(TEXT) == ids
    assert open_tokenizer(config, tmp_path / "run") == stale


@pytest.mark.parametrize("template", [None, "$A <|endoftext|>", "<|im_start|> $A <|endoftext|>"])
def test_a_bare_file_exports_with_an_end_token_and_generates_alike(tmp_path, capsys, template):
    published(tmp_path / "own", template)
    _, out = exported(tmp_path, capsys, tmp_path / "own" / "tokenizer.json")
    theirs = AutoTokenizer.from_pretrained(out)
    assert theirs.eos_token_id == 0
    prompt = theirs(TEXT, return_tensors="pt")
    assert 0 not in prompt["input_ids"] and (1 in prompt["input_ids"]) == ("im_start" in str(template))
    expected = reopened(out).generate(**prompt, max_new_tokens=4)[0, prompt["input_ids"].shape[1] :]
    words = ["--temperature", 0, "--max-new-tokens", 4, "--prompt", TEXT]
    assert command(capsys, "generate", tmp_path / "run", *words)["samples"][0]["tokens"] == expected.tolist()


def test_an_ordinary_end_token_does_not_split_words(tmp_path, capsys):
    backend = tokenizers.Tokenizer(models.WordLevel({"0": 0, "1": 1, "10": 2}, "0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.save(str(tmp_path / "tokenizer.json"))
    _, out = exported(tmp_path, capsys, tmp_path / "tokenizer.json", **{"data.separator": 0})
    theirs = AutoTokenizer.from_pretrained(out)
    assert (theirs.eos_token_id, theirs.encode("10 0 1")) == (0, [2, 0, 1])


@pytest.mark.slow
@pytest.mark.parametrize(("template", "end"), [("<|im_end|>", 0), ("{{ eos_token }}", 2)])
def test_an_export_stops_at_the_trained_end_token_too(tmp_path, capsys, template, end):
    source, out = tmp_path / "source", tmp_path / "out"
    size = published(source, eos_token="<|im_end|>", chat_template=template).get_vocab_size()
    tiny_model("llama", vocab_size=size, eos_token_id=2).save_pretrained(source)
    keys = [
        f"data.train={write_jsonl(tmp_path / 'a.jsonl', [TEXT] * 9)}",
        "data.separator=0",
        "data.seq_len=8",
    ]
    keys += [f"model.init_from={source}", f"run.dir={tmp_path}/run", "train.steps=1", "train.stop_at=0"]
    assert run_cli("train", *keys).status == 0
    command(capsys, "export", tmp_path / "run", "--out", out)
    model, theirs = reopened(out), AutoTokenizer.from_pretrained(out)
    assert model.config.eos_token_id == model.generation_config.eos_token_id == [0, 2]
    assert theirs.eos_token_id == end
    assert theirs.apply_chat_template([{"role": "user", "content": ""}])["input_ids"] == [2]


IN_VERSION_4 = """
import sys
sys.modules.update(kernels=None, accelerate=None)
import transformers
assert transformers.__version__.startswith("4.")
prompt = transformers.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.generate(**prompt, max_new_tokens=1)
print([prompt["input_ids"][0].tolist(), model(**prompt, labels=prompt["input_ids"]).loss.item()])
"""


@pytest.mark.parametrize("qwen2", [False, True])
def test_an_export_suits_transformers_4(tmp_path, capsys, qwen2):
    """Where TRANSFORMERS4 names a folder with that version, it is tried."""
    settings = {"tokenizer_class": "LlamaTokenizer", "additional_special_tokens": SPECIALS[1:]}
    ids = published(tmp_path / "own", "<|im_start|> $A", **settings).encode(TEXT).ids
    _, out = exported(tmp_path, capsys, tmp_path / "own", **{"model.qkv_bias": qwen2})
    settings = json.loads((out / "tokenizer_config.json").read_text())
    assert settings["additional_special_tokens"] == SPECIALS[1:] and "extra_special_tokens" not in settings
    if folder := os.environ.get("TRANSFORMERS4"):
        words, environment = [sys.executable, "-c", IN_VERSION_4, out, TEXT], {"PYTHONPATH": folder}
        shown = subprocess.check_output(words, env=os.environ | environment, stdin=subprocess.DEVNULL)
        loss = reopened(out)(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
        assert json.loads(shown) == [ids, pytest.approx(loss, abs=1e-5)]


LOGITS_IN_VERSION_4 = """
import json, pathlib, sys
sys.modules.update(kernels=None, accelerate=None)
import torch, transformers
ids, logits = torch.tensor(json.loads(sys.argv[2])), {}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    if json.loads((folder / "config.json").read_text())["model_type"] in transformers.CONFIG_MAPPING:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        logits[folder.name] = model(ids).logits[0, -1].tolist()
print(json.dumps(logits))
"""


@pytest.mark.skipif(not os.environ.get("TRANSFORMERS4"), reason="`make test-oldest` gives transformers 4")
def test_each_family_that_transformers_4_knows_gives_it_the_same_logits(tmp_path, capsys):
    ids, expected = [list(range(3, 240, 10))], {}
    for case in [*FAMILIES, *VARIANTS]:
        model = tiny_model(case.partition("-")[0], **VARIANTS.get(case, {}))
        model.save_pretrained(tmp_path / case)
        command(capsys, "export", tmp_path / case, "--out", tmp_path / "out" / case)
        expected[case] = model(torch.tensor(ids)).logits[0, -1].tolist()
    words = [sys.executable, "-c", LOGITS_IN_VERSION_4, tmp_path / "out", json.dumps(ids)]
    environment = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS4"]}
    found = json.loads(subprocess.check_output(words, env=environment, stdin=subprocess.DEVNULL))
    later = {"ministral", "olmo3", "glm4_moe", "gpt_oss", "ernie4_5", "ernie4_5_moe", "glm4_moe_lite"}
    later |= {"minimax_m2", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid", "kimi_linear"}
    later |= {"nemotron_h", "lfm2", "lfm2_moe"}
    assert {case.partition("-")[0] for case in set(expected) - set(found)} == later
    assert [case for case in found if found[case] != pytest.approx(expected[case], abs=1e-4)] == []


@pytest.mark.slow
def test_an_added_token_beyond_the_embedding_is_refused_only_where_it_occurs(tmp_path, capsys):
    source = tmp_path / "source"
    backend = published(source, pad_token="<pad>")
    rows, ids = backend.get_vocab_size(), torch.tensor([[*backend.encode(TEXT).ids, 0]])
    model = tiny_model("llama", vocab_size=rows)
    model.save_pretrained(source)
    text = write_jsonl(tmp_path / "a.jsonl", [TEXT])
    scoring = ["eval", source, f"data.validation={text}"]
    assert command(capsys, *scoring)["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
    assert "spells <pad>" in refusal(capsys, "generate", source, "--prompt", "a<pad>")
    assert f"data.separator to an id below {rows}" in refusal(capsys, *scoring, f"data.separator={rows}")
    assert command(capsys, *scoring, f"data.separator={rows - 1}")["tokens"] == ids.shape[1] - 1
    np.save(tmp_path / "ids.npy", np.array([5, 6, rows, 7, 0], np.uint16))
    assert f"has id {rows}" in refusal(capsys, "eval", source, f"data.validation={tmp_path}/ids.npy")
    keys = [f"model.init_from={source}", f"data.train={text}", "data.seq_len=4", "train.global_batch=2"]
    assert run_cli("train", *keys, f"run.dir={tmp_path}/run", "train.steps=1").status == 0


def test_a_tokenizer_that_outgrows_the_weights_gets_advice_that_works(tmp_path, capsys):
    published(tmp_path, pad_token="<pad>")
    tiny_model("llama", vocab_size=257).save_pretrained(tmp_path)
    assert "Give a data.tokenizer of at most 257 ids" in refusal(capsys, "generate", tmp_path)
    assert command(capsys, "generate", tmp_path, "data.tokenizer=bytes", "--max-new-tokens", 1)["samples"]


@pytest.mark.skipif(bool(importlib.util.find_spec("sentencepiece")), reason="sentencepiece is installed")
@pytest.mark.parametrize(("name", "file"), [("T5", "spiece.model"), ("Llama", "tokenizer.model")])
def test_a_sentencepiece_model_asks_for_its_own_library(tmp_path, name, file):
    (tmp_path / file).write_bytes(b"\n\x0e\n\x05<unk>\x15\x00\x00\x00\x00\x18\x02")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": f"{name}Tokenizer"}))
    with pytest.raises(UserError, match="pip install sentencepiece"):
        load_tokenizer(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
)
def test_the_hubs_tokenizers_keep_their_ids(tmp_path, capsys, name):
    from huggingface_hub import hf_hub_download

    text = TEXT + "  Fluß  ½ 河水 "
    backend = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    config, out = exported(tmp_path, capsys, name)
    ids = backend.encode(text, add_special_tokens=False).ids
    assert open_tokenizer(config).encode(text) == AutoTokenizer.from_pretrained(out).encode(text) == ids
