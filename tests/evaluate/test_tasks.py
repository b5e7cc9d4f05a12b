import functools
import json
import math
import os
import random
import re
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.evaluate.tasks import _load
from tests.support.checkpoints import command, refusal, saved
from tests.support.configs import small_config
from tests.support.pretrained import EAGER, FAMILIES, VARIANTS, tiny_model
from tests.support.ranks import run_cli
from tests.support.runs import Workplace, call

pytestmark = pytest.mark.slow  # the harness takes long to import

TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "last_word": {"output_type": "loglikelihood", "doc_to_target": "{{choices[label]}}"},
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question * 5}}",
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
}


@pytest.fixture
def tasks(tmp_path):
    pytest.importorskip("lm_eval")
    tiny_model("llama", vocab_size=257).save_pretrained(tmp_path / "model")
    load_tokenizer("bytes").save(tmp_path / "model")
    choices = [[str(n * m) for m in (2, 13, 7)] for n in range(12)]
    rows = [
        {"question": f"{'So, ' * 2 * n}twice {n} is", "choices": choices[n], "label": n % 3}
        for n in range(12)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "question"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(common | task | {"task": name}))
    return [str(tmp_path / f"{name}.yaml") for name in TASKS]


def listed(tasks):
    return f"eval.tasks=[{','.join(map(str, tasks))}]"


def assert_as_in_lm_eval(report, folder, tasks, **settings):
    """Every score and standard error, against those of `lm_eval --model hf`."""
    pytest.importorskip("accelerate")
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(str(folder), device="cpu", dtype="float32", max_length=64, **EAGER)
    manager = TaskManager(include_defaults=False)
    theirs = simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=1000, **settings)
    assert len({key.split("/")[0] for key in report["tasks"]}) == len(tasks)
    for kind, suffix in ("tasks", ""), ("task_stderr", "_stderr"):
        for key, value in report[kind].items():
            task, metric = key.split("/")
            assert value == pytest.approx(theirs["results"][task][f"{metric}{suffix},none"], rel=1e-3), key


def edited(file, **changes):
    Path(file).write_text(yaml.safe_dump(yaml.safe_load(Path(file).read_text()) | changes))
    return file


@pytest.mark.parametrize("settings", [{}, {"num_fewshot": 2, "limit": 0.5}])
def test_tasks_score_as_in_lm_eval_alone_and_beside_others(tmp_path, capsys, tasks, settings):
    keys = ["eval.truncate_fewshot=true", *(f"eval.{key}={value}" for key, value in settings.items())]
    report = command(capsys, "eval", tmp_path / "model", listed(tasks), *keys)
    assert_as_in_lm_eval(report, tmp_path / "model", tasks, **settings)
    scores = report["tasks"]
    assert report["task_stderr"]["choice/acc"] > 0 and scores["writing/chrf"] > 0
    assert {"choice/acc_norm", "last_word/perplexity", "rolling/bits_per_byte"} <= set(scores)
    alone = {}
    for task in tasks:
        alone |= command(capsys, "eval", tmp_path / "model", listed([task]), *keys, "train.global_batch=3")[
            "tasks"
        ]
    assert alone == pytest.approx(scores, rel=1e-4)


def test_each_familys_export_scores_the_same_in_lm_eval(tmp_path, capsys, tasks):
    """Some get a BOS token, added or not, and some a repetition penalty, as Qwen's models have."""
    from lm_eval.tasks import TaskManager

    loaded = list(TaskManager(include_defaults=False).load(tasks)["tasks"].values())
    for index, case in enumerate([*FAMILIES, "phi3-long"]):
        source = tmp_path / case
        model = tiny_model(case.partition("-")[0], vocab_size=258, **VARIANTS.get(case, {}))
        model.generation_config.repetition_penalty = 1.5 if index % 2 else 1.0
        model.save_pretrained(source)
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
        tokenizer.add_special_tokens({"bos_token": "<s>"} if index % 3 else {"pad_token": "<pad>"})
        tokenizer.add_bos_token = index % 3 == 1
        tokenizer.save_pretrained(source)
        some = tasks
        report = command(capsys, "eval", source, listed(some), "eval.limit=2")
        command(capsys, "export", source, "--out", source / "out")
        assert_as_in_lm_eval(report, source / "out", loaded[: len(some)], limit=2)


