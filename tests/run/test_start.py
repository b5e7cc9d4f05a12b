"""Preflight checks the very start that the ranks carry out."""

from pretrain.config import Config
from pretrain.run.start import Start, decide_start
from tests.support.runs import call


def test_own_checkpoints_outrank_a_branch_which_overrides_init_from(tmp_path):
    config = Config().replace({"run.dir": str(tmp_path)})
    assert decide_start(config, None) == Start("fresh")
    config = config.replace({"model.init_from": "model"})
    assert decide_start(config, None) == Start("init_from", "model")
    config = config.replace({"checkpoint.load": "parent"})
    assert decide_start(config, None) == Start("branch", "parent")
    (tmp_path / "checkpoints" / "step-00000001").mkdir(parents=True)
    assert decide_start(config, None) == Start("resume", str(tmp_path))


def test_a_branch_that_starts_over_keeps_its_checkpoint_unless_its_config_changes(place):
    place.train("parent", "train.steps=100", "train.stop_at=4")
    load = f"checkpoint.load={place.run('parent').path}"
    place.train("branch", load)
    state = place.state("branch")
    place.resume("parent", "train.stop_at=9")  # beyond the branch's last step
    call("rollback", place.run("branch").path, "--to", 4)
    place.resume("branch")
    assert place.state("branch") == state

    call("rollback", place.run("branch").path, "--to", 4)
    place.train("branch", load, "train.steps=10")
    assert place.column("branch", "step") == [10]
