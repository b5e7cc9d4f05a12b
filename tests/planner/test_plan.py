import json
import subprocess
import sys

import pytest

from pretrain.comm.devices import DEVICES
from pretrain.compose.arguments import compose_config
from pretrain.planner.describe import duration
from pretrain.planner.estimate import Estimate
from pretrain.planner.step_time import BEST_UTILISATION
from pretrain.sharding.checks import check_layout
from tests.support.runs import call, told_once

LLAMA = ("model=llama3_8b", "data.seq_len=8192", "train.global_batch=512")


def plan(ranks, device, *words):
    return json.loads(call("plan", "--world-size", ranks, "--device", device, "--json", *words).stdout)


def test_layouts_fit_are_in_order_and_can_be_pasted():
    report = plan(64, "h100", *LLAMA, "--top", 12)
    assert report["parameters"] == report["active_parameters"] == 8_030_261_248
    times = [layout["step_seconds"] for layout in report["layouts"]]
    assert len(times) == 12 and times[1:] == sorted(times[1:])
    for layout in report["layouts"]:
        config = compose_config([*LLAMA, *layout["overrides"]])
        check_layout(config, 64)
        estimate = Estimate(config, 64, "cuda")
        fullest = max(sum(estimate.memory(rank).values()) for rank in range(estimate.mesh.pp))
        assert layout["memory_bytes"] == sum(layout["memory"].values()) == fullest < DEVICES["H100"].memory
        assert 0 < layout["mfu"] < BEST_UTILISATION


def test_the_first_has_the_most_free_memory_of_those_within_two_percent_of_the_fastest():
    layouts = plan(64, "H100", *LLAMA, "parallel.cp=1", "--top=0")["layouts"]
    fastest = min(layout["step_seconds"] for layout in layouts)
    close = [layout for layout in layouts if layout["step_seconds"] <= 1.02 * fastest]
    assert layouts[0] == min(close, key=lambda layout: layout["memory_bytes"])
    assert layouts[0]["step_seconds"] > fastest  # or this case would show nothing


def test_sequence_chunks_are_chosen_where_they_help_and_pad_nothing():
    def chunks(*keys):
        layout = plan(8, "H100", *LLAMA, "train.global_batch=2", "parallel.tp=8", *keys)["layouts"][0]
        return compose_config(layout["overrides"]).parallel.sequence_chunks, layout["seconds"]

    chosen, seconds = chunks()
    given, unchunked = chunks("parallel.sequence_chunks=1")
    assert (chosen, given) == (4, 1)
    assert seconds["communication"] < 0.7 * unchunked["communication"]
    assert chunks("data.seq_len=8208")[0] == 2  # 8 × 2 × 513
    for keys in ["train.compile=true"], ["parallel.sequence=false"], ["data.seq_len=64"]:
        assert chunks(*keys)[0] == 1


def test_an_eager_step_waits_for_the_host_and_longer_with_sparse_layers():
    def seconds(*keys):
        small = ("model=gpt2_124m", "data.seq_len=256", "train.global_batch=1")
        return plan(1, "H100", *small, *keys)["layouts"][0]["seconds"]["compute"]

    dense = seconds("train.graph=false")
    assert dense > 3 * seconds()
    assert seconds("train.graph=false", "model.moe.experts=4") > 1.5 * dense


def test_it_offloads_only_where_nothing_else_fits_and_never_rounds():
    def best(device, *keys):
        return plan(1, device, "model=llama3_1b", "data.seq_len=4096", *keys)["layouts"][0]

    roomy = best("A40")
    small = best("rtx4080")
    assert "parallel.offload=none" in roomy["overrides"] and not roomy["offloaded_bytes"]
    assert "parallel.offload=optimizer" in small["overrides"] and small["memory_bytes"] < 14 * 2**30
    assert not any("reduce_dtype" in override for override in small["overrides"])
    # The state crosses the host's link once in each direction.
    streamed = best("A40", "parallel.offload=optimizer", "--host-link=1")
    assert streamed["seconds"]["optimizer"] == pytest.approx(streamed["offloaded_bytes"] / 0.75e9, rel=0.05)
    words = "--world-size=1", "--device=RTX-4080", "model=llama3_1b", "parallel.offload=none"
    assert "No layout fits" in told_once(call("plan", *words, status=2))


def test_bf16_gradients_gain_on_a_slow_network_unless_a_ring_would_share_a_nodes_adapters():
    def exposed(gpus_per_node, dtype):
        keys = [f"parallel.{key}" for key in ("tp=1", "cp=1", "pp=1", "shard=parameters", "shard_size=null")]
        figures = "--network=5", f"--gpus-per-node={gpus_per_node}", f"parallel.reduce_dtype={dtype}"
        return plan(64, "H100", *figures, *LLAMA, *keys)["layouts"][0]["seconds"]["communication"]

    assert exposed(1, "bf16") < 0.8 * exposed(1, "fp32")
    assert exposed(8, "bf16") > exposed(8, "fp32")