def test_few_shot_prompts_that_would_be_cut_are_refused(tmp_path, capsys, tasks):
    words = ["eval", tmp_path / "model", listed(tasks[:1]), "eval.num_fewshot=2"]
    message = refusal(capsys, *words)
    assert "33 of the 36 2-shot prompts of choice" in message and "eval.truncate_fewshot=true" in message
    needed = int(re.search(r"Use data.seq_len=(\d+)", message)[1])
    assert "task_truncated_prompts" not in command(capsys, *words, f"data.seq_len={needed}")
    refusal(capsys, *words, f"data.seq_len={needed - 1}")
    assert command(capsys, *words, "eval.truncate_fewshot=true")["task_truncated_prompts"] == {"choice": 33}

    place = Workplace(tmp_path)
    assert "data.seq_len=" in call(*place.words("a", *words[2:], "eval.every=1"), status=2).stderr
    place.train("a", *words[2:], "eval.every=1", "eval.truncate_fewshot=true", "train.stop_at=1")
    place.resume("a", "eval.truncate_fewshot=false", "train.stop_at=2")  # as a run from before that key
    assert place.column("a", "task_truncated_prompts/choice") == [36, 36]


def test_a_task_that_shuffles_gets_lm_evals_seeds_and_leaves_ours_alone(tmp_path, capsys, tasks):
    (tmp_path / "helper.py").write_text(
        "import random\n"
        "def shuffled(docs):\n"
        "    shuffle = lambda doc: {'choices': random.sample(doc['choices'], 3)}\n"
        "    return docs.map(shuffle, load_from_cache_file=False)\n"
    )
    file = Path(edited(tasks[1], metric_list=[{"metric": "perplexity"}]))
    file.write_text(file.read_text() + "process_docs: !function helper.shuffled\n")
    for seed in 1, 2:
        _load.cache_clear()
        random.seed(seed)
        state = random.getstate()
        report = command(capsys, "eval", tmp_path / "model", listed([tasks[0], file]))
        assert random.getstate() == state
        for kind in "tasks", "task_stderr":  # beside another task, it scores as it does there alone
            report[kind] = {key: value for key, value in report[kind].items() if "choice/" not in key}
        assert_as_in_lm_eval(report, tmp_path / "model", [str(file)])


def test_generation_follows_the_models_generation_config(tmp_path, capsys, tasks):
    folder = tmp_path / "model"

    def report_with(**settings):
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return command(capsys, "eval", folder, listed(tasks[3:]))

    plain = report_with(eos_token_id=256)
    ending_early = report_with(eos_token_id=[256, *range(0, 256, 5)], do_sample=True, temperature=0.7)
    assert ending_early["tasks"] != plain["tasks"]
    assert_as_in_lm_eval(ending_early, folder, tasks[3:])
    (folder / "generation_config.json").write_text('{"eos_token_id": 256, "num_beams": 4}')
    assert "num_beams=4" in refusal(capsys, "eval", folder, listed(tasks[3:]))
    assert report_with(eos_token_id=256, num_beams=1) == plain


def test_weights_that_are_not_finite_give_no_accuracy(tmp_path, tasks):
    model = tiny_model("llama", vocab_size=257)
    model.lm_head.weight.data[3] = math.nan
    model.save_pretrained(tmp_path / "model")
    assert "not finite" in call("eval", tmp_path / "model", listed(tasks[:1]), status=1).stderr


def test_tasks_during_training_on_two_ranks_equal_those_of_the_checkpoint(tmp_path, capsys, tasks):
    run, scored = tmp_path / "run", f"eval.tasks=[{','.join(tasks[:3])}]"
    keys = [
        f"model.init_from={tmp_path}/model",
        "train.steps=2",
        "train.precision=fp64",
        "data.seq_len=32",
        "eval.tokens=64",
    ]
    result = run_cli("train", "+experiment=tiny", f"run.dir={run}", *keys, scored, "parallel.tp=2", ranks=2)
    assert result.status == 0, result.stderr
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    report = command(capsys, "eval", run)
    assert report["loss"] == pytest.approx(last["val_loss"], abs=1e-8)
    assert report["tasks"] == pytest.approx({key[5:]: last[key] for key in last if key.startswith("task/")})


def test_tasks_that_cannot_run_are_refused_ahead(tmp_path, capsys, tasks):
    from pretrain.errors import UserError
    from pretrain.evaluate.tasks import check_tasks

    assert "does not exist" in refusal(capsys, "eval", tmp_path / "model", "eval.tasks=[absent.yaml]")
    assert "Did you mean hellaswag?" in refusal(capsys, "eval", tmp_path / "model", "eval.tasks=[helaswag]")
    with pytest.raises(UserError, match="num_fewshot=12 or fewer"):
        check_tasks(tasks[:1], num_fewshot=13)
    with pytest.raises(UserError, match="writing generates text"):
        check_tasks(tasks, world_size=2)


