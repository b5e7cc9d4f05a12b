"""A run that changes on its way keeps its budget, its rates and its epochs, or says why not."""

import json
import math
import random
import re

import pytest

from pretrain.compose.arguments import compose_config
from pretrain.config import Config
from pretrain.config.unused import unused_keys
from pretrain.data.corpus import open_corpus
from pretrain.data.length import global_batch, sequences_through, total_steps
from pretrain.data.order import Mixer, Origin, Permutation
from pretrain.data.tokenizer.loading import open_tokenizer
from pretrain.errors import UserError
from pretrain.optim.schedules import learning_rate
from pretrain.preflight.changes import check_changes, resume_warnings
from pretrain.run.epochs import shuffles_of
from pretrain.run.history import History, Progress, Segment
from tests.support.runs import call, told_once, write_text

BUDGET = ("train.steps=null", "train.tokens=1280")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    mix = {name: {"path": str(write_text(folder / f"{name}.jsonl", 20, ord(name)))} for name in "abc"}
    config = Config.from_dict({"data": {"mix": mix, "tokenizer": "bytes", "cache": str(folder / "cache")}})
    config = config.replace({"data.seq_len": 16, "train.global_batch": 4, "model.vocab_size": 257})
    return config, open_corpus(config, open_tokenizer(config))


