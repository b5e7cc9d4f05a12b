"""`plan` counts the teacher."""

import json

import pytest

from pretrain.planner.estimate import Estimate
from tests.support.configs import small_config
from tests.support.distill import taught_by
from tests.support.layouts import layout
from tests.support.memory import measured_steps
from tests.support.ranks import run_ranks
from tests.support.runs import call

STUDENT = {"model.dim": 32, "model.layers": 2, "model.heads": 4, "model.head_dim": 8, "model.ffn_dim": 96}
STUDENT |= {"model.vocab_size": 512, "data.seq_len": 128, "train.global_batch": 8, "train.precision": "fp32"}
TEACHER = {"dim": 256, "layers": 2, "heads": 4, "ffn_dim": 768, "vocab_size": 512}
LAYOUTS = {  # all sharded, or the one step that is measured would hold the run's only gather
    "data": layout(shard="parameters"),
    "tensor": layout(tp=2, shard="parameters"),
    "context": layout(cp=2, shard="parameters"),
    "pipeline": layout(pp=2),
}


@pytest.mark.slow
def test_memory_and_traffic_are_as_measured():
    configs = [small_config(**STUDENT | taught_by(base=TEACHER) | keys) for keys in LAYOUTS.values()]
    by_rank = run_ranks(2, measured_steps, configs)
    for index, (name, config) in enumerate(zip(LAYOUTS, configs, strict=True)):
        estimate = Estimate(config, 2)
        alone = Estimate(config.replace({"train.distill": {}}), 2)
        for pp_rank in range(estimate.mesh.pp):
            peak, sent = by_rank[pp_rank][index]
            assert sum(estimate.memory(pp_rank).values()) == pytest.approx(peak, rel=0.15), name
            assert sum(alone.memory(pp_rank).values()) < 0.6 * peak, name
            for axis, formula in estimate.sent_in_passes(pp_rank).items():
                assert formula == pytest.approx(sent.get(axis, 0), rel=0.05, abs=4096), (name, axis)


def test_the_command_needs_only_a_teachers_config_and_may_split_its_experts(tmp_path):
    mixtral = {"model_type": "mixtral", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    mixtral |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    mixtral |= {"num_local_experts": 8, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(mixtral))
    words = "plan", "--world-size", 8, "--device", "H100", "model=llama3_1b", "data.seq_len=4096"
    words += "train.global_batch=32", "parallel.tp=1", "parallel.cp=1", "parallel.pp=1"
    taught = f"train.distill.teacher={tmp_path}", "parallel.ep=8"
    alone, distilled = (json.loads(call(*words, *keys, "--json").stdout) for keys in ((), taught))
    assert distilled["teacher_parameters"] > 46e9
    assert "and a teacher of 47," in call(*words, *taught).stdout

    alone, distilled = alone["layouts"][0], distilled["layouts"][0]
    assert distilled["memory"]["weights"] > 2 * 46e9 / 8
    assert distilled["traffic_bytes"]["ep"] > 0
    assert 3 < distilled["step_seconds"] / alone["step_seconds"] < 6  # 13B forward, beside 1.2B trained
    assert distilled["mfu"] == pytest.approx(alone["mfu"], rel=0.3)
