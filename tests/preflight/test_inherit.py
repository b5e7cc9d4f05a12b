"""What a run takes from the weights that it starts from, and from its own earlier starts."""

import json
import re
import shlex
import shutil

import pytest
import yaml

import pretrain
from pretrain.config.defaults import CONTINUED_TRAINING_LR
from tests.support.runs import SMALL, Workplace, call, told_once, write_text

EXPERTS = ("model.moe.experts=4", "train.steps=2")
SHAPE_AND_RATE = ("model.", "optim.lr", "data.tokenizer")


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    place = Workplace(tmp_path_factory.mktemp("runs"))
    place.train("first", "data.tokenizer=bpe:280", "model.rope_theta=77", "data.holdout=2", "train.stop_at=2")
    return place


def unshaped(place, name, *words):
    """A command that leaves the model, the tokenizer and the rate open."""
    return [
        word for word in place.words(name) if word not in SMALL or not word.startswith(SHAPE_AND_RATE)
    ] + list(words)


def printed(*words):
    return pretrain.Config.from_dict(yaml.safe_load(call(*words, "--cfg", "job").stdout))


def vocabulary(place, name):
    return json.loads((place.run(name).tokenizer_dir / "tokenizer.json").read_text())["model"]["vocab"]


@pytest.mark.parametrize("key", ["model.init_from", "checkpoint.load"])
def test_the_source_overrides_a_preset_and_the_same_command_resumes(place, key, tmp_path):
    source = shutil.copytree(place.folder / "first", tmp_path / "source")
    (tmp_path / "data.yaml").write_text("data: {tokenizer: 'bpe:270'}\n")
    other = write_text(tmp_path / "other.jsonl", documents=60, seed=1)
    words = unshaped(place, key, "+experiment=tiny", tmp_path / "data.yaml", f"{key}={source}")
    words += [f"data.train={other}", "data.holdout=2"]
    shown = printed(*words)
    call(*words, "train.stop_at=3")
    config = place.run(key).config()
    assert (config.model.dim, config.model.rope_theta) == (16, 77)
    assert config.optim.lr == {"model.init_from": CONTINUED_TRAINING_LR, "checkpoint.load": 0.02}[key]
    assert (shown.model, shown.optim, shown.data.tokenizer) == (
        config.model,
        config.optim,
        config.data.tokenizer,
    )
    assert vocabulary(place, key) == vocabulary(place, "first")

    shutil.rmtree(source)
    call(*words, "train.stop_at=4")
    assert place.column(key, "step")[-2:] == [3, 4] and place.run(key).config() == config


def test_a_chosen_rate_is_kept_and_a_presets_rate_gives_way_also_once_saved(place):
    start = f"model.init_from={place.folder}/first"
    new_dir = f"run.dir={place.folder}/unused"
    assert printed("train", start, new_dir, "optim.lr=0.003").optim.lr == 0.003
    assert printed("train", place.run("first").config_file, start, new_dir).optim.lr == 0.02

    call(
        *unshaped(
            place, "preset", "+experiment=micro", "data.tokenizer=bytes", "data.holdout=2", "train.stop_at=0"
        )
    )
    place.resume("preset", "train.stop_at=0")  # which saves the config again
    assert place.run("preset").config().optim.lr == 0.01
    config = printed("train", place.run("preset").config_file, start, new_dir, "data.tokenizer=null")
    assert (config.optim.lr, config.model.dim) == (CONTINUED_TRAINING_LR, 16)


def test_another_tokenizer_needs_the_command_line(place, tmp_path):
    (tmp_path / "bytes.yaml").write_text("data: {tokenizer: bytes}\n")
    words = ["train", f"model.init_from={place.folder}/first", f"run.dir={tmp_path}/run"]
    own = str(place.run("first").tokenizer_dir)
    for wrong in (tmp_path / "bytes.yaml", "data.tokenizer=bpe:300"):
        assert "data.tokenizer=null" in told_once(call(*words, wrong, "--cfg", "job", status=2))
        assert printed(*words, wrong, "data.tokenizer=null").data.tokenizer == own
    assert printed(*words, tmp_path / "bytes.yaml", "data.tokenizer=bytes").data.tokenizer == "bytes"