def random_change(choose, step):
    return choose.choice(
        [
            {"train.global_batch": choose.randint(1, 9)},
            {"data.seq_len": choose.choice([8, 16, 24])},
            {"train.tokens": choose.randint(2000, 9000)},
            {f"data.mix.{choose.choice('bc')}.weight": choose.choice([0.0, 0.5, 3.0])},
            {"data.stages": [{"start": choose.randint(2, step + 9), "global_batch": choose.randint(1, 9)}]},
            {"train.seed": choose.randrange(2)},
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_changes_keep_the_budget_the_rates_and_the_epochs(sources, seed):
    choose, (config, corpus) = random.Random(seed), sources
    schedule = {"name": choose.choice(["wsd", "wsd", "cosine"]), "warmup": choose.choice([3, 0.1])}
    config = config.replace({"train.tokens": 5000, "schedule": schedule})
    files, progress = corpus.fingerprint, Progress()
    history = History([Segment(1, "start", config.to_dict(), {}, files, 0, shuffles_of(config, corpus))])
    rates, seen, last_tokens = [], set(), 0
    while progress.step < (total := total_steps(config, progress.step, progress.tokens)):
        if progress.step and choose.random() < 0.15:
            change = random_change(choose, progress.step)
            new = config.replace(
                change | {"run.allow_change": [key for key in change if key != "train.tokens"]}
            )
            try:
                check_changes(config, new, progress.step, progress.tokens)
            except UserError as refusal:
                assert "train.tokens" in str(refusal) or "beyond" in str(refusal)
                continue
            assert not list(resume_warnings(config, new, progress))
            config = new
            history.follow(progress, config, files, history.place_after(progress, config, corpus))
            continue
        step, length = progress.step + 1, config.data.seq_len
        segment = history.segment_at(step)
        mixer = Mixer(config, Origin(segment.step, segment.cursors))
        for place in range(sequences_through(config, step - 1), sequences_through(config, step)):
            source, given = mixer.at(place)
            name = mixer.names[source]
            epoch, index = divmod(given, samples := corpus.training[name].samples(length))
            first = Permutation(samples, f"{config.train.seed}/{name}/{epoch}")[index] * length
            tokens = {(name, epoch, token) for token in range(first, first + length)}
            assert not tokens & seen
            seen |= tokens
        rates.append(learning_rate(config, step, total))
        last_tokens = global_batch(config, step) * length
        progress = Progress(step, step, progress.tokens + last_tokens, mixer.cursors(step + 1))
    assert len(seen) == progress.tokens and 0 <= progress.tokens - config.train.tokens < max(
        last_tokens, 9 * 24
    )
    # The rates are those of a run that had its final length from the start.
    assert rates == [learning_rate(config, step, progress.step) for step in range(1, progress.step + 1)]


def test_a_doubled_batch_trains_the_whole_budget_and_decays(place):
    place.train("a", *BUDGET, "train.stop_at=10")
    place.train("branch", *BUDGET, f"checkpoint.load={place.run('a').path}", "train.global_batch=8")
    place.resume("a", "train.global_batch=8", "run.allow_change=[train.global_batch]", "train.stop_at=12")
    place.resume("a")
    for name in ("a", "branch"):
        assert (place.column(name, "tokens")[-1], place.run(name).status().total_steps) == (1280, 15)
        assert place.column(name, "lr")[-4:] == pytest.approx([0.02, 0.015, 0.01, 0.005])
    assert "already done" in place.resume("a").stderr


def test_the_rate_and_the_momentum_follow_the_tokens_and_steps_that_were_trained(place, monkeypatch):
    from pretrain.optim import optimizer

    momenta, rates = [], optimizer.rates
    monkeypatch.setattr(optimizer, "rates", lambda *values: momenta.append(values[-1]) or rates(*values))
    keys = (*BUDGET, "optim.transfer.base_tokens=1280", "optim.momentum=0.9", "optim.momentum_end=0.5")
    place.train("a", *keys, "train.stop_at=16")
    branch = (
        f"checkpoint.load={place.run('a').path}",
        "train.global_batch=8",
        "checkpoint.reset=[optimizer]",
    )
    place.train("b", *keys, *branch, "schedule.decay=2")
    assert place.column("b", "lr") == pytest.approx([0.02 * 2 / 3, 0.02 / 3])
    assert momenta[-3:] == pytest.approx([0.9, 0.9 - 0.4 / 3, 0.9 - 0.8 / 3])


def test_cheaper_attention_that_would_bend_a_budget_of_flops_is_refused(sources):
    old = sources[0].replace({"train.flops": 1e13, "schedule.name": "cosine", "data.seq_len": 4096})
    new = old.replace({"model.sparse_attention.block": 16, "run.allow_change": ["model"]})
    with pytest.raises(UserError, match=r"allow_change=\[model,train.flops\]"):
        check_changes(old, new, 9)


def test_runs_are_compared_by_their_tokenizers_and_files_and_not_by_the_names(place):
    keys = ("train.steps=1", "data.tokenizer=bpe:270", "data.holdout=2")
    shared = f"data.validation={write_text(place.folder / 'v.jsonl', 2)}"
    place.train("a", *keys, shared)
    place.train("tuned", "train.steps=1", f"data.tokenizer={place.run('a').tokenizer_dir}", shared)
    place.train("held", *keys, "data.tokenizer=bytes")
    place.text.write_text(place.text.read_text().replace("a", "u"))
    place.train("b", *keys, shared)
    place.train("edited", *keys, "data.tokenizer=bytes")
    for names, told in {"a tuned": "", "a b": "other ids", "held edited": "content changed"}.items():
        said = call("compare", *(place.folder / name for name in names.split())).stderr
        assert told in said and ("other tokens" in said) == bool(told)


def test_an_export_states_the_length_that_was_trained_so_far(place):
    place.train("a", "data.stages=[{start:2,seq_len:32}]", "checkpoint.every=1", "train.stop_at=2")
    for step in (1, 2):
        call("export", place.checkpoint("a", step), "--out", out := place.folder / str(step))
        assert json.loads((out / "config.json").read_text())["max_position_embeddings"] == 16 * step


def test_a_batch_that_would_bend_the_schedule_is_refused_with_advice_that_works(place):
    place.train("a", *BUDGET, "schedule=cosine", "train.stop_at=10")
    message = told_once(place.resume("a", "train.global_batch=8", status=2))
    assert "train.tokens: 20 steps -> 15 steps" in message
    result = place.resume("a", "train.global_batch=8", re.search(r"run.allow_change=\[.*\]", message)[0])
    assert "rate jumps" in result.stderr and place.column("a", "tokens")[-1] == 1280


def test_another_length_begins_an_epoch_and_other_data_begins_at_its_start(place):
    place.train("a", "train.stop_at=2")
    load = f"checkpoint.load={place.run('a').path}"
    longer = (load, "data.seq_len=32", "train.steps=3", "schedule.decay=0")
    assert "data.max_epochs=2" in told_once(place.train("long", *longer, "data.max_epochs=1", status=2))
    assert "starts a new epoch" in place.train("long", *longer).stderr
    other = f"data.train={write_text(place.folder / 'other.jsonl', seed=1)}"
    place.train("fresh", other, "train.stop_at=1")
    assert "new epoch" not in place.train("branch", load, other, "train.stop_at=3").stderr
    place.resume("a", other, "run.allow_change=[data.train]", "train.stop_at=3")
    assert place.batch("branch", 3) == place.batch("a", 3) == place.batch("fresh", 1)


def test_a_branch_whose_rate_drops_gets_the_keys_that_decay_from_there(place):
    place.train("a", "train.steps=100", "train.stop_at=6")
    keys = (f"checkpoint.load={place.run('a').path}", "train.steps=9", "schedule.decay=7")
    warning = place.train("drop", *keys).stderr
    assert "jumps from 0.02 at step 6 to 0.0075" in warning
    advice = re.search(r"use (schedule=.*)\.", warning)[1].split()
    assert "warning" not in place.train("smooth", *keys, *advice).stderr
    assert place.column("smooth", "lr") == pytest.approx([0.015, 0.01, 0.005])


def test_a_branch_with_a_new_source_shows_its_own_shares_and_other_validation_tokens(place):
    old, new = f"x:{{path:{place.text}", f"y:{{path:{write_text(place.folder / 'y.jsonl', seed=1)}}}"
    keys = ("data.holdout=2", "eval.every=2")
    place.train("a", *keys, f"data.mix={{{old}}}}}", "train.stop_at=4")
    mix = f"data.mix={{{old},weight:0}},{new}}}"
    told = place.train("b", *keys, mix, f"checkpoint.load={place.run('a').path}").stderr
    assert "val_loss covers other tokens" in told
    assert re.findall(r"^[xy] .* ([\d.]+)%", told, re.MULTILINE) == ["0.0", "100.0"]
    call("report", place.run("a").path, place.run("b").path, "--out", place.folder / "page.html")
    page = (place.folder / "page.html").read_text()
    assert "Validation loss (not on the same tokens)" in page and "y.jsonl" in page.partition("<h2>")[0]


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("data.stages=[{start:3,global_batch:1e9}]", "data.stages"),
        ("data.stages=[{start:3,global_batch:1e6}]", "data.stages"),
        ("guard.timeout=1e300", "guard.timeout"),
        (f"schedule.warmup={10**400}", "schedule.warmup"),
        ("train.steps=null train.tokens_per_parameter=1e308", "train.tokens_per_parameter"),
    ],
    ids=lambda text: text[:40],
)
def test_an_absurd_size_or_duration_is_refused_at_once(place, override, named):
    assert named in told_once(place.train("a", *override.split(), status=2))