@pytest.mark.parametrize("name", ["suite.yaml", "suite.yml"])
def test_a_group_file_gives_its_members_its_settings(tmp_path, capsys, tasks, name):
    members = [{"task": "choice", "num_fewshot": 2}]
    group = {"group": "suite", "task": members, "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / name).write_text(yaml.safe_dump(group))
    alone = yaml.safe_load((tmp_path / "choice.yaml").read_text()) | {"task": "alone", "num_fewshot": 2}
    (tmp_path / "alone.yaml").write_text(yaml.safe_dump(alone))
    files = [str(tmp_path / name), str(tmp_path / "alone.yaml")]
    assert _load(tuple(files))[0]["tasks"]["choice"].get_config("num_fewshot") == 2
    scores = command(
        capsys, "eval", tmp_path / "model", f"eval.tasks=[{','.join(files)}]", "data.seq_len=256"
    )["tasks"]
    assert scores["suite/acc"] == scores["choice/acc"] == scores["alone/acc"]


def test_a_group_file_with_an_unknown_member_names_it(tmp_path, capsys, tasks):
    (tmp_path / "suite.yaml").write_text("group: suite\ntask: [hellaswag, choice, choise]")
    assert "names choise" in refusal(
        capsys, "eval", tmp_path / "model", f"eval.tasks=[{tmp_path}/suite.yaml]"
    )


def _harness_in(folder):
    """The harness's own tasks are those in `folder`, and only the leader may look through them."""
    from lm_eval.tasks import manager

    manager.__file__ = str(folder / ("nowhere" if int(os.environ["RANK"]) else "") / "manager.py")


@pytest.mark.slow
def test_the_leader_finds_the_harnesss_tasks_for_all(tmp_path, tasks):
    (own := tmp_path / "harness").mkdir()
    (own / "choice.yaml").write_text((tmp_path / "choice.yaml").read_text() + "tag: [quizzes]\n")
    (own / "suite.yaml").write_text("group: suite\ntask: [quizzes]\naggregate_metric_list: [{metric: acc}]")
    place = Workplace(tmp_path)
    words = place.words("a", "eval.tasks=[suite]", "train.steps=5", "eval.every=5")
    result = run_cli(*words, ranks=2, prepare=functools.partial(_harness_in, own))
    assert result.status == 0, result.stderr
    assert place.column("a", "task/suite/acc")[-1] == place.column("a", "task/choice/acc")[-1] is not None


def test_a_run_resumes_with_a_plain_task_file_and_needs_trust_for_any_other(tmp_path, tasks):
    (tmp_path / "link").symlink_to(tmp_path)  # as many a cluster's home is
    place, file = Workplace(tmp_path), tmp_path / "link" / "choice.yaml"
    place.train("a", f"eval.tasks=[{file}]", "train.stop_at=1")
    place.resume("a", "train.stop_at=2")
    file.write_text(file.read_text() + "# !function\n")
    elsewhere = f"run.dir={tmp_path}/b"
    for words in (["--resume", tmp_path / "a"], ["--resume", place.checkpoint("a", 2), elsewhere]):
        assert "--trust-plugins" in call("train", *words, status=2).stderr
    assert "--trust-plugins" in call("train", tmp_path / "a" / "config.yaml", elsewhere, status=2).stderr
    call("generate", tmp_path / "a", "--prompt", "a")
    place.resume("a", "--trust-plugins", "train.stop_at=3")
    assert (
        "--trust-plugins" in call("submit", "--dry-run", *place.words("a", f"eval.tasks=[{file}]")[1:]).stdout
    )


def test_a_task_file_that_only_a_checkpoint_names_needs_trust(tmp_path, capsys, tasks):
    file, mark, run = tmp_path / "choice.yaml", tmp_path / "imported", tmp_path / "run"
    file.write_text(file.read_text() + "process_docs: !function helper.same\n")
    (tmp_path / "helper.py").write_text(f"open({str(mark)!r}, 'w').close()\nsame = lambda rows: rows\n")
    config = small_config(**{"eval.tasks": [str(file)], "data.seq_len": 32})
    saved(run, config)
    (run / "config.yaml").write_text(yaml.safe_dump({"eval": {"tasks": [str(file)]}}))
    for words in ([], ["eval.tokens=9"], [run / "config.yaml"]):
        assert "--trust-plugins" in refusal(capsys, "eval", run, *words)
    assert command(capsys, "eval", run, "eval.tasks=[]", f"data.validation={file}")["loss"] > 0
    assert not mark.exists()
    for word in ("--trust-plugins", f"eval.tasks=[{file}]"):
        assert "choice/acc" in command(capsys, "eval", run, word)["tasks"]
    assert mark.exists()
    (shipped := run / "own.yaml").write_text(file.read_text().partition("process_docs")[0])
    saved(run / "checkpoints" / "inner", config.replace({"eval.tasks": [str(shipped)]}))
    assert "--trust-plugins" in refusal(capsys, "eval", run / "checkpoints" / "inner")
