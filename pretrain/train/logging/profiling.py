"""Traces of the steps that `profile.steps` names, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pretrain.console import log
from pretrain.train.state import Run


@contextmanager
def profiled(run: Run, step: int) -> Iterator[None]:
    wanted = run.config.profile
    rank = run.world.rank
    if step not in wanted.steps:
        yield
        return
    with run.watchdog.patient(), run.engine.graphs.paused():  # a replay would show no op's name
        if rank not in wanted.ranks:
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        trace = run.directory.path / "profiles" / f"step-{step:08d}-rank-{rank:05d}.json"
        with run.directory.writing():
            trace.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(trace))
        log.info("Wrote the trace %s.", trace)