def test_the_longest_durations_work(place):
    place.train("a", "guard.timeout=1e11", "checkpoint.every_minutes=1e308", "train.stop_at=1")
    assert place.saved("a") == [1] and math.isfinite(place.column("a", "loss")[0])


@pytest.mark.parametrize(
    ("words", "unused"),
    [
        ("schedule=cosine data.validation=v", ""),
        ("parallel.interleave=2 wandb.name=x", "parallel.interleave wandb.name"),
        ("parallel.interleave=2 parallel.pp=2 optim.groups.head.lr_scale=2", ""),
        ("parallel.interleave=2 parallel.pp=2 parallel.pp_schedule=zbv", "parallel.interleave"),
        ("parallel.pp_schedule=zbv parallel.cp_method=ulysses", "parallel.pp_schedule parallel.cp_method"),
        ("parallel.cp=2 parallel.ulysses_size=2", "parallel.ulysses_size"),
        ("parallel.place_experts=true", "parallel.place_experts"),
        ("parallel.compress_gathers=true train.precision=fp32", "parallel.compress_gathers"),
        ("model.tie_embeddings=true optim.groups.head.lr_scale=2", "optim.groups.head.lr_scale"),
        ("schedule=cosine schedule.decay=0.2", "schedule.decay"),
        ("optim=adamw optim.momentum=0.9 model.moe.top_k=1", "optim.momentum model.moe.top_k"),
        ("model.dropout=0.1 model.dropout_start=401", "model.dropout_start"),
        ("model.mla.kv_rank=8 model.mtp_loss=0.1", "model.mla.kv_rank model.mtp_loss"),
        ("model.sparse_attention.block=4096", "model.sparse_attention.block"),
        ("model.sparse_attention.block=2 model.zero_outputs=true", ""),
        ("model.init_from=a model.zero_outputs=true", "model.zero_outputs"),
        ("optim.transfer.base_batch=64 data.stages=[{start:2,global_batch:2}]", "On"),
        ("model.local_rope_theta=50", "model.local_rope_theta"),
        ("model.local_rope_theta=50 model.window=[4,0] model.mtp=true model.mtp_loss=0.1", ""),
        ("model.rope_scaling={rope_type:linear,factor:2,truncate:false}", "model.rope_scaling.truncate"),
    ],
)
def test_a_key_without_effect_is_named(words, unused):
    words = ["+experiment=micro", *words.split()]
    found = unused_keys(compose_config(words), 400)
    assert {line.split()[0] for line in found} == set(unused.split())


def test_training_warns_once_of_a_key_without_effect(place):
    told = place.train("a", "parallel.interleave=2", "data.stages=[{start:9,global_batch:2}]").stderr
    warnings = [line for line in told.splitlines() if "no effect" in line]
    assert warnings == [
        "warning: parallel.interleave has no effect: parallel.pp is 1.",
        "warning: The stage of data.stages at step 9 has no effect: the run has 8 steps.",
    ]


def test_weights_that_overflow_are_told_once(place):
    keys = ("model.value_embeddings_every=1", "optim.groups.scalar.lr_scale=1e300", "train.stop_at=2")
    assert told_once(place.train("a", *keys, status=1)).count("The run has diverged") == 1
