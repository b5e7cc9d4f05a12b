"""examples/focal_loss.py has no sharding code, and works on every layout."""

import pytest

from pretrain.config.plugins import loaded_keys
from pretrain.verify.compare import verify
from tests.support.configs import small_config
from tests.support.layouts import AWKWARD, layout
from tests.support.plugins import EXAMPLES, forget_plugins
from tests.support.ranks import run_ranks
from tests.support.runs import call

EXAMPLE = EXAMPLES / "focal_loss.py"
FOCAL = (f"plugins={EXAMPLE}", "train.loss=focal", "train.kernels=auto")


def test_it_is_under_30_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 30


def test_it_resumes_bit_for_bit_and_reshards(place):
    place.train("plain", "train.kernels=auto")
    place.train("whole", *FOCAL)
    assert place.column("whole", "loss")[0] == pytest.approx(place.column("plain", "loss")[0], rel=1e-12)
    assert place.state("whole") != place.state("plain")

    place.train("parts", *FOCAL, "train.stop_at=3")
    forget_plugins()
    place.resume("parts", "--trust-plugins")
    call("reshard", "parts", "--to-world-size", 4, "--tp", 2, "--out", "resharded")
    assert place.state("whole") == place.state("parts") == place.state("resharded")


def failures_on_each_axis(world):
    keys = AWKWARD | loaded_keys([str(EXAMPLE)]) | {"train.loss": "focal", "train.steps": 2}
    layouts = [layout(shard="parameters"), layout(tp=2), layout(cp=2), layout(pp=2)]
    return [verify(small_config(**keys | each), world).failure for each in layouts]


@pytest.mark.slow
def test_it_equals_one_process_on_each_axis():
    assert run_ranks(2, failures_on_each_axis)[0] == [None] * 4
