"""`parallel.auto` and `train.micro_batch=auto`."""

import json
import weakref
from types import SimpleNamespace

import pytest
import torch

import pretrain
from pretrain.checkpoint.manifest import read_manifest
from pretrain.comm.group import Group
from pretrain.compose.arguments import compose_config
from pretrain.engine.engine import Engine
from pretrain.planner.auto import with_kept_keys
from pretrain.preflight.layout import with_layout
from pretrain.run.memory import is_out_of_memory
from tests.support.auto import ONE_SEQUENCE, greedy
from tests.support.ranks import run_cli
from tests.support.runs import Workplace, call, told_once

AUTO = "parallel.auto=true"


@pytest.fixture
def place(tmp_path):
    return Workplace(tmp_path)


def layouts(place, name="a"):
    return [event["overrides"] for event in place.events(name, "layout") if event["case"]]


def best(place, ranks, *words):
    shown = call("plan", "--json", "--device=cpu", f"--world-size={ranks}", *place.words("a", *words)[1:])
    return json.loads(shown.stdout)["layouts"][0]["overrides"]


def test_each_start_takes_the_best_layout_for_its_ranks_and_keeps_the_users_keys(place):
    words = (AUTO, "train.recompute=selective", "parallel.pp=1", *ONE_SEQUENCE)
    assert run_cli(*place.words("a", *words, "train.stop_at=4"), ranks=2).status == 0
    saved = read_manifest(place.checkpoint("a", 4)).config
    assert saved.parallel.tp * saved.parallel.cp == 2
    assert "no effect" not in place.resume("a").stderr
    assert layouts(place) == [best(place, 2, *words), best(place, 1, *words)]
    assert all({"train.recompute=selective", "parallel.pp=1"} <= set(each) for each in layouts(place))
    place.train("plain", *words[1:])
    assert place.column("a", "loss") == pytest.approx(place.column("plain", "loss"), abs=1e-9)


def test_fit_chooses_the_micro_batch_alone(place):
    words = ("train.micro_batch=auto", "train.global_batch=12", "train.steps=5")
    result = pretrain.fit(pretrain.load_config(*place.words("a", *words)[1:]))
    assert read_manifest(result.checkpoint).config.train.micro_batch == 12
    assert place.run("a").config().train.micro_batch == "auto"


def test_which_keys_are_kept(tmp_path):
    def kept(*words, base=None):
        config = compose_config(words, str(tmp_path), base)
        return with_kept_keys(config)

    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nparallel: {auto: true, tp: 1}\n")
    assert kept("+experiment=mine", "train.micro_batch=8").parallel.keep == [
        "parallel.tp",
        "train.micro_batch",
    ]
    ours = kept("+experiment=openmoe_8b", AUTO)
    assert (ours.parallel.keep, ours.parallel.ep, ours.train.micro_batch) == ([], 1, "auto")
    saved = kept("parallel={auto:true,pp:2}", "train.micro_batch=2")
    assert saved.parallel.keep == ["parallel.pp", "train.micro_batch"]
    assert kept("parallel.cp=1", "train.micro_batch=auto", base=saved).parallel.keep == [
        "parallel.cp",
        "parallel.pp",
    ]
    assert kept("parallel.keep=[]", base=saved).parallel.pp == 1
    (tmp_path / "whole.yaml").write_text(call("train", "--cfg=job", AUTO, "parallel.pp=2").stdout)
    assert kept(str(tmp_path / "whole.yaml")).parallel.keep == ["parallel.pp"]


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ([AUTO, "parallel.tp=2"], "needs a multiple of 2"),
        ([AUTO, "parallel.keep=[parallel.tq]"], "Did you mean parallel.tp?"),
        ([AUTO, "model.dim=65536", "model.ffn_dim=1000000"], "No layout fits 1 × cpu"),
        (["train.micro_batch=most"], "'auto'"),
    ],
)
def test_refusals(place, words, hint):
    assert hint in told_once(place.train("a", *words, status=2))


def test_one_process_takes_smaller_layouts_until_memory_suffices_or_none_is_left(place, monkeypatch):
    def build_alone(engine, *arguments):
        assert not alive, "the layout before still holds its memory"
        alive.add(engine)
        build(engine, *arguments)

    words, alive, build = greedy(place, monkeypatch, 0), weakref.WeakSet(), Engine.__init__
    monkeypatch.setattr(Engine, "__init__", build_alone)
    told = place.train("a", AUTO, *words, status=1).stderr
    assert "even in the smallest layout" in told and place.run("a").status().fault == "run"
    tried = layouts(place)
    assert len(tried) == len(set(map(tuple, tried))) > 1

    monkeypatch.setenv("MOST_TOKENS", "16")
    alive.clear()
    place.train("a", AUTO, *words, "guard.max_restarts=0")
    first, *_, last = layouts(place)[len(tried) :]
    assert first == tried[0] and "train.micro_batch=4" in first and "train.micro_batch=1" in last
    alive.clear()
    place.train("plain", *words, "train.micro_batch=1")
    assert place.column("a", "loss") == pytest.approx(place.column("plain", "loss"), abs=1e-9)


def test_a_library_that_cannot_allocate_has_run_out_of_memory_too():
    told = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
    assert is_out_of_memory(RuntimeError(told))


@pytest.mark.slow
@pytest.mark.parametrize("killed", ["", "yes"])
def test_local_ranks_start_again_when_one_runs_out_of_memory(place, monkeypatch, killed):
    words = (*greedy(place, monkeypatch, 16), "train.micro_batch=auto", "guard.max_restarts=0")
    monkeypatch.setenv("KILLED", killed)
    place.train("a", "--nproc=2", *words)
    first, second = layouts(place)
    assert "train.micro_batch=2" in first and "train.micro_batch=1" in second
    assert place.run("a").status().state == "done"


def test_verify_proves_the_layout_that_training_would_take(place):
    words = (AUTO, *ONE_SEQUENCE)
    result = run_cli("verify", *place.words("a", *words)[1:], ranks=2)
    assert result.status == 0 and " ".join(best(place, 2, *words)) in result.stderr, result.stderr
    assert "dp 1" in result.stdout


@pytest.mark.parametrize(
    ("gpu", "name", "gibibytes"), [("NVIDIA H100 80GB HBM3", "H100", 79), ("NVIDIA L20", "custom", 44)]
)
def test_gpus_get_the_layout_that_plan_gives_for_them(monkeypatch, gpu, name, gibibytes):
    words = ("+experiment=llama3_8b", "train.precision=bf16", "parallel.cp=1", "parallel.pp=1", AUTO)
    properties = SimpleNamespace(name=gpu, total_memory=gibibytes * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    world = SimpleNamespace(rank=0, size=16, local_size=8, device=torch.device("cuda"), host=Group())
    config = compose_config(words)
    chosen = with_layout(with_kept_keys(config), world)
    figures = (f"--device={name}", f"--memory={gibibytes}", "--tflops=989")
    planned = json.loads(call("plan", "--json", "--world-size=16", *figures, *words).stdout)["layouts"][0]
    wanted = compose_config([*words, *planned["overrides"]])
    assert chosen.train == wanted.train and chosen.parallel.shard == wanted.parallel.shard
    assert (chosen.parallel.tp, chosen.parallel.shard_size) == (planned["tp"], wanted.parallel.shard_size)
