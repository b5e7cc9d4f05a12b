"""Tells bad hardware from bad data, as Gemini's replay did (arXiv 2312.11805): a suspect step runs again."""

import math
from collections import deque

from pretrain.comm.environment import host_name
from pretrain.data.batch import Batch
from pretrain.engine.metrics import StepResult
from pretrain.engine.trace import Finding
from pretrain.errors import BadHost
from pretrain.train.guard import WINDOW, is_planned_change, spike_threshold
from pretrain.train.state import Run


class Replay:
    """It judges by the step's result, which is the same on all ranks, so an ordinary step asks no one."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.config = run.config.guard
        self._norms: deque[float] = deque(maxlen=WINDOW)

    def forward_backward(self, batch: Batch) -> StepResult:
        result = self.run.engine.forward_backward(batch)
        if self.config.replay:
            if is_planned_change(self.run, batch.step):
                self._norms.clear()
                self.run.progress.losses.clear()
            result = self._again(batch, result) if self._is_suspect(result) else result
            self._norms.extend(filter(math.isfinite, [result.grad_norm]))
        return result

    def _is_suspect(self, result: StepResult) -> bool:
        """A wrong gradient leaves the loss alone, so its norm is watched too."""
        watched = (result.loss, self.run.progress.losses), (result.grad_norm, list(self._norms))
        return not all(
            math.isfinite(value) and value <= spike_threshold(earlier, self.config)
            for value, earlier in watched
        )

    def _again(self, batch: Batch, first: StepResult) -> StepResult:
        run = self.run
        engine = self.run.engine
        run.watchdog.progress(run.progress.step)
        digests = engine.trace.digests.clone()
        engine.shards_changed()  # so that the gathered weights are made anew too
        second = engine.forward_backward(batch)
        findings = run.world.host.gather_json([engine.trace.compare(digests), host_name()])
        seen = f"Step {batch.step} gave {_figures(first)}"
        if not any(finding for finding, _ in findings):
            run.note("replay", batch.step, f"{seen}, and so did its replay: its batch or weights are why.")
            return second
        seen += f", and its replay gave another answer, with {_figures(second)}."
        origins = {rank: host for rank, (finding, host) in enumerate(findings) if finding == Finding.ORIGIN}
        hosts = set(origins.values())
        # If all ranks differ of themselves, the model draws random numbers of its own.
        if len(hosts) == 1 and not 1 < len(origins) == len(findings):
            (host,) = hosts
            ranks = " and ".join(f"rank {rank}" for rank in origins)
            raise BadHost(f"{seen} The difference arose at {ranks} on {host}: check its hardware.", host)
        unknown = "No one host is its origin: suspect the network, or a plugin that does not repeat."
        run.note("replay", batch.step, f"{seen} {unknown} Going on with the replay's.", warn=True)
        return second


def _figures(result: StepResult) -> str:
    return f"loss {result.loss:.4g} and gradient norm {result.grad_norm:.4g}"