def test_a_config_saved_for_other_weights_changes_nothing_unasked(place):
    place.train("other", "data.tokenizer=bpe:280", "model.rope_theta=5", "train.stop_at=0")
    for key in ("model.init_from", "checkpoint.load"):
        words = [
            "train",
            place.run("other").config_file,
            f"{key}={place.folder}/first",
            f"run.dir={place.folder}/unused",
        ]
        advice = re.search("add: (.*)", told_once(call(*words, status=2)))[1]
        assert printed(*words, *shlex.split(advice)).model.rope_theta == 77
        assert printed(*words, "model.rope_theta=5").model.rope_theta == 5


@pytest.mark.parametrize("key", ["model.init_from", "checkpoint.load"])
def test_a_source_is_never_lost_to_the_run_in_the_directory(place, key):
    name = f"taken-{key}"
    place.train(name, "train.stop_at=1")
    before = place.state(name)
    message = told_once(place.train(name, f"{key}={place.folder}/first", status=2))
    assert "began from scratch" in message and "another run.dir" in message and place.state(name) == before
    place.train(name, f"{key}={place.folder}/first", f"run.allow_change=[{key}]", "train.stop_at=2")
    place.train(name, f"checkpoint.load={place.folder / name}", "train.stop_at=3")  # itself
    assert place.column(name, "step") == [1, 2, 3]


def test_resume_into_a_new_directory_branches_whatever_source_a_file_names(place, tmp_path):
    (tmp_path / "import.yaml").write_text("model: {init_from: elsewhere}\ncheckpoint: {load: gone}\n")
    config = printed(
        "train", "--resume", place.folder / "first", tmp_path / "import.yaml", f"run.dir={tmp_path}/new"
    )
    assert config.checkpoint.load == str(place.folder / "first")


def test_two_sources_of_weights_are_refused(place):
    words = [
        "train",
        f"checkpoint.load={place.folder}/first",
        "model.init_from=elsewhere",
        f"run.dir={place.folder}/unused",
    ]
    assert "Use model.init_from=null" in told_once(call(*words, status=2))
    assert printed(*words, "model.init_from=null").model.dim == 16


def test_a_branch_keeps_the_head_counts(place):
    place.train("heads", "model.kv_heads=null", "train.stop_at=1")
    words = ["--resume", place.folder / "heads", "model.heads=1"]
    message = told_once(call("train", *words, f"run.dir={place.folder}/fewer", status=2))
    advice = shlex.split(message.rpartition("or use ")[2])
    call("train", *words, f"run.dir={place.folder}/fewer", *advice, "train.stop_at=1")
    assert "cannot take" in told_once(call("train", *words, "run.allow_change=[model]", status=2))


def test_a_copy_of_the_tokenizer_is_no_other_tokenizer(place, tmp_path):
    copy = shutil.copytree(place.run("first").tokenizer_dir, tmp_path / "copy")
    words = [f"data.tokenizer={copy}", "train.stop_at=2"]
    assert "other tokens" not in place.resume("first", f"run.dir={tmp_path}/branch", *words).stderr
    place.resume("first", *words)
    assert (
        "other tokens"
        in place.resume("first", f"run.dir={tmp_path}/b", *words, "data.tokenizer=bytes").stderr
    )


def test_a_repeated_command_keeps_the_runs_settings_that_it_leaves_out(place):
    place.train(
        "repeated", "checkpoint.every=1", "guard.on_spike=skip", "train.micro_batch=1", "train.stop_at=1"
    )
    place.train("repeated", "guard.on_spike=warn", "train.stop_at=3")
    config = place.run("repeated").config()
    assert place.saved("repeated") == [1, 2, 3]
    assert (config.guard.on_spike, config.train.micro_batch) == ("warn", 8)


