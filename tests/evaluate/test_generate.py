import gzip
import json

import numpy as np
import pytest
import torch

from pretrain.comm.world import World
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.engine.engine import Engine
from pretrain.errors import UserError
from pretrain.evaluate.generate import Sampling, choose, generate
from pretrain.evaluate.prompts import read_prompts
from pretrain.model.cache import KeyValueCache
from pretrain.model.whole import LanguageModel
from tests.support.checkpoints import command, refusal, saved
from tests.support.configs import slow_but, small_config
from tests.support.parts import draw_parts
from tests.support.pretrained import tiny_model

PROMPTS = ["Once upon a time", "ab", "cd", "é<|endoftext|>"]


@pytest.mark.parametrize("family", ["llama", "ministral", "qwen3", "smollm3", "mixtral"])
def test_greedy_text_is_transformers_token_for_token(tmp_path, capsys, family):
    ends = [256, *range(100, 106)]
    model = tiny_model(family, eos_token_id=ends)
    model.save_pretrained(tmp_path)
    load_tokenizer("bytes").save(tmp_path)
    report = command(
        capsys, "generate", tmp_path, "--prompt", *PROMPTS, "--temperature", 0, "--max-new-tokens", 20
    )
    for prompt, sample in zip(
        [*map(str.encode, PROMPTS[:3]), [195, 169, 256]], report["samples"], strict=True
    ):
        ids = torch.tensor([list(prompt)])
        expected = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=20
        )
        assert sample["tokens"] == expected[0, len(prompt) :].tolist()


def test_sampling_follows_the_tempered_nucleus():
    shares, random = np.array([0.1, 0.4, 0.2, 0.3]), np.random.default_rng(0)
    draws = [choose(np.log(shares), Sampling(1, temperature=0.5, top_p=0.9), random) for _ in range(5000)]
    # Squared, the shares are 1, 16, 4 and 9 thirtieths. Three of them are needed to reach 0.9.
    assert 0 not in draws
    assert np.bincount(draws) / 5000 == pytest.approx(np.array([0, 16, 4, 9]) / 29, abs=0.02)


def test_the_seed_decides_a_sample_and_other_prompts_do_not(tmp_path, capsys):
    saved(tmp_path, small_config(**{"model.dropout": 0.5, "parallel.shard": "parameters"}))

    def first_sample(seed, *prompts):
        words = ["--seed", seed, "--max-new-tokens", 8, "--prompt", *prompts]
        return command(capsys, "generate", tmp_path, *words)["samples"][0]

    assert first_sample(1, "ab") == first_sample(1, "ab", "cd", "") != first_sample(2, "ab")


@pytest.mark.parametrize(
    "words", [("--top-p", 0), ("--temperature", "nan"), ("--max-new-tokens", 0), ("--seed", -1)]
)
def test_bad_flags_are_refused(tmp_path, capsys, words):
    assert words[0] in refusal(capsys, "generate", tmp_path, *words)


LONGROPE = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 9}
LONGROPE |= {"short_factor": [1.0, 1.5], "long_factor": [3.0, 5.0]}
MODELS = {f"parts {seed}": draw_parts(seed) | {"model.learned_positions": seed % 2 * 32} for seed in range(9)}
MODELS |= {
    "longrope": {"model.rope_scaling": LONGROPE, "model.window": [3, None], "model.attention_sinks": True},
    "sparse": {"model.sparse_attention": {"block": 3, "top_k": 1}, "model.window": [None, 4]},
    "speedrun": {"model.value_embeddings_every": 1, "model.residual_scalars": True},
    "tape": {"model.tape": {"entries": 64}, "model.share_layers": True},
    "fp32 kernels": {"train.precision": "fp32", "model.window": [5, None], "model.head_dim": 16},
}


def started(changes):
    engine = Engine(small_config(**{"model.init_std": 0.3, "train.micro_batch": 3} | changes), World.alone())
    engine.initialize()
    return engine


@pytest.mark.parametrize("name", slow_but(MODELS, "parts 0", "parts 1", "longrope", "fp32 kernels"))
def test_each_greedy_answer_is_what_the_whole_model_gives_its_prompt_alone(name):
    engine = started(MODELS[name] | {"model.tie_embeddings": False})  # tied, it repeats one token
    random = np.random.default_rng(0)
    model = LanguageModel(engine.config, engine.dtype)
    model.load_state_dict({piece.name: piece.data for piece in engine.pieces()})
    prompts = [random.integers(301, size=size).tolist() for size in (3, 1, 17, 8, 2, 12, 8, 1, 15, 16)]
    answers = generate(engine, prompts, Sampling(12), lambda new: new[-1] % 4 == 0)
    assert len(set(map(len, answers))) > 3
    for prompt, answer in zip(prompts, answers, strict=True):
        alone = []
        while len(alone) < 12 and not (alone and alone[-1] % 4 == 0):
            alone.append(model(torch.tensor([prompt + alone]))[0, -1].argmax().item())
        assert answer == alone


