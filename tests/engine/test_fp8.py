import json
from unittest import mock

import pytest
import torch

from pretrain.arch.fp8 import fp8_share, fp8_specs
from pretrain.comm.world import World
from pretrain.compose.arguments import compose_config
from pretrain.engine.engine import Engine
from pretrain.engine.fp8 import check_device
from pretrain.errors import UserError
from pretrain.evaluate.saved import starting_config
from pretrain.kernels import peak
from pretrain.kernels.ops import fp8
from pretrain.planner.estimate import Estimate
from pretrain.verify.compare import verify
from pretrain.verify.shrink import shrink
from tests.engine.test_devices_and_compile import verify_compiled
from tests.engine.test_graphs import replays_exactly
from tests.support.configs import random_batch, slow_but, small_config
from tests.support.layouts import AWKWARD, layout
from tests.support.memory import fake_step
from tests.support.ranks import run_cli, run_ranks

CPU = torch.device("cpu")
FP8 = {"model.dim": 128, "model.heads": 4, "model.kv_heads": 4, "model.head_dim": 32, "model.ffn_dim": 144}
FP8 |= {"model.layers": 2, "model.init_std": 0.05, "train.precision": "fp8", "train.steps": 2}
SPARSE = {"model.moe": {"experts": 2, "every": 2, "ffn_dim": 128, "shared_experts": 1}}
LAYOUTS = {
    "parameters": (2, layout(shard="parameters") | {"train.recompute": "full"}),
    "tp": (2, layout(tp=2, sequence_chunks=2) | {"train.recompute": "selective"}),
    "dp": (3, {"train.kernels": "reference"}),
    "tp-whole-sequences": (4, layout(tp=4, sequence=False) | {"model.kv_heads": 2, "model.head_dim": 64}),
    "cp": (2, layout(cp=2)),
    "pp": (2, layout(pp=2)),
    "ep": (2, layout(ep=2) | SPARSE),
}


def started(**changes):
    engine = Engine(small_config(**FP8 | changes), World(0, 1, CPU))
    engine.initialize()
    return engine, random_batch(engine.config, 1, range(7))


def test_global_shapes_decide_what_is_in_fp8():
    def parts(**changes):
        return {name.split(".", 2)[2] for name in fp8_specs(small_config(**FP8 | changes))}

    attention = {f"attention.{name}" for name in ("query", "key", "value", "output")}
    mlp = {"mlp.gate", "mlp.up", "mlp.down"}
    experts = {f"moe.{kind}.{name}" for kind in ("experts", "shared") for name in ("gate", "up", "down")}
    assert parts() == parts(**layout(tp=4)) == attention | mlp
    assert parts(**SPARSE) == attention | mlp | experts
    assert parts(**{"model.ffn_dim": 136}) == parts(**{"model.ffn_dim": 112}) == attention
    assert parts(**{"model.kv_heads": 2}) == mlp | {"attention.output"}
    assert not parts(**{"model.dim": 120}) and not parts(**{"train.precision": "bf16"})
    matrices, others = 2 * 6 * 128 * (4 * 128 + 3 * 144), 6 * 128 * (301 + 5) + 2 * 12 * 128 * 13
    assert fp8_share(small_config(**FP8)) == pytest.approx(matrices / (matrices + others))


def test_weights_are_cast_once_a_step_and_evaluation_stays_in_bf16():
    (engine, batch), (plain, _) = started(), started(**{"train.precision": "bf16"})
    with mock.patch.object(fp8, "quantize", side_effect=fp8.quantize) as quantize:
        result = engine.forward_backward(batch)
        assert quantize.call_count == 2 * 4 * (1 + 4 * 2)  # layers × linears × (weight + micro-batches × 2)
        assert (engine.score(batch).losses == plain.score(batch).losses).all()
        assert quantize.call_count == 72
    exact = plain.forward_backward(batch)
    assert result.loss != exact.loss and result[:2] == pytest.approx(exact[:2], rel=0.02)
    assert {key for key in result.statistics if "/1/" in key} == {
        f"underflow/1/{role}" for role in ("inputs", "weights", "gradients")
    }
    assert all(0 <= share < 0.01 for share in result.statistics.values())


def compared(world, changes):
    return verify(small_config(**AWKWARD | FP8 | changes), world)


@pytest.mark.parametrize("name", slow_but(LAYOUTS, "tp"))
def test_layouts_agree(name):
    ranks, changes = LAYOUTS[name]
    for precision in "fp8", "bf16":
        comparison = run_ranks(ranks, compared, changes | {"train.precision": precision})[0]
        print(name, precision, {kind: f"{each.size:.1e}" for kind, each in comparison.largest.items()})
        assert comparison.failure is None and comparison.precision == precision


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "changes"), [(1, {}), LAYOUTS["parameters"]])
def test_a_graph_holds_the_casts(ranks, changes):
    assert all(run_ranks(ranks, replays_exactly, FP8 | changes | {"model.layers": 1}))


