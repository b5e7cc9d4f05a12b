"""The decision on a step, which all ranks reach together: update or skip, save, stop or roll back."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pretrain.arch.method import model_at_step
from pretrain.config.changes import changes, covers
from pretrain.config.run import GuardConfig
from pretrain.engine.metrics import HostState, StepResult
from pretrain.run.signals import Signals, Stop
from pretrain.train.callbacks import Callbacks
from pretrain.train.logging.metrics import peak_memory
from pretrain.train.spikes import culprit, worst_rows
from pretrain.train.state import Diverged, Run

WINDOW = 100
_ENOUGH = 10  # losses, to tell their spread
# A change of these keys moves the loss, or its noise, by design. One of the optimizer's should not.
_SET_THE_LOSS = ("model", "train.objective", "train.global_batch", "plugins", "options")


@dataclass(frozen=True)
class StepDecision:
    update: bool
    save: bool
    stop: Stop
    roll_back: str | None  # the reason


def spike_threshold(losses: Sequence[float], config: GuardConfig) -> float:
    """The loss above which a step is a spike, after these."""
    losses = [loss for loss in losses if loss]  # earlier releases stored 0 for a step with no scored token
    if len(losses) < _ENOUGH:
        return 2 * max(losses, default=math.inf)
    median = statistics.median(losses)
    # From successive differences, so that a falling loss does not count as noise.
    deviation = math.sqrt(statistics.fmean((b - a) ** 2 for a, b in itertools.pairwise(losses)) / 2)
    return median + max(config.spike_sigmas * deviation, config.spike_rise * median)


def is_planned_change(run: Run, step: int) -> bool:
    """Whether this step has other data, another objective or another model than the one before it."""
    config = run.config
    starts = [stage.start for stage in config.data.stages]
    if config.model.dropout:
        starts.append(config.model.dropout_start)
    if model_at_step(config.model, step) != model_at_step(config.model, step - 1):
        return True
    if step in starts or step - 1 == config.train.objective.until:
        return True
    before = run.history.segment_at(step - 1)
    now = run.history.segment_at(step)
    if now is before:
        return False
    changed = changes(before.settings, now.settings)
    return now.reads_other_data(before) or any(covers(_SET_THE_LOSS, key) for key in changed)


class Guard:
    """It decides from the step's result alone, which is the same on all ranks, signals and clocks too."""

    def __init__(self, run: Run, signals: Signals) -> None:
        self.run = run
        self.signals = signals
        self.config = run.config.guard
        self.stop = Stop.NO
        self.alarm: str | None = None  # the spike that stopped the run
        self.worst_rows: list[dict[str, Any]] = []  # of the latest spike, on the leader
        self._last_save = time.monotonic()
        self._in_spike = False
        run.engine.metrics.share(run.engine.everyone, self._host_state)

    def _host_state(self) -> HostState:
        run = self.run
        return HostState(
            stop=Stop.REQUESTED if run.is_leader and run.directory.stop_requested() else self.signals.stop,
            save_overdue=0 < run.config.checkpoint.every_minutes * 60 <= time.monotonic() - self._last_save,
            save_failed=bool(run.saver.failure),
            peak_memory=peak_memory(run.world.device),
        )

    def agree(self, step: int, result: StepResult) -> StepDecision:
        saving = self.run.config.checkpoint
        hosts = result.hosts
        self.stop = Stop(hosts.stop)
        if hosts.save_failed:  # a full disk must not go unnoticed until the next save
            self.run.saver.wait()

        action, cause = self._judge(step, result)
        if action == "stop":
            self.stop = Stop.REQUESTED
            self.alarm = cause
        due = bool(hosts.save_overdue) or (saving.every > 0 and step % saving.every == 0)
        # Saves of a run that keeps skipping would only push out the checkpoints from before its trouble.
        due = due and (action == "update" or self._skips_before(step) == 0)
        is_milestone = saving.keep_every > 0 and step % saving.keep_every == 0
        save = (due or is_milestone) and action != "rollback"
        if save:
            self._last_save = time.monotonic()
        return StepDecision(action == "update", save, self.stop, cause if action == "rollback" else None)

    def heeds(self, callbacks: Callbacks) -> bool:
        """Whether a callback stops the run here. That outranks a preemption, which would be requeued."""
        run = self.run
        if run.progress.step < run.total_steps and (reason := callbacks.agreed_stop(run.world.host)):
            self.stop = Stop.REQUESTED
            run.note("stop", run.progress.step, reason)
            return True
        return False

    def _judge(self, step: int, result: StepResult) -> tuple[str, str]:
        loss = result.loss
        grad_norm = result.grad_norm
        run = self.run
        policy = self.config.on_spike
        losses = run.progress.losses
        if is_planned_change(run, step):
            losses.clear()
        finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if step in run.history.skipped_updates:
            return "skip", ""
        if finite and not any(result.source_tokens):  # no token was scored, so there is nothing to judge
            return "update", ""
        was_in_spike = self._in_spike
        self._in_spike = not (finite and loss <= spike_threshold(losses, self.config))
        self.worst_rows = []
        if not finite:
            cause = f"Step {step} has loss {loss:.4g} and gradient norm {grad_norm:.4g}."
        elif self._in_spike:
            usual = statistics.median(losses)
            if not was_in_spike or policy == "rollback":
                self.worst_rows = worst_rows(run, step, usual)
            cause = f"The loss spiked to {loss:.4g} at step {step}, from about {usual:.4g}."
            cause += culprit(self.worst_rows)
            if policy == "warn" and not was_in_spike:
                run.note("spike", step, cause, warn=True, rows=self.worst_rows)
        if finite and (policy == "warn" or not self._in_spike):
            losses[:] = [*losses, loss][-WINDOW:]
            return "update", ""
        if policy == "rollback":
            return "rollback", cause
        if policy != "skip" and not math.isfinite(loss):
            raise Diverged(cause)
        skips = self._skips_before(step)
        if skips >= self.config.max_skips or (skips and not finite and step == run.total_steps):
            raise Diverged(f"{cause} The {skips} updates before it were skipped already.")
        if policy == "stop":
            run.note(
                "spike",
                step,
                f"{cause} Stopping without this update, as guard.on_spike says.",
                warn=True,
                rows=self.worst_rows,
            )
            return "stop", cause
        if not skips:
            run.note(
                "skip", step, f"{cause} Skipping updates until that passes.", warn=True, rows=self.worst_rows
            )
        return "skip", cause

    def _skips_before(self, step: int) -> int:
        skipped = set(self.run.history.skipped_updates)
        return next(count for count in itertools.count() if step - count - 1 not in skipped)
