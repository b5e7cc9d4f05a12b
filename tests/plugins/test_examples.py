"""The plugins in examples/ have no sharding code, and work on every layout."""

import json
import re

import pytest

from tests.support.plugins import EXAMPLES, forget_plugins
from tests.support.runs import SMALL, call, told_once

GATED = (f"plugins={EXAMPLES / 'gated_attention.py'}", "model.attention=gated", "model.options.gate.scale=2")
SHAMPOO = (f"plugins={EXAMPLES / 'shampoo.py'}", "optim=shampoo", "options.shampoo.beta=0.9")
RECURRENT = (f"plugins={EXAMPLES / 'recurrent.py'}", "model.attention=recurrent")
KEYS = {"gated": GATED, "shampoo": SHAMPOO, "experts": (*SHAMPOO, "model.moe.experts=2")}


def test_each_is_under_60_lines():
    assert all(len(path.read_text().splitlines()) < 60 for path in EXAMPLES.glob("*.py"))
    assert len((EXAMPLES / "recurrent.py").read_text().splitlines()) < 30


@pytest.mark.parametrize("keys", [*KEYS.values(), RECURRENT], ids=[*KEYS, "recurrent"])
def test_it_resumes_bit_for_bit_and_reshards(place, keys):
    place.train("whole", *keys)
    place.train("parts", *keys, "train.stop_at=3")
    forget_plugins()
    place.resume("parts", "--trust-plugins")
    call("reshard", "parts", "--to-world-size", 4, "--tp", 2, "--out", "resharded")
    assert place.state("whole") == place.state("parts") == place.state("resharded")


def test_the_other_commands_take_a_plugins_model(place):
    place.train("a", *GATED, "train.stop_at=2")
    refusal = told_once(place.resume("a", "model.options.gate.scale=3", status=2))
    place.resume("a", "model.options.gate.scale=3", re.search(r"'(run.allow_change.*)'", refusal)[1])
    forget_plugins()
    scores = call("eval", "a", GATED[0], f"data.validation={place.text}", "--json")
    assert json.loads(scores.stdout)["loss"] > 0
    call("generate", "a", "--max-new-tokens", 2)
    call("plan", "--world-size", 2, "--device", "H100", *SMALL, *GATED)
    assert "gated" in told_once(call("export", "a", "--out", "out", status=2))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.shard=parameters", "parallel.tp=2", "parallel.pp=2"])
@pytest.mark.parametrize("name", KEYS)
def test_it_passes_verify(place, name, layout):
    call("verify", "--nproc", 2, "+experiment=tiny", *KEYS[name], layout)


@pytest.mark.slow
@pytest.mark.parametrize("name", KEYS)
def test_it_resumes_on_another_layout(place, name):
    place.train("whole", *KEYS[name])
    place.train("parts", *KEYS[name], "--nproc", "2", "parallel.tp=2", "train.stop_at=3")
    place.resume("parts", "--nproc", 2, "parallel.tp=1")
    assert place.column("parts", "loss") == pytest.approx(place.column("whole", "loss"), rel=1e-9)