def test_a_run_in_stages_takes_as_long_as_its_tokens():
    words = ("train.steps=10000000", "data.stages=[{start:9000001,seq_len:1024}]", "model.vocab_size=256")
    report = plan(1, "h100", *words, "--top", 1)
    (layout,) = report["layouts"]
    assert layout["run_seconds"] == pytest.approx(layout["step_seconds"] * (9e6 / 4 + 1e6))
    shown = call("plan", "--world-size=1", "--device=h100", "--top=1", *words).stdout
    assert duration(layout["run_seconds"]) in shown and f"{report['tokens']:,} tokens in all" in shown


def test_a_stage_of_few_long_sequences_is_not_sized_with_the_batch_of_the_short_ones():
    def memory(*words):
        return Estimate(
            compose_config(["model=llama3_8b", "train.micro_batch=8", *words]), 8, "cuda"
        ).memory()

    stage = "data.stages=[{start:9,seq_len:32768,global_batch:8}]"
    staged = memory("data.seq_len=4096", "train.global_batch=64", stage)
    assert staged == memory("data.seq_len=32768", "train.global_batch=8")


def test_70b_on_4096_ranks_needs_no_torch():
    words = ["plan", "--world-size=4096", "--device=H100", "--json", *LLAMA, "model=llama3_70b"]
    code = f"import sys, pretrain.cli.main as m; sys.exit(m.run({words}) or 'torch' in sys.modules)"
    report = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert report["parameters"] == 70_553_706_496 and report["layouts"]


def test_given_keys_are_kept():
    layouts = plan(16, "A100", *LLAMA, "parallel.tp=4", "train.recompute=full", "--top=0")["layouts"]
    assert all({"parallel.tp=4", "train.recompute=full"} <= set(layout["overrides"]) for layout in layouts)
    assert len({layout["pp"] for layout in layouts}) > 1


def test_a_pipeline_takes_the_schedule_that_waits_least_of_those_that_work():
    def best(*keys):
        fixed = (
            "parallel.tp=2",
            "parallel.cp=1",
            "parallel.pp=4",
            "parallel.interleave=1",
            "train.micro_batch=1",
        )
        return plan(8, "H200", *LLAMA, "train.global_batch=8", *fixed, *keys)["layouts"][0]

    given = [best(f"parallel.pp_schedule={name}") for name in ("1f1b", "zero_bubble", "zbv")]
    assert given[0]["step_seconds"] > given[1]["step_seconds"] > given[2]["step_seconds"]
    assert best() == given[2]
    assert "parallel.pp_schedule=1f1b" in best("train.compile=true")["overrides"]


def test_given_figures_count():
    def best(*figures):
        return plan(16, "custom", "--tflops=300", *figures, *LLAMA, "parallel.cp=1")["layouts"][0]

    roomy = best("--memory=200")
    assert "train.recompute=none" in roomy["overrides"]
    assert best("--memory=16")["memory_bytes"] < 16 * 2**30 < roomy["memory_bytes"]
    slow = best("--memory=200", "--network=0.01")
    assert slow["step_seconds"] > roomy["step_seconds"]


def test_a_sparse_model_has_active_parameters_and_expert_layouts():
    shape = ("model.vocab_size=32000", "model.moe.experts=8", "model.moe.top_k=2")  # Mixtral 8x7B's
    report = plan(64, "H200", *LLAMA, *shape, "parallel.cp=1", "--top=0")
    assert (report["parameters"], report["active_parameters"]) == (46_702_792_704, 12_879_925_248)
    assert {layout["ep"] for layout in report["layouts"]} == {1, 2, 4, 8}
    assert all(bool(layout["traffic_bytes"]["ep"]) == (layout["ep"] > 1) for layout in report["layouts"])


def test_the_table_says_that_it_estimates():
    shown = call("plan", "--world-size=3", "--device=CPU", "+experiment=tiny").stdout
    assert "Estimates, not measurements" in shown and "1: parallel.tp=1" in shown


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["--world-size=1", "--device=H100", "model=llama3_70b"], "Use more ranks"),
        (["--world-size=8", "--device=H1000", *LLAMA], "Did you mean H100?"),
        (["--world-size=0", "--device=H100", *LLAMA], "--world-size 0"),
        (["--world-size=8", "--device=custom", *LLAMA], "--memory"),
        (["--world-size=8", "--device=H100", "--link=nan", *LLAMA], "--link nan"),
        (["--world-size=8", "--device=H100", *LLAMA, "parallel.tp=3"], "parallel.tp=2"),
        (["--world-size=8", "--device=H100"], "model.vocab_size"),
    ],
)
def test_refusals(words, hint):
    assert hint in told_once(call("plan", *words, status=2))
