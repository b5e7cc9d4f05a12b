"""A stored plugin runs only with the user's consent, and a changed one is a changed key."""

import subprocess
import sys

import pytest

from pretrain.config.plugins import load_unchanged
from pretrain.errors import UserError
from pretrain.plugins import loading
from pretrain.plugins.locate import locate
from tests.support.plugins import CUBE, forget_plugins, write_plugin
from tests.support.runs import call, told_once

KEYS = ("plugins=cube.py", "model.activation=cube")


@pytest.fixture
def plugin(place):
    """That of the run `a`, which has stopped at step 2."""
    path = write_plugin(place.folder / "cube.py")
    place.train("a", *KEYS, "train.stop_at=2")
    forget_plugins()
    return path


def test_no_command_runs_a_stored_plugin_unasked(place, plugin):
    for command in (
        ["inspect", "a"],
        ["eval", "a"],
        ["generate", "a"],
        ["export", "a", "--out", "out"],
        ["reshard", "a", "--to-world-size", 2],
        ["average", "a", "a", "--out", "out"],
        ["prune", "a", "--out", "out"],
        ["rollback", "a", "--to", 2],
        ["data", "show", "a", "--step", 1],
        ["train", "--resume", "a"],
        ["train", "a/config.yaml"],
        ["submit", "--resume", "a", "--dry-run"],
        place.words("a"),
        place.words("b", "model.init_from=a"),
        place.words("b", "checkpoint.load=a"),
    ):
        assert "--trust-plugins" in told_once(call(*command, status=2)), command
    write_plugin(place.folder / "a" / "inner.yaml", "plugins: [cube.py]")
    saved = place.run("a").config_file.read_text()
    place.run("a").config_file.write_text("defaults: [inner]")
    assert "--trust-plugins" in told_once(call("train", "a/config.yaml", status=2))
    place.run("a").config_file.write_text(saved)
    for command in ("status", "stop", "report"):
        call(command, "a")
    assert not loading.loaded
    place.train("b", "model.init_from=a", "train.stop_at=1", "--trust-plugins")
    assert place.run("b").config().hashed_plugins == place.run("a").config().hashed_plugins


def test_a_missing_plugin_is_no_damage_and_a_moved_one_is_the_same(place, plugin):
    moved = plugin.rename(place.folder / "renamed.py")
    message = told_once(place.resume("a", "--trust-plugins", status=2))
    assert "cube.py, which is missing" in message and "damaged" not in message
    call("inspect", "a", f"plugins={moved}")
    forget_plugins()
    place.resume("a", f"plugins={moved}")
    assert place.saved("a") == [2, 8] and not place.events("a", "change")


def test_an_edited_plugin_is_a_changed_key(place, plugin):
    write_plugin(plugin, CUBE.replace("**3", "**2"))
    with pytest.raises(UserError, match="has changed since this job was launched"):
        load_unchanged(place.run("a").config())
    assert "run.allow_change=[plugins]" in told_once(place.resume("a", "--trust-plugins", status=2))
    place.resume("a", "--trust-plugins", "run.allow_change=[plugins]")
    assert "plugins: " in place.events("a", "change")[0]["message"]


def test_no_command_computes_with_an_edited_plugin_unasked(place, plugin):
    write_plugin(plugin, CUBE.replace("**3", "**2"))
    for command in (["eval", "a", "data.holdout=0.1"], ["generate", "a", "--prompt", "the"]):
        forget_plugins()
        assert "run.allow_change=[plugins]" in told_once(call(*command, "--trust-plugins", status=2))
        call(*command, "--trust-plugins", "run.allow_change=[plugins]")


def test_a_lost_plugin_that_the_model_does_not_need_can_be_dropped(place):
    plugin = write_plugin(place.folder / "idle.py", "")
    place.train("a", "plugins=idle.py", "train.stop_at=2")
    forget_plugins()
    plugin.unlink()
    place.resume("a", "plugins=[]", "run.allow_change=[plugins]")


def test_a_queued_run_is_held_to_its_plugin(place, plugin, monkeypatch):
    monkeypatch.setenv("PATH", "nothing")  # never a real cluster
    queued = place.run("b")
    queued.path.mkdir()
    queued.write_config(place.run("a").config())
    script = call("submit", "--resume", "b", "--trust-plugins", "--dry-run", "slurm.gpus_per_node=0").stdout
    assert script.endswith(f"--resume {queued.path} --trust-plugins\n\n")
    write_plugin(plugin, CUBE.replace("**3", "**2"))
    assert "run.allow_change=[plugins]" in told_once(place.resume("b", "--trust-plugins", status=2))


def test_a_package_is_found_without_running_it_and_counts_every_file(place):
    write_plugin(place.folder / "lab" / "__init__.py", "raise SystemExit")
    write_plugin(place.folder / "lab" / "cube.py")
    before = locate("lab.cube")
    assert before.name == str(place.folder / "lab" / "cube.py")
    write_plugin(place.folder / "lab" / "inner" / "helper.py", "")
    assert locate("lab.cube").hash != before.hash


def test_an_installed_entry_point_needs_no_trust_but_one_in_the_working_directory_does(place, monkeypatch):
    site = place.folder / "site"
    write_plugin(site / "lab_cube.py")
    write_plugin(site / "lab-1.dist-info" / "METADATA", "Name: lab\nVersion: 1\n")
    write_plugin(site / "lab-1.dist-info" / "entry_points.txt", "[pretrain.plugins]\ncubes = lab_cube\n")
    monkeypatch.syspath_prepend(site)
    place.train("a", "plugins=cubes", "model.activation=cube", "train.stop_at=1")
    forget_plugins()
    call("inspect", "a")
    command = [sys.executable, "-m", "pretrain", "inspect", "../a"]
    inside = subprocess.run(command, cwd=site, capture_output=True, text=True)
    assert inside.returncode == 2 and "needs the plugin cubes" in inside.stderr
