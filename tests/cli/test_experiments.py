"""Each experiment keeps the guarantees of an ordinary run."""

import contextlib
import json

import pytest
import torch

from pretrain.arch.dispatch import GPU_BUFFER
from pretrain.compose.arguments import compose_config
from pretrain.run.directory import RunDirectory
from tests.support.configs import slow_but
from tests.support.layouts import layout
from tests.support.ranks import run_ranks
from tests.support.runs import Workplace, call

SMALL = ["openmoe", "widenet", "adatape", "elastic", "token_crisis", "deep_narrow", "speedrun"]
SOON = {
    "openmoe": ["train.objective.until=3"],
    "token_crisis": ["model.dropout_start=3", "data.unique_tokens=128"],
    "elastic": ["model.elastic={depth:0.5,width:0.5,sparsity:0.5}"],
}


def verify_on_two_layouts(world, name):
    from pretrain.preflight.synthetic import without_data
    from pretrain.verify.compare import verify
    from pretrain.verify.shrink import shrink

    config = compose_config(
        [f"+experiment={name}", *SOON.get(name, []), "train.precision=fp64", "train.global_batch=3"]
    )
    layouts = [without_data(config).replace(axes) for axes in ({}, layout(tp=2))]
    return [verify(shrink(each, 2), world).failure for each in layouts]


@pytest.mark.parametrize("name", slow_but(SMALL, "openmoe", "speedrun"))
def test_two_data_ranks_and_two_tensor_ranks_equal_one_process(name):
    assert run_ranks(2, verify_on_two_layouts, name)[0] == [None, None]


def words_of(name):
    return [
        f"+experiment={name}",
        *SOON.get(name, []),
        "model.layers=2",
        "train.steps=6",
        "train.kernels=auto",
    ]


@contextlib.contextmanager
def poisoned_memory():
    """`torch.empty` gives NaN, so a read of unwritten memory shows every time, and not once in a while."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", SMALL)
def test_it_resumes_bit_for_bit_through_a_reshard(name, tmp_path):
    place, words = Workplace(tmp_path), [*words_of(name), "optim.normuon=true"]
    place.train("whole", *words)
    place.train("broken", *words, "train.stop_at=2")
    call("reshard", tmp_path / "broken", "--to-world-size", 4, "--tp", 2, "--out", tmp_path / "four")
    place.train("moved", *words, f"checkpoint.load={tmp_path / 'four'}")
    with poisoned_memory():
        place.resume("broken")
    assert place.state("whole") == place.state("broken") == place.state("moved")
    assert place.column("whole", "loss") == place.column("broken", "loss")


def test_eval_and_export_cut_out_the_same_sub_model(tmp_path):
    place, cut = Workplace(tmp_path), ["--layers", 1, "--experts", 4, "--top-k", 1]
    place.train("run", *words_of("elastic"))
    call("export", tmp_path / "run", "--out", tmp_path / "cut", *cut)
    saved = json.loads((tmp_path / "cut" / "config.json").read_text())
    assert [saved[key] for key in ("num_hidden_layers", "num_local_experts", "num_experts_per_tok")] == [
        1,
        4,
        1,
    ]

    def loss(*words):
        data = [f"data.validation={place.text}", "data.seq_len=16", f"data.cache={tmp_path / 'cache'}"]
        return json.loads(call("eval", *words, *data, "--json").stdout)["loss"]

    assert loss(tmp_path / "run", *cut) == pytest.approx(loss(tmp_path / "cut"), abs=1e-4)
    assert loss(tmp_path / "run", *cut) != pytest.approx(loss(tmp_path / "run"), abs=1e-3)
    assert "Use 1 to 2" in call("eval", tmp_path / "run", "--layers", 3, status=2).stderr


@pytest.mark.parametrize(("name", "key"), [("widenet", "model.share_layers"), ("adatape", "model.tape")])
def test_export_names_what_transformers_lacks(name, key, tmp_path):
    Workplace(tmp_path).train("run", *words_of(name), "train.stop_at=0")
    assert key in call("export", tmp_path / "run", "--out", tmp_path / "out", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "parameters"),
    [
        ("gpt2_124m", 8, 124e6),
        ("speedrun_124m", 8, 394e6),
        ("smollm2_135m", 8, 135e6),
        ("llama3_8b", 64, 8.03e9),
        ("openmoe_8b", 64, 8.78e9),
    ],
)
def test_a_gpu_sized_experiment_has_a_plan_and_steps_within_80_gb(name, ranks, parameters):
    from tests.support.memory import fake_step

    plan = json.loads(
        call("plan", "--world-size", ranks, "--device", "H100", f"+experiment={name}", "--json").stdout
    )
    assert plan["layouts"] and plan["parameters"] == pytest.approx(parameters, rel=0.01)

    config = compose_config([f"+experiment={name}", "train.precision=bf16"])
    config = config.replace({"train.global_batch": ranks * config.train.micro_batch})
    ep = config.parallel.ep
    config = config.replace({"parallel.expert_buffer": GPU_BUFFER} if ep > 1 else {})
    peak, sent = fake_step(config, ranks)
    assert 4 * parameters / ranks < peak < 72e9
    assert ("ep" in sent) == (ep > 1)


@pytest.mark.slow
def test_the_first_run_learns_its_text(tmp_path):
    call("train", "+experiment=tiny", "train.steps=200", f"run.dir={tmp_path / 'demo'}")
    losses = [line["loss"] for line in RunDirectory(tmp_path / "demo").metrics()]
    assert max(losses[-10:]) < 0.7 * losses[0]
    sample = call("generate", tmp_path / "demo", "--prompt", "Return the", "--seed", 1).stdout
    assert sample.startswith("Return the") and len(sample.split()) > 3
