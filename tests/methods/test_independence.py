"""The core knows no method: it trains with any one of them taken away, and with all of them."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pretrain
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.optim.optimizer import Optimizer
from pretrain.planner.estimate import Estimate
from pretrain.registry import METHODS
from tests.support.configs import random_batch, small_config

KEYS = {
    "cautious": {"optim.cautious": True},
    "cowclip": {"optim.cowclip": 1.0},
    "elastic": {"model.elastic.depth": 0.5},
    "hold_zeros": {"model.hold_zeros": True},
    "hyperball": {"optim.hyperball": True},
    "mtp": {"model.mtp": True},
    "normuon": {"optim.normuon": True},
    "qk_clip": {"optim.qk_clip": 0.01},
    "residual_scalars": {"model.residual_scalars": True},
    "share_layers": {"model.share_layers": True},
    "smoothing": {"log.smoothing": True},
    "sparse_attention": {"model.sparse_attention": {"block": 3, "top_k": 1}},
    "tape": {"model.tape.entries": 64},
}


def losses(keys):
    engine = Engine(small_config(**keys), World.alone())
    optimizer = Optimizer(engine)
    engine.initialize()
    assert Estimate(engine.config, 1).memory()
    results = []
    for step in 1, 2:
        results.append(engine.forward_backward(random_batch(engine.config, step, range(7))))
        optimizer.step(0.02, results[-1].grad_norm, step)
    assert all(math.isfinite(result.loss) for result in results)
    return [result.loss for result in results]


@pytest.mark.parametrize("name", [None, *sorted(METHODS)])
def test_a_method_trains_alike_without_all_the_others(monkeypatch, name):
    keys = KEYS[name] if name else {}
    expected = losses(keys)
    monkeypatch.setattr(METHODS, "_choices", {name: METHODS[name]} if name else {})
    assert losses(keys) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0, 1])
def test_the_package_trains_with_half_of_the_methods_files_deleted(tmp_path, place, kept):
    shutil.copytree(Path(pretrain.__file__).parent, tmp_path / "copy/pretrain")
    folder = tmp_path / "copy/pretrain/methods"
    methods = sorted(path for path in folder.iterdir() if not path.name.startswith("_"))
    for path in methods[1 - kept :: 2]:
        shutil.move(path, tmp_path)
    keys = {key: value for path in methods[kept::2][:1] for key, value in KEYS[path.stem].items()}
    words = place.words("a", "train.steps=2", *(f"{key}={value}" for key, value in keys.items()))
    script = "import pretrain.cli.main as cli; assert 'copy' in cli.__file__; cli.main()"
    subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path / "copy", check=True)
    assert len(place.column("a", "loss")) == 2
