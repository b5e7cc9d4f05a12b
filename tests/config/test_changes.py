import pytest

from pretrain.config import Config
from pretrain.config.changes import FREE_KEYS, changes, covers, describe
from pretrain.config.roles import Role, keys_with


def test_a_role_on_a_group_covers_its_keys_and_a_lasting_key_is_free():
    assert covers(FREE_KEYS, "parallel.tp") and not covers(FREE_KEYS, "train.seed")
    assert all(covers(FREE_KEYS, key) for key in keys_with(Role.LASTING, Config))


@pytest.mark.parametrize(
    "free",
    [
        {"parallel.tp": 2},
        {"train.micro_batch": 1},
        {"data.validation": "x"},
        {"model.kv_heads": 4},
        {"model.head_dim": 32},
    ],
)
def test_what_leaves_the_result_alone_is_no_change(free):
    assert changes(Config(), Config().replace(free)) == {}


def test_a_step_is_not_a_fraction():
    step, whole = (Config().replace({"schedule.warmup": value}) for value in (1, 1.0))
    assert describe(changes(step, whole)) == ["schedule.warmup: 1 -> 1.0"]


def test_validation_data_that_frees_the_holdout_changes_the_training_data():
    held = Config().replace({"data.holdout": 5})
    assert changes(held, held.replace({"data.validation": "x"})) == {"data.holdout": (5, None)}
