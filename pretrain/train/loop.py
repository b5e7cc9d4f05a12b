"""The training loop. It is the same on one process and on any layout."""

from pretrain.optim.peak import momentum_at
from pretrain.optim.schedules import learning_rate
from pretrain.train.callbacks import Callbacks
from pretrain.train.guard import Guard
from pretrain.train.logging.metrics import Metrics
from pretrain.train.logging.profiling import profiled
from pretrain.train.replay import Replay
from pretrain.train.state import Run
from pretrain.train.validation import validate


def train(run: Run, guard: Guard, metrics: Metrics, callbacks: Callbacks) -> None:
    """Up to the run's last step, or until the ranks agree to stop. The caller saves the final state."""
    config = run.config
    replay = Replay(run)
    optimizer = run.optimizer
    run.engine.prefetch_from(run.peek_batch)
    if guard.heeds(callbacks):
        return
    for step in run.remaining_steps():
        if step == 1:
            metrics.record_initial(validate(run, 0))
        lr = learning_rate(config, step, run.total_steps, run.total_tokens)
        count = run.progress.updates + 1
        momentum = momentum_at(config, count, lr, step, run.total_steps, run.total_tokens)
        with profiled(run, step), metrics.timing(step):
            result = replay.forward_backward(run.batch(step))
            decision = guard.agree(step, result)
            rms = {}
            if decision.update:
                missed = run.progress.missed_updates
                rms = optimizer.step(lr, result.grad_norm, count, metrics.wants_rms(step), momentum, missed)
        if decision.roll_back:
            run.roll_back(step, decision.roll_back, rows=guard.worst_rows)
        else:
            run.advance(step, decision.update)
            metrics.record(step, lr, result, rms | validate(run, step), callbacks)
        if decision.save:
            with metrics.saving():
                run.save()
            callbacks.saving(step)
        if guard.heeds(callbacks) or decision.stop:
            break
