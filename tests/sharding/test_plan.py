import random
from collections import Counter

import numpy as np
import pytest

from pretrain.arch.model import parameter_count
from pretrain.compose.arguments import compose_config
from pretrain.data.length import sequences_through, total_steps
from pretrain.errors import UserError
from pretrain.sharding.boxes import Box
from pretrain.sharding.checks import check_layout, working_layouts
from pretrain.sharding.owners import Ownership, plan_owners
from pretrain.sharding.plan import Plan
from tests.support.configs import small_config


def travels(route):
    return any(move.target != route.owner for move in route.scatter)


def random_plans(count):
    generator = random.Random(0)
    for _ in range(count):
        world_size = generator.choice([1, 2, 3, 4, 5, 6, 8, 12, 16])
        config = small_config(
            **{
                "model.layers": generator.randint(1, 7),
                "model.kv_heads": generator.choice([1, 2, 3, 6]),
                "model.tie_embeddings": generator.random() < 0.5,
                "model.qkv_bias": True,
                "optim.split_heads": generator.random() < 0.3,
                "model.moe.experts": generator.choice([0, 4, 6]),
                "parallel.interleave": generator.choice([1, 2]),
                "parallel.shard_size": generator.choice([None, 1, 2, 4]),
            }
        )
        yield Plan(generator.choice(list(working_layouts(config, world_size))), world_size)


def test_primary_boxes_cover_every_element_once_and_lie_within_what_their_rank_computes_with():
    for plan in random_plans(80):
        covered = {name: np.zeros(spec.shape, int) for name, spec in plan.specs.items()}
        seen = set()
        for rank in range(plan.mesh.size):
            for name, box, primary in plan.state(rank):
                covered[name][box.within(Box.whole(covered[name].shape))] += primary
                assert plan.compute_box(plan.specs[name], rank).intersect(box) == box
                seen.add((name, rank, box, primary))
        assert all((counts == 1).all() for counts in covered.values())
        assert seen == {(name, *holder) for name in plan.specs for holder in plan.holders(name)}


def test_every_matrix_has_one_owner_who_receives_all_of_it():
    for plan in random_plans(40):
        trips = [trip for pp_rank in range(plan.mesh.pp) for trip in plan_owners(plan, pp_rank)]
        sizes = Counter()
        for trip in trips:
            assert sum(move.box.size for move in trip.gather) == trip.matrix.box.size
            assert (
                {move.target for move in trip.gather}
                == {move.source for move in trip.scatter}
                == {trip.owner}
            )
            sizes[trip.matrix.name] += trip.matrix.box.size
        assert sizes == {name: spec.size for name, spec in plan.specs.items() if spec.kind == "matrix"}


def test_each_rank_alone_finds_just_its_own_part_of_all_routes(monkeypatch):
    monkeypatch.setattr("pretrain.sharding.owners.ROUND_ELEMENTS", 500)
    for plan in random_plans(25):
        for pp_rank, ranks in enumerate(plan.mesh.grouped_by(lambda place: place.pp)):
            ownership, wanted = Ownership(plan, pp_rank), {rank: [] for rank in ranks}
            for matrix, owner, number in ownership.matrices():
                route = ownership.route(matrix, owner)
                assert travels(route) == (number is not None)
                parts = [(each, each.box.intersect(matrix.box)) for each in plan.holders(matrix.name)]
                primaries = {(each.rank, box) for each, box in parts if box and each.primary}
                assert {(move.target, move.box) for move in route.scatter} == primaries
                assert {(move.source, move.box) for move in route.gather} <= {(h.rank, b) for h, b in parts}
                for way, moves in enumerate([route.gather, route.scatter] if travels(route) else []):
                    for move in moves:
                        for rank in {move.source, move.target}:
                            wanted[rank].append((number, way, move))
            for rank in ranks:
                found = [
                    (number, way, move)
                    for number, own in enumerate(ownership.rounds(rank))
                    for way, moves in enumerate([own.gather, own.scatter])
                    for move in moves
                ]
                assert sorted(found) == sorted(wanted[rank])


def test_replicas_share_the_saving():
    plan = Plan(compose_config(["model=llama3_8b", "parallel.shard_size=8"]), 64)
    saved = [sum(box.size for _, box, primary in plan.state(rank) if primary) for rank in range(64)]
    assert sum(saved) == parameter_count(plan.config.model) and max(saved) < 1.2 * sum(saved) / 64


@pytest.mark.parametrize(
    ("preset", "world_size", "layout", "moves"),
    [
        ("small", 2, [], False),
        ("small", 5, [], True),
        ("llama3_8b", 32, [], True),
        ("llama3_8b", 16, ["parallel.tp=4", "parallel.cp=2"], True),
    ],
)
def test_state_and_newton_schulz_work_are_spread_over_all_ranks(preset, world_size, layout, moves):
    plan = Plan(compose_config([f"model={preset}", "model.vocab_size=8192", *layout]), world_size)
    held = [sum(box.size for _, box, _ in plan.state(rank)) for rank in range(world_size)]
    assert max(held) < 1.02 * parameter_count(plan.config.model) / world_size
    trips, work = plan_owners(plan, 0), Counter()
    for trip in trips:
        work[trip.owner] += trip.matrix.cost
    assert max(work.values()) < 1.15 * work.total() / world_size
    assert any(travels(trip) for trip in trips) == moves


@pytest.mark.parametrize(
    ("preset", "count"),
    [("smollm2_135m", 134_515_008), ("llama3_8b", 8_030_261_248), ("llama3_70b", 70_553_706_496)],
)
def test_presets_have_the_published_parameter_counts(preset, count):
    assert parameter_count(compose_config([f"model={preset}"]).model) == count


@pytest.mark.parametrize(
    ("changes", "world_size", "cause", "remedy"),
    [
        ({"parallel.tp": 4}, 4, "does not divide model.heads=6", "parallel.tp=2"),
        ({"parallel.tp": 2}, 3, "a multiple of 2 ranks", "parallel.tp=3"),
        ({"parallel.pp": 4}, 4, "more stages than model.layers=3", "parallel.pp=2"),
        ({"parallel.cp": 8}, 8, "data.seq_len=13", "parallel.cp=4"),
        ({"parallel.shard_size": 3}, 4, "does not divide the 4", "parallel.shard_size=1"),
        ({"parallel.ep": 2}, 2, "model.moe.experts is 0", "parallel.ep=1"),
        ({"parallel.ep": 3, "model.moe.experts": 8}, 4, "must divide both", "parallel.ep=4"),
    ],
)
def test_an_impossible_layout_names_its_cause_and_one_that_works(changes, world_size, cause, remedy):
    with pytest.raises(UserError) as refusal:
        check_layout(small_config(**changes), world_size)
    first, *suggestions = str(refusal.value).splitlines()
    assert cause in first
    assert suggestions[0].strip() == remedy
    for line in suggestions:
        check_layout(compose_config(line.split(), base=small_config(**changes)), world_size)


def test_a_budget_of_tokens_becomes_the_fewest_steps_that_reach_it():
    staged = {"train.steps": None, "data.stages": [{"start": 4, "global_batch": 20}]}
    config = small_config(**staged, **{"train.tokens": 13 * (3 * 7 + 2 * 20) + 1})
    assert total_steps(config) == 6
    assert sequences_through(config, 6) == 3 * 7 + 3 * 20
    config = small_config(**{"train.steps": None, "train.tokens_per_parameter": 2.0})
    assert total_steps(config) == -(-2 * parameter_count(config.model) // (7 * 13))