@pytest.mark.slow
def test_a_block_compiles():
    assert run_ranks(1, verify_compiled, FP8 | {"model.output_bias": True}, "aot_eager") == [(None, 1)]


def _spoil_a_gradient_at_step_3():
    from pretrain.kernels.ops.fp8 import Fp8Linear

    backward, calls = Fp8Linear.input_gradient, []

    def spoilt(linear, grad, *others):
        calls.append(None)
        if len(calls) == 2 * 4 + 1:
            grad = grad.clone()
            grad[0, 0] = torch.inf
        return backward(linear, grad, *others)

    Fp8Linear.input_gradient = spoilt


def test_a_run_resumes_exactly_survives_an_overflow_and_may_switch_to_bf16(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(str(number**3) for number in range(2000)))
    keys = [f"{key}={value}" for key, value in (FP8 | {"model.layers": 1, "train.steps": 5}).items()]
    keys += [f"data.train={tmp_path}/text.txt", f"data.cache={tmp_path}/cache", "data.tokenizer=bytes"]
    keys += ["data.seq_len=16", "train.global_batch=2"]

    def tensors(run):
        return json.loads(run_cli("inspect", tmp_path / run, "--json").stdout)["tensors"]

    whole = run_cli("train", *keys, f"run.dir={tmp_path}/whole", prepare=_spoil_a_gradient_at_step_3)
    assert whole.status == 0 and "Skipping updates" in whole.stderr, whole.stderr
    assert "% of the arithmetic is in fp8" in whole.stderr and "emulated, and is slow" in whole.stderr
    run_cli(
        "train", *keys, f"run.dir={tmp_path}/parts", "train.stop_at=4", prepare=_spoil_a_gradient_at_step_3
    )
    assert (
        "train.precision" in run_cli("train", "--resume", tmp_path / "parts", "train.precision=bf16").stderr
    )
    assert run_cli("train", "--resume", tmp_path / "parts").status == 0
    assert tensors("parts") == tensors("whole")
    switch = "train.precision=bf16", "train.steps=6", "run.allow_change=[train]"
    assert run_cli("train", "--resume", tmp_path / "parts", *switch).status == 0
    assert tensors("parts").keys() == tensors("whole").keys()


def test_a_gpu_without_fp8_is_refused_and_one_with_it_has_a_higher_peak():
    gpu = torch.device("cuda", 0)
    with mock.patch("torch.cuda.get_device_name", return_value="NVIDIA H100 80GB HBM3"):
        assert peak.peak_flops(gpu, torch.bfloat16, 0.5) == pytest.approx(1 / (0.5 / 989e12 + 0.5 / 1978e12))
        with mock.patch("torch.cuda.get_device_capability", return_value=(8, 9)):
            check_device(gpu)
        with (
            mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)),
            pytest.raises(UserError, match="bf16"),
        ):
            check_device(gpu)
    refused = run_cli("plan", "model=llama3_1b", "train.precision=fp8", "--world-size", 8, "--device", "A100")
    assert refused.status == 2 and "train.precision=bf16" in refused.stderr


def test_verify_shrinks_to_a_model_with_the_same_matrices_in_fp8():
    for arguments in "model=llama3_8b parallel.tp=8", "+experiment=tiny model.vocab_size=2048":
        config = compose_config([*arguments.split(), "train.precision=fp8"])
        small = shrink(config, config.parallel.tp)
        assert small.model.dim == 128 and small.model.ffn_dim == 128
        assert fp8_specs(small).keys() == {
            name for name in fp8_specs(config) if name.split(".")[1] in ("0", "1")
        }


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "keys"), [(1, ""), (8, "parallel.shard=parameters"), (8, "parallel.tp=2")])
def test_plan_knows_the_memory(ranks, keys):
    run = "model=llama3_1b data.seq_len=4096 train.global_batch=16 train.micro_batch=2 train.precision=fp8"
    config = compose_config(f"{run} model.layers=6 model.vocab_size=8192 {keys}".split())
    traced, predicted = fake_step(config, ranks)[0], sum(Estimate(config, ranks).memory().values())
    print(f"{keys}: predicted / traced = {predicted / traced:.3f}")
    assert predicted == pytest.approx(traced, rel=0.1)


def test_a_stored_model_is_evaluated_in_bf16_so_on_any_gpu():
    config = small_config(**FP8)
    reader = mock.Mock(config=config, trained_config=config, tokenizer="bytes")
    assert starting_config("run", reader).train.precision == "bf16"
