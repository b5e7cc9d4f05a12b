"""Evaluation between steps, as entries for a step's line of metrics."""

import time
from typing import Any

from pretrain.evaluate.loss import NonFiniteLoss, evaluate
from pretrain.evaluate.tasks import score_tasks
from pretrain.train.state import Diverged, Run


def _validation_loss(run: Run, step: int) -> dict[str, Any]:
    from_start = run.config.data.has_old_rules  # its curve must go on over the same tokens
    try:
        return evaluate(run.engine, run.corpus, run.tokenizer, run.config, from_start=from_start)
    except NonFiniteLoss as error:
        if run.config.guard.on_spike == "rollback" and 0 < step < run.total_steps:
            return {}  # the next step meets the same weights, and rolls back
        raise Diverged(f"Validation failed after step {step}. {error}") from None


def validate(run: Run, step: int) -> dict[str, float]:
    settings = run.config.eval
    if not settings.every or (step % settings.every and step != run.total_steps):
        return {}
    entries = {}
    began = time.perf_counter()
    with run.watchdog.patient():
        if scores := _validation_loss(run, step):
            entries = {"val_loss": scores["loss"], "val_bits_per_byte": scores["bits_per_byte"]}
            if len(scores["sources"]) > 1:
                entries |= {f"val_loss/{name}": part["loss"] for name, part in scores["sources"].items()}
        if settings.tasks:
            report = score_tasks(run.engine, run.tokenizer, run.saver.inherited)
            entries |= {f"task/{name}": score for name, score in report.pop("tasks").items()}
            for kind, by_name in report.items():
                entries |= {f"{kind}/{name}": value for name, value in by_name.items()}
    return entries and entries | {"eval_seconds": round(time.perf_counter() - began, 3)}
