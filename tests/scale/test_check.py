"""`pretrain scale check`"""

import json
from xml.etree import ElementTree

import pytest

from tests.support.configs import slow_but
from tests.support.plugins import EXAMPLES, write_plugin
from tests.support.plugins import place as place
from tests.support.runs import call, told_once

MODEL = "model.dim=32 model.layers=1 model.heads=2 model.kv_heads=1 model.ffn_dim=64 model.vocab_size=64"
CASES = {
    "muon": "",
    "adamw": "optim=adamw",
    "split-heads": "optim.split_heads=true",
    "tied-experts": "model.tie_embeddings=true model.scale_embedding=true model.moe.experts=4",
    "shampoo": f"plugins={EXAMPLES / 'shampoo.py'} optim=shampoo",
    "latent": "model.attention=mla model.kv_heads=2 model.rope_dim=8 model.mla.kv_rank=16",
    "plugins": f"plugins={EXAMPLES / 'gated_attention.py'} model.attention=gated",
}
GROWING = """
    import pretrain

    @pretrain.register_activation("summed")
    def summed(up):
        return up.relu() * up.shape[-1] ** 0.5
"""


def checked(words, status, sizes="--widths 32,64,128"):
    keys = {word.partition("=")[0]: word for word in f"{MODEL} {words}".split()}
    result = call(
        "scale", "check", *sizes.split(), "--steps", 4, "--seeds", 2, "--json", *keys.values(), status=status
    )
    found = json.loads(result.stdout)
    assert found["passed"] == (status == 0)
    return found, result


@pytest.mark.parametrize("name", slow_but(CASES, "muon", "adamw"))
def test_it_passes_with_transfer_and_fails_without(place, name):
    found, _ = checked(f"{CASES[name]} model.base_dim=32", 0)
    assert {"embedding", "attention_change", "feed_forward_change", "logits_change"} < set(found["slopes"])
    found, result = checked(CASES[name], 1)
    assert found["slopes"]["logits_change"] > 0.5 and "model.base_dim=32" in told_once(result)
    texts = "".join(ElementTree.parse("scale-check.svg").getroot().itertext())
    assert f"logits_change: slope {found['slopes']['logits_change']:+.2f}, failed" in texts


def test_it_finds_a_plugin_that_grows_with_the_width(place):
    plugin = write_plugin(place.folder / "summed.py", GROWING)
    found, _ = checked(f"plugins={plugin} model.activation=summed model.base_dim=32", 1)
    assert "feed_forward" in found["failed"] and "embedding" not in found["failed"]


def test_it_checks_depth_too(place):
    checked("model.base_layers=2", 0, "--depths 2,8")
    assert "stream_change" in checked("", 1, "--depths 2,8")[0]["failed"]


def test_a_run_that_diverges_fails(place):
    found, result = checked("optim.lr=1e30 model.base_dim=32", 1, "--widths 16,32")
    assert None in found["slopes"].values() and "diverged" in told_once(result)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--widths 64", "--widths 64 must list"),
        ("--widths 64,x", "--widths 64,x"),
        ("--widths 64,96", "twofold"),
        ("--depths 0,4", "--depths 0,4"),
        ("--widths 64,130", "multiples of 32"),
        ("--widths 64,65536", "smaller --widths"),
        ("--steps 0", "--steps 0"),
        ("optim.lr=0", "optim.lr=0"),
        ("--plot missing/plot.svg", "--plot"),
    ],
)
def test_a_mistake_is_named(place, words, named):
    assert named in told_once(call("scale", "check", *words.split(), status=2))
