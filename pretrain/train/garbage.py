"""When Python's garbage collector runs during training.

Left to itself it would pause a different rank at every step, and all the others would wait for that one.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

COLLECT_EVERY = 10  # steps
WARMUP_STEPS = 2  # these compile the kernels and capture the graphs
MAX_SURVIVORS = 20_000  # objects; a collection walks this many in a few milliseconds


@contextmanager
def scheduled_collection() -> Iterator[Callable[[int], None]]:
    """Turns automatic collection off. Call the result after each step, with the step's number."""
    steps_run = count(1)

    def after_step(step: int) -> None:
        if next(steps_run) == WARMUP_STEPS or step % COLLECT_EVERY == 0:
            _collect()

    gc.freeze()
    gc.disable()
    try:
        yield after_step
    finally:
        gc.unfreeze()
        gc.enable()


def _collect() -> None:
    gc.collect()
    # torch.compile leaves a great many objects that live for good, at the start and after each recompilation.
    # Frozen objects are never walked again.
    if len(gc.get_objects()) > MAX_SURVIVORS:
        gc.freeze()
