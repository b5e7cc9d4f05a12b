"""Each refusal's advice is followed, every way that it offers, and the command must then work."""

import json
import re

import pytest

from tests.support.runs import Workplace, call, told_once, write_text

MLA = "model.attention=mla model.kv_heads=2 model.rope_dim=4 model.mla.kv_rank=5"
MISTAKES = [
    "model.heads=3",
    "model.heads=4 model.kv_heads=3",
    "model.head_dim=7",
    "model.rope_dim=3",
    "model.rope_dim=64",
    "model.vocab_size=100",
    "model.learned_positions=8",
    "model.moe.experts=2 model.moe.top_k=3",
    "model.moe.experts=4 model.moe.groups=3",
    "model.moe.experts=4 model.moe.groups=2 model.moe.top_k=3",
    "model.moe.experts=4 model.moe.groups=2 model.moe.top_groups=3",
    "model.moe.experts=4 model.moe.every=2",
    "model.moe.experts=4 model.moe.dense_layers=1",
    "model.rope_scaling.rope_type=yarn model.rope_scaling.factor=2",
    "model.window=4 model.local_rope_scaling={rope_type:linear,factor:2}",
    f"{MLA} model.kv_heads=1",
    f"{MLA} model.rope_dim=8",
    f"{MLA} model.qk_norm=true",
    f"{MLA} model.mla.value_dim=9",
    f"{MLA} optim.qk_clip=5",
    "model.tape.entries=2",
    "data.stages=[{start:2,seq_len:8}] model.moe.experts=2 model.moe.capacity=1",
    "model.sparse_attention.block=2 model.sparse_attention.start=2 model.sparse_attention.until=1",
    "model.sparse_attention.block=2 model.window=4",
    "data.stages=[{start:2,seq_len:32}] model.learned_positions=16",
    "model.elastic.width=0.5 model.moe.experts=2",
    "model.elastic.sparsity=0.5",
    "model.elastic.depth=0.5",
    "model.elastic.depth=0.5 model.layers=2 model.mtp=true",
    "optim=adamw optim.normuon=true",
    "optim.hyperball=true optim.cautious=true",
    "optim.qk_clip=5 model.qk_norm=true",
    "optim.cowclip=1 model.tie_embeddings=true",
    "optim.cowclip=1 model.mtp=true",
    "optim.ns_iterations=1",
    "train.objective.name=ul2 data.seq_len=4",
    "train.objective.name=ul2 model.vocab_size=257",
    "train.global_batch=500",
    "data.seq_len=4096",
    "data.holdout=1.5",
    "data.max_epochs=0.15",
    "data.tokenizer=bpe:3",
    "data.encoding=idna",
    "parallel.tp=2",
    "parallel.ep=2",
    "checkpoint.reset=[optimizer]",
    "profile.steps=[1] profile.ranks=[3]",
    "guard.timeout=1e300",
    "slurm.nodes=0",
    "slurm.time=2 slurm.save_seconds=500",
    "slurm.gpus_per_node=2 slurm.ranks_per_node=4",
]
_SETTING = r"(?:optim|\w+(?:\.\w+)+)=[\w.:\[\]+-]*[\w\]]"


def remedies(message):
    """Each run of `key=value` words after the first word of advice. A value in capitals is a placeholder."""
    message = message.replace("'", "").partition("If only some records")[0]
    advice = re.split(r"\b(?:[Uu]se|[Ss]et|Give|[Aa]dd|that work)\b", message, maxsplit=1)[1:]
    runs = re.findall(rf"(?<![\w.]){_SETTING}(?: {_SETTING})*", "".join(advice))
    return [run.split() for run in runs if not re.search(r"=[A-Z]{3}", run)]


def follow(place, words):
    found = remedies(told_once(place.train("refused", *words, status=2)))
    assert found, "the advice gives no value"
    for number, remedy in enumerate(found):
        place.train(f"followed-{number}", *words, *remedy)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_advice_on_a_key_works(mistake, tmp_path):
    follow(Workplace(tmp_path), ["train.steps=2", "schedule.decay=0", *mistake.split()])


QUESTION, ANSWER = {"role": "user", "content": "a" * 99}, {"role": "assistant", "content": "b" * 99}


