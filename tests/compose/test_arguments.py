import subprocess
import sys

import pytest

from pretrain.cli.main import run
from pretrain.compose.arguments import PRESETS, compose_config, sweep, sweep_names
from pretrain.errors import UserError

TINY = "+experiment=tiny"


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["model.dimm=3"], "model.dimm is not a config key. Did you mean model.dim?"),
        (["+optim.lrr=3"], "Did you mean optim.lr?"),
        (["trian.steps=3"], "Did you mean train?"),
        (["parallel.dp=4"], "Leave it out"),
        (["model.rope_theta=1"], "greater than 1"),
        (["seq_len=3"], "data.seq_len"),
        (["optim.lr=abc"], "optim.lr='abc' is not valid: it should be a valid number"),
        (["optim.lr=nan"], "finite"),
        (["train.steps=2.5"], "train.steps=2.5 is not valid"),
        (["train.precision=bf17"], "Did you mean bf16?"),
        (["train.precision=fp16"], "Choose from: auto, fp8, bf16, fp32, fp64."),
        (["lr=1"], "Did you mean optim.lr?"),
        (
            [
                "model.rope_scaling={rope_type:llama3,factor:2,original_max_position_embeddings:8}",
                "model.rope_scaling.low_freq_factor=4",
            ],
            "must be below",
        ),
        (["model=llama3_8"], "Did you mean llama3_8b?"),
        (["+experiment=tinny"], "Did you mean tiny?"),
        (["model.heads=3"], "Use model.heads=2"),
        (["model.moe.experts=2", "model.moe.top_k=3"], "Use model.moe.top_k=2"),
        (["optim.ns_iterations=2"], "Use optim.ns_iterations=4"),
        (["train.steps=5", "train.tokens=9"], "each set the run's length"),
        (["optim.lr=1,2"], "--multirun"),
        (["my-corpus/"], "Write key=value"),
        (["model.window=[1,2"], "Close every bracket"),
        (["model.window=" + "[" * 500], "nested"),
        (["run.dir=${nothing}"], "run.dir"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(words, told):
    with pytest.raises(UserError) as refusal:
        compose_config(words)
    assert told in str(refusal.value)


def test_overrides_need_no_plus_and_a_length_replaces_the_experiments():
    words = [
        TINY,
        "train.tokens=2e6",
        "data.mix.web.path=a",
        "optim=adamw",
        "schedule=cosine",
        "run.dir=2024",
    ]
    config = compose_config(words)
    assert (config.train.steps, config.train.tokens, config.run.dir) == (None, 2_000_000, "2024")
    assert (config.optim.name, config.schedule.name, config.data.mix["web"].path) == ("adamw", "cosine", "a")


@pytest.mark.parametrize(
    "path", ["my corpus/a b.txt", "books (old)/é.txt", "it's/*.jsonl", "a=b/$HOME", "~/x[0-3].txt"]
)
def test_a_path_stays_text_and_survives_a_saved_config(path):
    config = compose_config([f"data.train={path}"])
    assert config.data.train == path
    saved = config.replace({"run.dir": "${odd}"})
    assert compose_config([], base=saved) == saved


@pytest.mark.parametrize("name", ["2024_01_05", "0.10", "1e3"])
def test_a_name_that_reads_as_a_number_keeps_its_spelling(name):
    config = compose_config([f"run.dir={name}", f"data.mix.a.path={name}", "data.separator=1_0"])
    assert (config.run.dir, config.data.mix["a"].path, config.data.separator) == (name, name, 10)


def test_ranks_that_start_apart_cannot_each_make_a_run_directory(monkeypatch):
    words = ["run.dir=runs/${now:%H-%M-%S}"]
    assert "$" not in compose_config(words).run.dir
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="ranks start at different times"):
        compose_config(words)


def test_every_preset_composes():
    for path in PRESETS.glob("*/*.yaml"):
        config = compose_config([f"{path.parent.name}={path.stem}"])
        assert compose_config([], base=config) == config


def test_a_users_experiment_builds_on_ours_and_yields_to_a_model_preset(tmp_path):
    (tmp_path / "experiment").mkdir()
    mine = tmp_path / "experiment" / "mine.yaml"
    body = "defaults:\n  - tiny\nmodel:\n  dim: 64\n  dropout: 0.1\noptim:\n  lr: 1e-3\n"
    mine.write_text("# @package _global_\n" + body)
    config = compose_config(["+experiment=mine"], str(tmp_path))
    assert (config.model.dim, config.optim.lr, config.data.tokenizer) == (64, 1e-3, "bpe:2048")
    config = compose_config(["+experiment=mine", "model=small"], str(tmp_path))
    assert (config.model.dim, config.model.dropout) == (384, 0.1)
    mine.write_text("model:\n  dim: 64\n")
    with pytest.raises(UserError, match="@package _global_"):
        compose_config(["+experiment=mine"], str(tmp_path))


def test_a_sweep_is_every_combination():
    jobs = sweep([TINY, "optim=muon,adamw", "train.seed=range(2)", "model.window=[1,2]"])
    assert [job[1:3] for job in jobs] == [
        [f"optim={o}", f"train.seed={s}"] for o in ("muon", "adamw") for s in (0, 1)
    ]
    assert compose_config(jobs[0]).model.window == [1, 2]


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["--help"], 0),
        (["train", TINY, "--cfg", "job"], 0),
        (["train", TINY, "model.dimm=1"], 2),
        (["train", "--nproc", "3", TINY, "parallel.tp=3"], 2),
        (["verify", "--nproc", "3", TINY, "parallel.tp=3"], 2),
    ],
)
def test_help_and_config_errors_do_not_import_torch(words, status, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "pretrain", *words]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "pretrain.errors" in imported and "torch" not in imported
    assert "Traceback" not in result.stderr


def test_names_in_a_list_or_a_sweep_keep_their_spelling():
    assert compose_config(["data.train=[2024_01, a, 1.10]"]).data.train == ["2024_01", "a", "1.10"]
    assert sweep(["data.train=2024_01,1.10"]) == [["data.train=2024_01"], ["data.train=1.10"]]


def test_a_job_that_joins_a_sweep_is_named_like_the_others(tmp_path):
    def names(*words):
        found = sweep_names(sweep([TINY, *words]), tmp_path)
        for name in found:
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "config.yaml").touch()
        return found

    first = names("optim.lr=1e-3,1e-2", "train.seed=0")
    assert first == ["optim.lr-0.001", "optim.lr-0.01"]
    assert names("optim.lr=5e-3", "train.seed=0") == ["optim.lr-0.005"]
    assert names("optim.lr=5e-3", "train.seed=1,2") == [f"optim.lr-0.005_train.seed-{n}" for n in (1, 2)]
    assert names("optim.lr=1e-3,1e-2", "train.seed=0") == first
    assert names("optim.lr=5e-3", "train.seed=0") == ["optim.lr-0.005"]


@pytest.mark.parametrize("words", [["train", "--\x1b[2J"], ["--\x1b[2J"]])
def test_an_unknown_flag_is_shown_as_text(words, capsys):
    with pytest.raises(SystemExit):
        run(words)
    assert "unrecognized arguments: --\\x1b[2J" in capsys.readouterr().err
