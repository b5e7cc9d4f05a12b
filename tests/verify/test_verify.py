import itertools
import json
import random
import time

import pytest

from pretrain.arch.model import parameter_count
from pretrain.compose.arguments import compose_config
from pretrain.sharding.checks import check_layout, working_layouts
from pretrain.verify.shrink import shrink
from tests.support import replay
from tests.support.ranks import run_cli

WORDS = ["verify", "+experiment=tiny", "train.global_batch=3", "train.micro_batch=1", "--json"]


def skip_a_reduction():
    from pretrain.parallel import tensor

    tensor._Sum.backward = staticmethod(lambda ctx, grad: (grad, None))


def skip_a_reduction_in_forward():
    from pretrain.parallel.tensor import TensorParallel

    TensorParallel.reduce_scatter_seq = lambda self, partial: partial


def orthogonalise_each_shard():
    from pretrain.optim.owners import Owners

    def run(self, rates):
        for name, boxes in self._held._boxes.items():
            for _, data in boxes:
                if name.startswith("layers.") and data.dim() == 2:
                    self._rule.transform([data], [{}], rates)

    Owners.run = run


def skip_a_wait():
    from pretrain.engine.bucket import Bucket

    Bucket.wait_for_weights = lambda bucket, for_backward=False: bucket.start_gather()


def test_a_sound_layout_passes_in_fp64_in_its_own_precision_and_replayed():
    zero_gradient = ["model.qkv_bias=true", "model.nope_every=2", "optim.eps=1e-15"]  # of a key bias
    result = run_cli(
        *WORDS, *zero_gradient, "parallel.tp=2", "train.precision=bf16", ranks=2, prepare=replay.install
    )
    report = json.loads(result.stdout)
    assert (result.status, report["passed"]) == (0, True)
    assert max(report["differences"]["fp64"].values()) < 1e-8 < report["differences"]["bf16"]["gradient"]
    assert report["differences"]["bf16 replayed"] == report["differences"]["bf16"]


@pytest.mark.parametrize(
    ("fault", "words", "told"),
    [
        (
            skip_a_reduction,
            ["parallel.tp=2", "parallel.sequence=false"],
            "the gradient of layers.1.mlp.down differs",
        ),
        (
            skip_a_reduction_in_forward,
            ["parallel.tp=2", "parallel.sequence=false"],
            "; at step 1, the gradient of head differs",  # after the loss
        ),
        (orthogonalise_each_shard, ["parallel.tp=2"], "the update of layers.0.attention.query differs"),
        (skip_a_wait, [], "all_gather of the shard group was never waited for"),
    ],
)
def test_a_planted_fault_is_named(fault, words, told):
    result = run_cli(*WORDS, *words, ranks=2, prepare=fault)
    assert result.status == 1
    assert result.stderr.count(told) == 1
    assert json.loads(result.stdout)["passed"] is False


def plant_in_replays(fault):
    """`fault(replay, count)` takes the place of each graph's replays, which are counted from 1."""
    replay.install()
    capture = replay.Recorder.capture

    def faulty_capture(recorder, work):
        sound = capture(recorder, work)
        counts = itertools.count(1)
        return lambda: fault(sound, next(counts))

    replay.Recorder.capture = faulty_capture


def replays_do_nothing():
    plant_in_replays(lambda sound, count: None)


def replays_stop_after_their_check():
    plant_in_replays(lambda sound, count: sound() if count == 1 else None)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (replays_do_nothing, "forward and backward cannot be replayed: its first replay differed"),
        (replays_stop_after_their_check, "at step 3, the loss differs"),
    ],
)
def test_a_wrong_replay_fails_and_eager_steps_are_the_way_out(fault, told):
    words = [*WORDS, "train.precision=fp64"]
    result = run_cli(*words, prepare=fault)
    assert result.status == 1
    assert f"Eager steps are right, but with CUDA graphs {told}" in result.stderr
    assert "train.graph=false" in result.stderr
    assert run_cli(*words, "train.graph=false", prepare=fault).status == 0


def replays_hang():
    plant_in_replays(lambda sound, count: time.sleep(1000))


@pytest.mark.slow
def test_a_replay_that_hangs_ends_the_command():
    result = run_cli(*WORDS, "train.precision=fp64", "guard.timeout=2", prepare=replays_hang)
    assert result.status == 1
    assert "with CUDA graphs a step did not end within 2 s" in result.stderr


def test_shrinking_keeps_the_remainders_and_the_layout():
    generator = random.Random(0)
    words = ["model=llama3_70b", "model.layers=79", "model.vocab_size=128257", "model.moe.experts=24"]
    words += ["data.seq_len=8191", "train.global_batch=509", "train.micro_batch=3", "parallel.interleave=2"]
    for config in generator.sample(list(working_layouts(compose_config(words), 48)), 30):
        small, parallel = shrink(config, 48), config.parallel
        check_layout(small, 48)
        data_ranks = 48 // (parallel.tp * parallel.cp * parallel.pp)
        assert (small.model.heads, small.model.kv_heads, small.parallel) == (64, 8, parallel)
        assert small.model.layers % parallel.pp == 79 % parallel.pp
        assert small.model.vocab_size % parallel.tp == 128257 % parallel.tp
        assert small.data.seq_len % (2 * parallel.cp) == 8191 % (2 * parallel.cp) or parallel.cp == 1
        assert small.train.global_batch % data_ranks == 509 % data_ranks
        assert parameter_count(small.model) < 2e7
