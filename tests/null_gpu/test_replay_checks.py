"""`doctor` and `verify` replay collectives through torch's NCCL process group, as training does."""

from unittest import mock

import pytest

from pretrain.doctor import replay
from pretrain.verify.compare import verify_graphs
from pretrain.verify.shrink import STEPS, shrink
from tests.null_gpu.counters import counting
from tests.null_gpu.job import load_config, started
from tests.null_gpu.ranks import as_rank


def test_doctor_replays_each_kind_of_collective_beside_an_eager_one():
    with as_rank(1, 4) as world:
        assert replay.can_replay(world)
        with counting() as capturing:
            collectives = replay.CapturedCollectives(mock.Mock(), world, 2**20)
        with counting() as replaying:
            collectives.check_replays()
    assert capturing["communicators"] == 2
    assert capturing["captured collectives"] >= 4
    assert replaying["replays"] == replaying["eager collectives"] == replay.REPLAYS
    assert replaying["live graphs"] == -1


def test_verify_replays_both_graphs_of_a_layout(monkeypatch):
    config = shrink(load_config("+experiment=tiny", "parallel.tp=2"), 4)
    with as_rank(0, 4) as world:
        monkeypatch.setattr(world.host, "all_reduce", lambda *arguments: mock.Mock())  # no other host exists
        with counting() as counts:
            comparison = verify_graphs(config, world)
    assert comparison.replayed and not comparison.failure
    assert counts["captured collectives"] > 0
    assert counts["replays"] == 1 + 2 * (STEPS - 1)  # the update's check, and all steps but the first
    assert counts["live graphs"] == 0


@pytest.mark.parametrize(("mixing", "replays"), [("0", 0), ("1", 2)])
def test_nothing_is_captured_where_nccl_forbids_an_all_reduce_beside_a_graph(monkeypatch, mixing, replays):
    monkeypatch.setenv("NCCL_GRAPH_MIXING_SUPPORT", mixing)
    with started("+experiment=tiny", ranks=2) as job:
        steps = [job.step() for _ in range(3)]
        assert replay.can_replay(job.world) == bool(replays)
    assert steps[2].counts["replays"] == replays
