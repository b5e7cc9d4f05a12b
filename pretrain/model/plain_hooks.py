"""`pretrain.add_loss` and `pretrain.add_statistic`, which a plain module calls in its `forward`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

import torch
from torch import Tensor

from pretrain.arch.layer import Statistic, means
from pretrain.kernels.precision import upcast
from pretrain.plugins.blame import mistake_at_call

Reduce = Literal["mean", "max"]
STATISTICS = {
    "mean": Statistic(2, means("mean")),
    "max": Statistic(1, lambda values: {"max": values[0]}, "max"),
}


class Reports:
    """What one call of a module has reported. Each value is over the micro-batch's rows."""

    def __init__(self) -> None:
        self.loss: Tensor | None = None
        self.values: dict[str, list[Tensor]] = {}  # one for each call of `add_statistic`
        self.reduce: dict[str, Reduce] = {}

    def statistics(self, rows: Tensor) -> dict[str, Tensor]:
        """As `STATISTICS` lays them out. `rows` counts those that are no padding."""
        values = self.values if self.loss is None else self.values | {"aux_loss": [self.loss.detach()]}
        statistics = {}
        for name, calls in values.items():
            stacked = torch.stack(calls).double()
            if self.reduce.get(name) == "max":
                statistics[name] = (stacked.max() * (rows > 0)).view(1)
            else:
                statistics[name] = torch.stack([stacked.mean() * rows, rows.double()])
        return statistics


_reports: ContextVar[Reports | str | None] = ContextVar("reports", default=None)


@contextmanager
def reporting_to(reports: Reports | str | None) -> Iterator[None]:
    """A text says why the hooks cannot be used here. With None, as outside training, they do nothing."""
    token = _reports.set(reports)
    try:
        yield
    finally:
        _reports.reset(token)


def add_loss(values: Tensor) -> None:
    """Adds the mean of `values` over the whole batch to the loss that is trained on."""
    if reports := _listening("add_loss", values):
        mean = _as_float(values).mean()
        reports.loss = mean if reports.loss is None else reports.loss + mean


def add_statistic(name: str, values: Tensor, reduce: Reduce = "mean") -> None:
    """Logs the mean of `values` over the whole batch, or with `max` their largest magnitude."""
    if not (reports := _listening("add_statistic", values)):
        return
    if not isinstance(name, str) or not name.isidentifier() or name == "aux_loss":
        raise mistake_at_call(f'add_statistic needs a name such as "gate", not {name!r:.40}.')
    if reduce not in STATISTICS or reports.reduce.setdefault(name, reduce) != reduce:
        raise mistake_at_call(f'the statistic {name} needs either reduce="mean" or reduce="max".')
    values = _as_float(values.detach())
    reports.values.setdefault(name, []).append(values.mean() if reduce == "mean" else values.abs().max())


def _listening(hook: str, values: object) -> Reports | None:
    reports = _reports.get()
    if isinstance(reports, str):
        raise mistake_at_call(f"pretrain.{hook} {reports}")
    if reports is not None and not isinstance(values, Tensor):
        raise mistake_at_call(f"pretrain.{hook} takes a tensor, not {type(values).__name__}. Remove .item().")
    return reports


def _as_float(values: Tensor) -> Tensor:
    return upcast(values) if values.is_floating_point() else values.float()
