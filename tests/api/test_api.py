import gc
import logging
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import pretrain
from pretrain.launcher import training
from tests.support.plugins import forget_plugins, write_plugin
from tests.support.runs import call


def config_of(place, name, *overrides):
    return pretrain.load_config(*place.words(name, *overrides)[1:])


def process_state():
    log = logging.getLogger("pretrain")
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return handlers, list(log.handlers), log.level, log.propagate, gc.isenabled()


def test_fit_trains_as_the_command_does_and_leaves_the_process_as_it_was(place, monkeypatch):
    place.train("command")
    monkeypatch.setattr(logging.getLogger("pretrain"), "handlers", [])
    gc.disable()
    try:
        before, result = process_state(), pretrain.fit(config_of(place, "a"))
        assert process_state() == before
    finally:
        gc.enable()
    assert [line["loss"] for line in result.metrics] == place.column("command", "loss")
    assert result.status.state == "done" and result.checkpoint == place.checkpoint("a", 8)
    assert result.versions[0]["torch"] == torch.__version__
    model = pretrain.load_model(result.checkpoint)
    assert model(torch.zeros(2, 5, dtype=torch.long)).dtype == torch.float64
    assert dict(model.named_parameters()).keys() == {key for key in place.state("a") if key[:6] == "model."}
    assert next(pretrain.load_model(result.path, "train.precision=bf16").parameters()).dtype == torch.bfloat16
    code = (
        "import pretrain, sys; pretrain.read_run('a'); pretrain.__version__; sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_fit_works_in_a_thread_and_raises_with_the_reason(place, nproc):
    with ThreadPoolExecutor(1) as thread:
        assert len(thread.submit(pretrain.fit, config_of(place, "a"), nproc).result().metrics) == 8
        with pytest.raises(pretrain.Failure, match="diverged"):
            thread.submit(pretrain.fit, config_of(place, "b", "optim.lr=1e200"), nproc).result()


def test_a_notebooks_choice_is_recorded_and_never_sent_to_other_processes(place):
    pretrain.register_activation("cube")(lambda gate, up: gate**3 * up)
    config = config_of(place, "a", "model.activation=cube")
    with pytest.raises(pretrain.UserError, match=r"cube is an activation from .* plugins=FILE\.py"):
        pretrain.fit(config, nproc=2)
    assert "cube" in pretrain.fit(config).versions[0]["unlisted"][0]


def test_stored_plugins_need_trust_in_python_too(place):
    write_plugin(place.folder / "cube.py")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
        subprocess.run(git, check=True, capture_output=True)
    place.text.write_text(place.text.read_text() * 2)
    result = pretrain.fit(config_of(place, "a", "plugins=cube.py", "model.activation=cube"))
    assert {each["path"]: each["dirty"] for each in result.versions[0]["git"]}[str(place.folder)] is True
    forget_plugins()
    for use in (lambda: pretrain.load_model("a"), lambda: pretrain.fit(pretrain.read_run("a").config)):
        with pytest.raises(pretrain.UserError, match="trust_plugins=True"):
            use()
    pretrain.load_model("a", trust_plugins=True)


@pytest.mark.slow
def test_the_manuals_snippets_run(place):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    session, *plugins = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(session, {})
    write_plugin(place.folder / "mine.py", "\n".join(plugins))
    (place.folder / "text.lines").write_text(place.text.read_text())
    keys = ("plugins=mine.py", "model.attention=[mean,gqa]", "model.layers=2", "data.train=text.lines")
    place.train("a", *keys)
    assert all(place.column("a", "perplexity"))


@pytest.mark.slow
def test_the_plugins_of_a_released_manual_work_unedited(place):
    write_plugin(
        place.folder / "mine.py", (Path(__file__).parents[1] / "samples/plugins/c038ff1.txt").read_text()
    )
    (place.folder / "text.lines").write_text(place.text.read_text())
    keys = ["plugins=mine.py", "model.activation=cube", "model.feed_forward=scaled", "model.block=parallel"]
    keys += ["optim=sign", "schedule=power", "options.power.exponent=3"]
    call("verify", "--nproc", 2, "+experiment=tiny", "parallel.tp=2", *keys)
    place.train("a", *keys, "data.train=text.lines")
    assert all(place.column("a", "perplexity"))


def test_an_edited_plugin_trains_as_in_a_new_process(place, monkeypatch):
    """What it patched before may not stack, and a plugin that imports it must see the edit."""
    helper, user = place.folder / "helper.py", place.folder / "user.py"
    write_plugin(user, "import pretrain, helper\npretrain.register_activation('mine')(helper.product)")
    launches = []
    monkeypatch.setattr(training, "run_job", lambda *given: launches.append(given[2]))
    monkeypatch.setattr("pretrain.api.training.read_run", lambda path: None)
    for factor in 2, 3:
        write_plugin(helper, f"def product(gate, up):\n    return {factor} * gate * up")
        pretrain.fit(config_of(place, "a", "plugins=[helper.py,user.py]", "model.activation=mine"))
        assert sys.modules["user"].helper.product(1, 1) == factor
    assert launches == [False, True]