def test_a_row_takes_a_prompt_that_is_longer_than_all_that_the_cache_holds():
    engine, cache, prompt = started({}), KeyValueCache(), list(range(20))
    engine.logits(torch.tensor([[1, 2], [3, 4]]), cache)
    cache.refill(1, prompt[:-1])
    alone = [engine.logits(torch.tensor([ids]), KeyValueCache()) for ids in ([1, 2, 5], prompt)]
    torch.testing.assert_close(engine.logits(torch.tensor([[5], [19]]), cache), torch.cat(alone))


def test_no_row_idles_while_a_prompt_waits_and_the_longest_go_first(monkeypatch):
    engine, batches = started({"model.layers": 1}), []
    logits = engine.logits
    monkeypatch.setattr(engine, "logits", lambda ids, cache: batches.append(ids) or logits(ids, cache))
    answers = generate(engine, [[n] * n for n in range(1, 13)], Sampling(9), lambda new: new[-1] % 3 == 0)
    rows = list(map(len, batches))
    assert batches[0].flatten().tolist() == [12, 11, 10]
    assert sum(rows) == sum(map(len, answers)) and rows == sorted(rows, reverse=True)


TEXTS = ["Once upon a time ", 'é, \t"b"', "{a}"]
RECORDS = [json.dumps({"id": 1, "text": "no", "prompt": text}) for text in TEXTS]
FILES = {
    "lines.txt": "\n".join(TEXTS).encode(),
    "windows.txt": "\r\n\r\n".join(TEXTS).encode("utf-16"),
    "records.jsonl": "\n\n".join(RECORDS).encode("utf-8-sig"),
    "records.jsonl.gz": gzip.compress("\n".join(RECORDS).encode()),
    "records": "\n".join(RECORDS).encode(),
    "records.txt": "\n".join(json.dumps({"text": text}) for text in TEXTS).encode(),
    "records.jsonl.txt": "\n".join(RECORDS).replace('"text": "no"', '"n": {}').encode(),
    "indented.txt": json.dumps([{"id": 1, "prompt": text} for text in TEXTS], indent=1).encode(),
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)).encode(),
    "array.json": json.dumps(TEXTS, indent=1).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_prompts_are_read_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read_prompts(str(tmp_path / name), None) == TEXTS


def test_a_line_may_be_json_to_continue(tmp_path):
    (tmp_path / "a.txt").write_text('{"name": \nb\n')
    assert read_prompts(str(tmp_path / "a.txt"), None) == ['{"name": ', "b"]


@pytest.mark.parametrize("turn", ['{"text": null}', "null"])
def test_a_null_below_a_dotted_field_is_no_prompt(tmp_path, turn):
    (tmp_path / "a.jsonl").write_text(f'{{"turn": {{"text": ""}}}}\n{{"turn": {turn}}}\n')
    with pytest.raises(UserError, match="line 2: the prompt is null"):
        read_prompts(str(tmp_path / "a.jsonl"), "turn.text")


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "b"', "line 2: this is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": null}', "line 2: the prompt is null"),
        ("a.jsonl", b'{"prompt": [1]}', "line 1: found a list"),
        (
            "a.jsonl",
            b'{"question": "a"}',
            "no field prompt; set data.text_field to one of its fields: question",
        ),
        ("a.txt", b"a\n\xe9\n", "line 2: byte 0xe9 is not valid utf-8"),
        ("a.txt", b'{"question": "a"}\n', "no field prompt"),
        ("a.txt", b" \n", "holds no prompt"),
        ("a.csv", b"prompt\na", "neither plain text nor JSON Lines"),
    ],
)
def test_a_bad_file_of_prompts_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_prompts(str(tmp_path / name), None)


def test_a_files_answers_come_in_its_order(tmp_path, capsys):
    saved(tmp_path / "run", small_config())
    file, words = (
        tmp_path / "a.jsonl",
        ["generate", tmp_path / "run", "--temperature", 0, "--max-new-tokens", 4],
    )
    file.write_text("\n".join(json.dumps({"question": text}) for text in PROMPTS[::-1]))
    alone = [command(capsys, *words, "--prompt", text)["samples"][0] for text in PROMPTS[::-1]]
    assert command(capsys, *words, "--prompts", file, "data.text_field=question")["samples"] == alone
    assert "No such file" in refusal(capsys, *words, "--prompts", tmp_path / "none.txt")
