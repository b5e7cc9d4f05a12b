"""What is refused before training, and the rules for resuming and for branching."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.ranks import run_cli
from tests.support.runs import call, told_once, write_text


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("data.train=nowhere.txt", "nowhere.txt"),
        ("data.text_field=body", "body"),
        ("train.global_batch=500", "too small"),
        ("parallel.tp=2", "parallel.tp"),
        ("model.vocab_size=100", "model.vocab_size=257"),
        ("run.allow_change=[optim.rl]", "optim.lr"),
        ("checkpoint.load=nowhere", "checkpoint.load"),
        ("run.dir=s3://bucket/run", "URL"),
    ],
)
def test_a_mistake_is_told_once_and_leaves_nothing(place, override, named):
    assert named in told_once(place.train("a", override, status=2))
    assert not (place.folder / "a").exists()


def test_refusals_come_before_torch_and_before_any_rank(place):
    place.train("a", "train.stop_at=1")
    mistakes = [("a", "optim.lr=1"), ("b", "data.train=nowhere"), ("b", "parallel.pp=3"), ("b", "optim.rl=1")]
    commands = [place.words(name, "--nproc", "2", key) for name, key in mistakes]
    script = (
        "import sys; from pretrain.cli.main import run\n"
        "from pretrain.launcher import local; local.launch = None\n"
        f"print([run(words) for words in {commands}], 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[2, 2, 2, 2] False\n", result.stderr


def test_a_second_job_is_refused_and_disturbs_nothing(place):
    place.train("a", "train.stop_at=1")
    run = place.run("a")
    before = run.status_file.read_text()
    with run.hold():
        assert "in use" in told_once(place.train("a", status=2))
        assert "in use" in told_once(call("rollback", run.path, "--to", 1, status=2))
    assert run.status_file.read_text() == before


@pytest.mark.slow
def test_under_a_launcher_no_rank_waits_for_a_refused_leader(place):
    place.train("a", "train.stop_at=1")
    with place.run("a").hold():
        result = run_cli(*place.words("a"), ranks=2)
    assert result.status == 2 and "in use" in told_once(result)
    result = run_cli(*place.words("a", "train.seed=1"), ranks=2)
    assert result.status == 2 and "train.seed" in told_once(result)


def test_a_folder_of_the_users_own_is_not_taken_over(place):
    (place.folder / "mine").mkdir()
    (place.folder / "mine" / "config.yaml").write_text("optim: {lr: 0.1}\n")
    assert "would be lost" in told_once(place.train("mine", status=2))
    for name in ("config.yaml", "metrics.jsonl", "events.jsonl", "status.json", "history.json", "ranks/a"):
        other = place.folder / f"other-{name[:3]}"  # as another trainer leaves it
        (other / "checkpoints" / "epoch-1").mkdir(parents=True)
        (other / name).parent.mkdir(exist_ok=True)
        (other / name).write_text('{"epoch": 1}\n')
        assert "would be lost" in told_once(place.train(other.name, status=2))
        assert (other / name).read_text() == '{"epoch": 1}\n'
    assert "is a file" in told_once(place.train("text.jsonl", status=2))
    assert "not a run directory" in told_once(place.resume("nowhere", status=2))


def test_a_change_is_refused_unless_it_is_allowed_and_then_it_is_recorded(place):
    place.train("plain")
    place.train("a", "train.stop_at=3")
    message = told_once(place.train("a", "train.seed=1", "optim.lr=0.5", "train.micro_batch=1", status=2))
    assert "train.seed: 0 -> 1" in message and "optim.lr: 0.02 -> 0.5" in message and "micro" not in message
    assert "choose another run.dir" in message and "run.allow_change=[train.seed,optim.lr]" in message
    assert "optim.lr" in told_once(
        place.resume("a", "train.seed=1", "optim.lr=0.5", "run.allow_change=[train.seed]", status=2)
    )
    assert "cannot take" in told_once(
        place.resume("a", "model.ffn_dim=8", "run.allow_change=[model]", status=2)
    )
    place.resume("a", "train.seed=1", "run.allow_change=[train.seed]", "train.stop_at=5")
    assert [event["step"] for event in place.events("a", "change")] == [4]
    assert place.batch("a", 3) == place.batch("plain", 3) and place.batch("a", 4) != place.batch("plain", 4)
    told_once(place.resume("a", "train.seed=2", status=2))  # the leave was for that start only
    place.train("a", "train.seed=1")  # and the new value needs none


def test_an_edit_of_config_yaml_is_a_change_too(place):
    place.train("a", "train.stop_at=1")
    file = place.run("a").config_file
    file.write_text(file.read_text().replace("lr: 0.02", "lr: 1e-3"))
    assert "optim.lr: 0.02 -> 0.001" in told_once(place.resume("a", status=2))


def test_changed_data_files_are_noticed_by_content(place):
    place.train("a", "train.stop_at=2", "data.tokenizer=bpe:270")
    vocabulary = (place.run("a").tokenizer_dir / "tokenizer.json").read_text()
    write_text(place.text)
    place.resume("a", "train.stop_at=3")
    place.text.write_text(json.dumps({"text": "quite other words, " * 90}))
    assert "text.jsonl: its content changed" in told_once(place.resume("a", status=2))
    place.resume("a", "run.allow_change=[data.train]")
    assert (place.checkpoint("a", 8) / "tokenizer" / "tokenizer.json").read_text() == vocabulary


def test_a_run_is_lengthened_only_while_its_rates_so_far_stay(place):
    place.train("long", "train.steps=12")
    place.train("a", "train.stop_at=5")
    assert "beyond" in told_once(place.resume("a", "train.steps=4", status=2))
    place.resume("a", "train.tokens=768", "train.stop_at=11")
    assert "other learning rates" in told_once(place.resume("a", "train.steps=20", status=2))
    place.resume("a")
    assert place.state("a") == place.state("long")


def test_a_fractional_warm_up_gets_the_value_that_keeps_it(place):
    place.train("a", "schedule.warmup=0.25", "train.stop_at=3")
    assert "schedule.warmup=2" in told_once(place.resume("a", "train.steps=16", status=2))
    place.resume("a", "train.steps=16", "schedule.warmup=2", "train.stop_at=4")


def test_with_no_checkpoint_another_config_takes_the_directory(place):
    place.train("a", "optim.lr=1e200", status=1)
    place.train("a")
    assert place.column("a", "step") == list(range(1, 9)) and place.run("a").status().error is None


def test_an_anneal_equals_the_shorter_run_and_its_own_checkpoint_overrides_its_source(place):
    place.train("short")
    place.train("stable", "train.steps=100", "train.stop_at=4")
    load = f"checkpoint.load={place.run('stable').path}"
    place.train("anneal", load, "train.stop_at=6")
    shutil.rmtree(place.run("stable").path)
    assert "warning" not in place.train("anneal", load).stderr
    assert place.column("anneal", "step") == [5, 6, 7, 8]
    assert place.state("anneal") == place.state("short")


def test_reset_starts_each_part_afresh(place):
    place.train("source", "checkpoint.every=4")
    load = f"checkpoint.load={place.checkpoint('source', 4)}"
    place.train("progress", load, "checkpoint.reset=[progress]", "train.stop_at=1")
    assert place.batch("progress", 1) == place.batch("source", 5)
    assert place.column("progress", "loss") == place.column("source", "loss")[4:5]
    assert place.column("progress", "lr") == place.column("source", "lr")[:1]
    place.train("data", load, "checkpoint.reset=[data]", "train.stop_at=5")
    assert place.batch("data", 5) == place.batch("source", 1)
    assert "checkpoint.reset=[optimizer]" in told_once(place.train("adamw", load, "optim=adamw", status=2))
    assert "model.dim: 16 -> 32" in told_once(place.train("wide", load, "model.dim=32", status=2))
    # With all three reset, only the weights are left: that is init_from.
    place.train("all", load, "checkpoint.reset=[progress,data,optimizer]", "train.stop_at=3")
    place.train("init", f"model.init_from={place.checkpoint('source', 4)}", "train.stop_at=3")
    assert place.state("all") == place.state("init")


def test_init_from_keeps_its_overrides_when_its_source_is_gone(place):
    place.train("source", "train.stop_at=2")
    keys = (f"model.init_from={place.run('source').path}", "model.rope_theta=500", "model.dropout=0.1")
    place.train("whole", *keys)
    place.train("a", *keys, "train.stop_at=2")
    shutil.rmtree(place.run("source").path)
    place.resume("a", "train.stop_at=4")
    place.train("a", *keys)
    assert place.state("a") == place.state("whole")


def test_the_first_update_keeps_imported_weights_in_bf16(place):
    place.train("source", "train.precision=fp32")
    keys = ("train.precision=bf16", "optim.lr=0", "train.stop_at=1")
    place.train("a", f"model.init_from={place.run('source').path}", *keys)
    weights = [
        {key: value for key, value in place.state(name).items() if key.startswith("model.")}
        for name in ("a", "source")
    ]
    assert weights[0] == weights[1]


def test_an_upcycled_model_starts_at_the_dense_loss(place):
    place.train("source")
    keys = (f"model.init_from={place.run('source').path}", "train.stop_at=1")
    place.train("dense", *keys)
    place.train("sparse", *keys, "model.moe.experts=4")
    assert place.column("sparse", "loss") == pytest.approx(place.column("dense", "loss"), abs=1e-6)
    place.resume("sparse", "train.stop_at=2")


def test_imported_weights_with_no_room_for_sentinels_get_advice_that_works(place):
    place.train("source", "train.stop_at=0")
    keys = (f"model.init_from={place.run('source').path}", "train.objective.name=ul2")
    assert "to add rows to model.init_from" in told_once(place.train("a", *keys, status=2))
    grown = place.train("a", *keys, "model.vocab_size=400", "train.stop_at=1")
    assert "will refuse" not in grown.stderr


def test_a_run_that_cannot_be_exported_says_so_at_its_start(place):
    said = place.train("a", "model.attention_gate=true", "train.stop_at=0").stderr
    assert said.count("`pretrain export` will refuse this run") == 1 and "model.attention_gate" in said
