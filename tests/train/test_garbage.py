"""Garbage is collected on all ranks at the same steps, and a collection never walks what lives for good."""

import gc
import weakref

from pretrain.engine.engine import Engine
from pretrain.train.garbage import MAX_SURVIVORS, scheduled_collection


class Cycle:
    def __init__(self):
        self.itself = self


def test_what_compilation_leaves_behind_is_not_walked_again():
    compiled, walked = [], {}
    with scheduled_collection() as after_step:
        for step in range(104, 131):  # a resumed run
            if step in (104, 105, 115):  # the warm-up, and a later stage
                compiled += [[] for _ in range(2 * MAX_SURVIVORS)]
            walked[step] = len(gc.get_objects())
            after_step(step)
    assert walked[110] < MAX_SURVIVORS < walked[120]
    assert walked[130] < MAX_SURVIVORS


def test_a_run_freezes_what_its_first_steps_leave_behind(place, monkeypatch):
    forward_backward = Engine.forward_backward
    compiled, walked = [], {}

    def compiling(engine, batch):
        if batch.step <= 2:
            compiled.extend([] for _ in range(MAX_SURVIVORS))
        walked[batch.step] = len(gc.get_objects())
        return forward_backward(engine, batch)

    monkeypatch.setattr(Engine, "forward_backward", compiling)
    place.train("a")
    assert walked[8] < MAX_SURVIVORS < walked[2]


def test_cycles_are_freed_every_tenth_step_even_if_they_survived_a_collection():
    with scheduled_collection() as after_step:
        assert not gc.isenabled()
        cycle = Cycle()
        reference = weakref.ref(cycle)
        for step in range(1, 20):
            after_step(step)
            if step == 10:
                del cycle
        assert reference() is not None
        after_step(20)
        assert reference() is None
    assert gc.isenabled()
