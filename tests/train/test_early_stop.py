"""A callback that stops the run."""

import os
import signal
from types import SimpleNamespace

import pytest

import pretrain
from pretrain.train.callbacks import Callbacks
from tests.support.plugins import place, write_plugin
from tests.support.ranks import run_cli

__all__ = ["place"]

AT_STEP_3 = """
    import pretrain

    @pretrain.register_callback("enough")
    class Enough(pretrain.Callback):
        def on_step(self, metrics):
            if metrics["step"] == 3:
                self.stop("It is good enough.")
"""


def test_all_ranks_stop_at_that_step_with_a_checkpoint_and_can_resume(place):
    plugin = write_plugin(place.folder / "enough.py", AT_STEP_3)
    result = run_cli(*place.words("a", f"plugins={plugin}"), ranks=2)
    assert result.status == 0, result.stderr
    assert place.column("a", "step") == [1, 2, 3]
    assert place.saved("a") == [3]
    assert place.run("a").recorded_status().state == "stopped"
    (event,) = place.events("a", "stop")
    assert (event["step"], event["message"]) == (3, "The callback enough stops the run. It is good enough.")

    place.resume("a", "--trust-plugins")
    assert place.saved("a") == [3, 8]


def test_a_stop_at_the_start_takes_no_step_and_one_at_the_last_step_is_done(place):
    @pretrain.register_callback("ends")
    class Ends(pretrain.Callback):
        def on_start(self, step):
            if self.config.train.seed:
                self.stop()

        def on_step(self, metrics):
            self.stop()

    place.train("early", "train.seed=1")
    assert (place.saved("early"), place.run("early").recorded_status().state) == ([0], "stopped")
    place.train("late", "train.steps=1", "schedule.warmup=0", "schedule.decay=0")
    assert (place.events("late", "stop"), place.run("late").recorded_status().state) == ([], "done")


def test_it_outranks_a_preemption_which_would_be_requeued(place):
    @pretrain.register_callback("both")
    class Both(pretrain.Callback):
        def on_step(self, metrics):
            if metrics["step"] == 1:
                os.kill(os.getpid(), signal.SIGUSR1)  # which the ranks agree on in step 2
            else:
                self.stop()

    with pytest.raises(pretrain.Failure, match="by a signal"):
        pretrain.fit(pretrain.load_config(*place.words("a")[1:]))
    assert (place.saved("a"), place.run("a").recorded_status().state) == ([2], "stopped")


def test_with_no_callback_a_step_sends_nothing_between_hosts(place, monkeypatch):
    asked = []
    agreed_stop = Callbacks.agreed_stop
    hosts = SimpleNamespace(broadcast_json=lambda value: asked.append(value) or value)
    monkeypatch.setattr(Callbacks, "agreed_stop", lambda self, _: agreed_stop(self, hosts))
    place.train("a")
    assert len(asked) == 1  # before the first step