def test_eval_with_the_runs_files_takes_the_attention_of_the_checkpoints_step(place, tmp_path):
    file = tmp_path / "my.yaml"
    file.write_text("model: {init_std: 0.3, sparse_attention: {block: 2, top_k: 0, until: 2}}\n")
    place.train("sparse", str(file), "data.holdout=2", "train.steps=3")
    for files in ([], [file], [place.run("sparse").config_file]):
        loss = json.loads(call("eval", place.folder / "sparse", *files, "--json").stdout)["loss"]
        assert loss == pytest.approx(place.column("sparse", "val_loss")[-1], abs=1e-9)


def test_held_zeros_never_kill_a_new_model(place):
    words = ("model.zero_outputs=true", "model.hold_zeros=true", "train.steps=2")
    assert "Use model.hold_zeros=false" in told_once(place.train("dead", *words, status=2))
    place.train("dead", *words, "model.hold_zeros=false")
    assert dict(pretrain.load_model(place.folder / "dead").named_parameters())[
        "model.layers.0.mlp.down"
    ].any()


def test_a_pruning_mask_outlasts_the_config_of_the_dense_run(place, tmp_path):
    call("prune", place.folder / "first", "--method", "magnitude", "--out", tmp_path / "half")
    copy = shutil.copy(place.run("first").config_file, tmp_path / "copy.yaml")
    words = [f"model.init_from={tmp_path}/half", f"run.dir={tmp_path}/healed"]
    for file in (place.run("first").config_file, copy):
        assert printed("train", file, *words).model.hold_zeros
    assert not printed("train", copy, *words, "model.hold_zeros=false").model.hold_zeros


def test_the_language_loss_reaches_a_top_1_router(place):
    words = (*EXPERTS, "model.moe.top_k=1", "model.moe.balance_loss=0", "log.rms_every=1")
    place.train("switch", *words, "train.stop_at=1")
    place.train("switch", *words)
    line = list(place.run("switch").metrics())[-1]
    assert min(value for key, value in line.items() if "router" in key and key.endswith("/gradient")) > 1e-9

    upcycle = unshaped(place, "upcycled", f"model.init_from={place.folder}/first", *words)
    assert "model.moe.normalize=false" in told_once(call(*upcycle, status=2))
    assert printed(*upcycle, "model.moe.normalize=true").model.moe.normalize
    call(*upcycle, "model.moe.normalize=false")


def test_a_run_keeps_the_defaults_that_it_began_with(place):
    words = (*EXPERTS, "model.moe.top_k=1", "model.moe.bias_rate=0.01")
    place.train(
        "earlier", *words, "model.moe.normalize=true", "model.moe.balance_loss=0.01", "train.stop_at=1"
    )
    warning = place.train("earlier", *words).stderr
    moe = place.run("earlier").config().model.moe
    assert (moe.normalize, moe.balance_loss) == (True, 0.01)
    advice = re.search("To branch away: pretrain (.*)", warning)[1].replace("NEW", str(place.folder / "away"))
    assert not printed(*shlex.split(advice)).model.moe.normalize


def test_routing_biases_replace_the_balance_loss_and_can_be_held_still(place):
    place.train("biased", *EXPERTS, "model.moe.bias_rate=0.01")
    assert place.run("biased").config().model.moe.balance_loss == 0
    both = printed(
        *place.words("unused", *EXPERTS, "model.moe.bias_rate=0.01", "model.moe.balance_loss=0.01")
    )
    assert both.model.moe.balance_loss == 0.01

    (name,) = [name for name in place.state("biased") if name.endswith(".balance")]
    for key in ("model.init_from", "checkpoint.load"):
        words = unshaped(place, f"held-{key}", f"{key}={place.folder}/biased", "model.moe.bias_rate=0")
        call(*words, "train.stop_at=3")
        call(*words, "train.stop_at=4")
        assert place.state(f"held-{key}")[name] == place.state("biased")[name]


def test_wandbs_variables_replace_only_our_defaults(place, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    assert printed(*place.words("unused")).wandb.project == "theirs"
    assert printed(*place.words("unused", "wandb.project=pretrain")).wandb.project == "pretrain"
    assert printed("train", "--resume", place.folder / "first").wandb.project == "pretrain"