@pytest.mark.parametrize(
    ("records", "keys"),
    [
        ([{"text": "a" * 99}, {"text": 5}], ""),
        ([{"messages": [QUESTION]}], "data.text_field=messages"),
        ([{"messages": [QUESTION, ANSWER]}], "data.text_field=messages train.objective.name=ul2"),
    ],
)
def test_the_advice_on_a_file_works(records, keys, tmp_path):
    from pretrain.data.tokenizer.loading import load_tokenizer

    place = Workplace(tmp_path)
    place.text.write_text("".join(json.dumps(record) + "\n" for record in records))
    load_tokenizer("bytes").save(tmp_path / "tokenizer")
    (tmp_path / "tokenizer/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    follow(place, ["train.steps=1", f"data.tokenizer={tmp_path / 'tokenizer'}", *keys.split()])


@pytest.mark.parametrize(
    "change",
    ["train.steps=2", "optim.lr=0.01", "checkpoint.load={} optim=adamw", "checkpoint.load={} train.steps=2"],
)
def test_the_advice_on_going_on_works(change, tmp_path):
    place = Workplace(tmp_path)
    place.train("a", "train.stop_at=3")
    name, words = "b" if "{}" in change else "a", change.format(tmp_path / "a").split()
    remedy = remedies(told_once(place.train(name, *words, status=2)))[-1]
    place.train(name, *words, *remedy)


@pytest.mark.parametrize("words", ["average {0}/a --last 9 --out {0}/mean", "rollback {0}/a --to 5"])
def test_the_advice_on_a_flag_works(words, tmp_path):
    Workplace(tmp_path).train("a", "train.stop_at=3", "checkpoint.every=1")
    words = words.format(tmp_path).split()
    flag, value = re.search(r"[Uu]se (--\w+) (\d+)", told_once(call(*words, status=2))).groups()
    call(*words, flag, value)


@pytest.mark.parametrize("mistake", ["schedule.decay=0", "data.holdout=null", "checkpoint.load=a"])
def test_the_advice_on_a_ladder_works_and_its_idle_keys_are_named(mistake, tmp_path):
    keys = Workplace(tmp_path).words("ladder", "data.holdout=2", "parallel.interleave=2", mistake)[1:]
    words = ["scale", "ladder", "--dry-run", "--widths", "16", "--budgets", "1e8", *keys]
    (remedy,) = remedies(told_once(call(*words, status=2)))
    told = call(*words, *remedy).stderr
    assert "train.steps has no effect" in told and "parallel.interleave has no effect" in told


def test_keys_and_flags_for_a_stored_model_work_or_are_named(tmp_path):
    Workplace(tmp_path).train("a", "train.stop_at=0")
    (tmp_path / "prompts.txt").write_bytes("café\n".encode("cp1252"))
    words = ["generate", tmp_path / "a", "--prompts", tmp_path / "prompts.txt", "--max-new-tokens", 1]
    result = call(*words, "data.encoding=cp1252", "data.split_on=x")
    assert result.stdout.startswith("café") and "data.split_on has no effect" in result.stderr
    words = ["prune", tmp_path / "a", "--out", tmp_path / "b", "--method", "magnitude"]
    assert "has no effect" in call(*words, "--calibration-tokens", 5).stderr


@pytest.mark.parametrize(
    ("command", "idle", "used"),
    [
        ("eval", "optim.lr=0.02 data.train=x eval.limit=1", "eval.tokens=9 data.seq_len=8"),
        ("generate --max-new-tokens 1", "train.seed=1 data.encoding=ascii eval.tokens=9", "data.separator=9"),
        ("prune --out {}/b", "train.steps=3 eval.tasks=[a] run.dir=x", "train.seed=1 eval.tokens=9"),
    ],
)
def test_keys_that_a_command_does_not_read_are_named(tmp_path, command, idle, used):
    place = Workplace(tmp_path)
    place.train("a", "train.stop_at=0", f"data.validation={write_text(tmp_path / 'held.jsonl', 2)}")
    (tmp_path / "own.yaml").write_text("schedule: {warmup: 2, decay: 5}")  # the run has this warm-up
    name, *flags = command.format(tmp_path).split()
    told = call(name, tmp_path / "a", tmp_path / "own.yaml", *idle.split(), *used.split(), *flags).stderr
    named = ", ".join(re.findall(r"warning: (.*) ha(?:s|ve) no effect", told)).split(", ")
    assert sorted(named) == sorted(["schedule.decay", *re.findall(r"(\S+)=", idle)])


def test_a_runs_training_file_does_not_replace_its_weights_or_its_ids(tmp_path):
    place = Workplace(tmp_path)
    keys = ("data.tokenizer=bpe:270", f"data.validation={write_text(tmp_path / 'held.jsonl', 2)}")
    place.train("base", *keys, "train.stop_at=0")
    place.train("a", *keys, f"model.init_from={tmp_path / 'base'}", "train.steps=5")
    place.text.write_text(json.dumps({"text": "quite other words, in a corpus that has changed " * 9}))
    result = call("eval", tmp_path / "a", tmp_path / "a/config.yaml", "--json")
    assert json.loads(result.stdout)["loss"] == pytest.approx(place.column("a", "val_loss")[-1])
    assert "model.init_from has no effect" in result.stderr
