"""`model.freeze` and groups by name, through the command line."""

import pytest

from tests.support import plain
from tests.support.configs import small_config
from tests.support.plugins import place, write_plugin
from tests.support.runs import Workplace, call, told_once

FREEZE = "model.freeze=[embedding*,layers.0.attention.*]"
COUNTING = """
    import pretrain

    class Counting(pretrain.UpdateRule):
        def transform(self, matrices, slots, rates):
            for matrix in matrices:
                matrix.mul_(rates.count)

    @pretrain.register_rule("counting")
    class CountingSpec(pretrain.RuleSpec):
        module = Counting
        whole_matrices = True
"""

__all__ = ["place"]


def changed(before, after):
    return {name for name in before if name.startswith("model.") and before[name] != after[name]}


def test_a_frozen_run_resumes_exports_and_thaws(place, tmp_path):
    place.train("whole", FREEZE, "checkpoint.every=4")
    place.train("cut", FREEZE, "train.stop_at=4")
    middle = place.state("cut")
    assert "optimizer.embedding.mean" not in middle and "optimizer.head.mean" in middle
    place.resume("cut")
    assert place.state("cut") == place.state("whole")
    moved = changed(middle, place.state("cut"))
    assert (
        "model.layers.0.mlp.up" in moved and not {"model.embedding", "model.layers.0.attention.key"} & moved
    )
    call("export", tmp_path / "cut", "--out", tmp_path / "exported")

    place.train("branch", f"checkpoint.load={place.checkpoint('whole', 4)}", "model.freeze=[head]")
    moved = changed(middle, place.state("branch"))
    assert "model.embedding" in moved and "model.head" not in moved

    place.train("thawed", FREEZE, "train.stop_at=4")
    assert "run.allow_change" in told_once(place.resume("thawed", "model.freeze=[head]", status=2))
    place.resume("thawed", "model.freeze=[head]", "run.allow_change=[model.freeze]")
    assert place.state("thawed") == place.state("branch")


@pytest.mark.parametrize("rule", ["adamw", "counting"])
def test_a_tensor_that_thaws_counts_its_updates_from_one(place, rule):
    """Its first step is then that of a new optimizer. At the run's count, AdamW's would differ by half."""
    write_plugin(place.folder / "counting.py", COUNTING)
    keys = ("plugins=counting.py", f"optim.name={rule}", "optim.betas=[0.9,0.999]")
    place.train("a", *keys, FREEZE, "train.stop_at=4")
    thawing = (*keys, f"checkpoint.load={place.checkpoint('a', 4)}", "model.freeze=[]")
    place.train("parts", *thawing, "train.stop_at=5")
    place.train("new", *thawing, "train.stop_at=5", "checkpoint.reset=[optimizer]")
    differing = changed(place.state("new"), place.state("parts"))
    assert "model.layers.0.mlp.up" in differing
    assert not {"model.embedding", "model.layers.0.attention.key"} & differing

    place.resume("parts", "--trust-plugins")
    place.train("whole", *thawing)
    assert place.state("parts") == place.state("whole")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.freeze=[layers.1.*]"], "model.freeze has layers.1.*, which matches no tensor"),
        (["model.freeze=[layers.0]"], "as layers.0.* would"),
        (["model.freeze=[*]"], "nothing would be trained"),
        (["model.freeze=[embedding]", "optim.cowclip=1"], "Use optim.cowclip=0"),
        (["optim.groups.mine.match=*.quer"], "optim.groups.mine.match has *.quer"),
        (["optim.groups.embeding.lr_scale=2"], "Did you mean optim.groups.embedding"),
        (["optim.groups.a.match=head", "optim.groups.a.lr_scal=2"], "Did you mean optim.groups.a.lr_scale"),
        (
            ["optim.groups={a:{match:head,weight_decay:0.1},b:{match:h*,weight_decay:0.2}}"],
            "apply to one tensor, head",
        ),
    ],
)
def test_mistakes_are_refused(tmp_path, keys, message):
    assert message in told_once(Workplace(tmp_path).train("run", *keys, status=2))


def test_groups_multiply_their_rates_and_set_the_decay():
    """With no gradient, a step only decays: by 1 - rate × decay. `norm` is a name here, and not the kind."""
    groups = {
        "head": {"lr_scale": 3.0},
        "norm": {"match": ["head", "layers.1.*"], "lr_scale": 0.5},
        "decayed": {"match": "layers.[12].mlp*", "weight_decay": 0.4},
    }
    engine, optimizer = plain.started(small_config(**{"optim.groups": groups}))
    before = plain.tensors(engine)
    optimizer.step(0.5, 0.0, 1)
    after = plain.tensors(engine)
    kept = {"head": 0.925, "layers.1.attention.key": 0.975, "layers.1.mlp.up": 0.9, "layers.2.mlp_norm": 0.8}
    kept |= {"layers.0.mlp.up": 0.95, "layers.1.attention_norm": 1.0}
    plain.assert_close(
        {name: after[name] for name in kept}, {name: kept[name] * before[name] for name in kept}
    )
