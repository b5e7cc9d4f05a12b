"""A step's sums, in one tensor: one all-reduce and one read by the host serve them all."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrain import kernels
from pretrain.arch.feed_forward import MOST_SENT
from pretrain.arch.layer import Statistic
from pretrain.arch.model import statistics_of
from pretrain.comm.group import Group
from pretrain.config import Config
from pretrain.engine.micro_batches import MicroBatch
from pretrain.plugins.blame import PluginError

TEACHER_SENT = "teacher_sent"  # `MOST_SENT` over all of a teacher's layers, which it reports as unit 0


class HostState(NamedTuple):
    """What only a rank's host knows. A step's result has the largest of each over all ranks."""

    stop: int = 0
    save_overdue: int = 0
    save_failed: int = 0
    peak_memory: int = 0


class StepResult(NamedTuple):
    """The same on every rank."""

    loss: float  # mean cross-entropy, without auxiliary terms
    grad_norm: float
    source_loss: list[float]  # summed, for each of `config.data.source_names`
    source_tokens: list[float]
    statistics: dict[str, float]
    hosts: HostState = HostState()
    most_sent: int = 0  # the most rows that an expert-parallel rank had for another, in any layer
    redone: bool = False  # whether that overflowed the buffers
    teacher_most_sent: int = 0

    @property
    def all_most_sent(self) -> tuple[int, int]:
        return self.most_sent, self.teacher_most_sent


class StepMetrics:
    def __init__(self, config: Config, device: torch.device, counts_loss: bool) -> None:
        self._statistics = statistics_of(config)
        self._counts_loss = counts_loss
        sources = len(config.data.source_names)
        self._sizes: dict[object, int] = {"squares": 1, "loss": sources, "tokens": sources}
        if config.train.distill.teacher:
            self._sizes["divergence"] = 1
        if config.train.distill.teacher and config.parallel.ep > 1:
            self._statistics[TEACHER_SENT, -1] = Statistic(1, None, "max")
        # The sums come first, and then any maxima, which start from 0.
        self._sizes |= {
            key: statistic.size for key, statistic in self._statistics.items() if statistic.reduce == "sum"
        }
        self._sum_count = sum(self._sizes.values())
        self._sizes |= {
            key: statistic.size for key, statistic in self._statistics.items() if statistic.reduce == "max"
        }
        self._values = torch.zeros(sum(self._sizes.values()), dtype=torch.float64, device=device)
        self._parts = self._split(self._values)
        self._hosts: tuple[Group, Callable[[], HostState]] | None = None

    def share(self, everyone: Group, host_state: Callable[[], HostState]) -> None:
        """From now on all ranks `read` together. Their hosts' states travel between the devices."""
        self._hosts = everyone, host_state

    def _split(self, values: Tensor) -> dict[object, Tensor]:
        return dict(zip(self._sizes, values.split(list(self._sizes.values())), strict=True))

    def clear(self) -> None:
        self._values.zero_()

    def snapshot(self) -> "StepMetrics":
        twin = copy.copy(self)
        twin._values = self._values.clone()
        twin._parts = twin._split(twin._values)
        return twin

    def mean_loss(self) -> Tensor:
        return self._parts["loss"].sum() / self._parts["tokens"].sum().clamp(min=1)

    def add(self, unit: int, micro_batch: MicroBatch, statistics: dict[str, Tensor]) -> None:
        if "losses" not in statistics:
            for name, values in statistics.items():
                if (name, unit - 1) not in self._statistics:
                    raise PluginError(
                        f"Layer {unit - 1} measures {name}, which its `statistics` does not declare. A plain "
                        "module must call add_loss and add_statistic in every forward, whatever its input."
                    )
                total = self.total(name, unit - 1)
                reduce = self._statistics[name, unit - 1].reduce
                total.copy_(total + values.detach() if reduce == "sum" else total.maximum(values.detach()))
        elif self._counts_loss:
            targets = micro_batch.inputs.targets
            sources = micro_batch.sources
            is_source = sources == torch.arange(len(self._parts["loss"]), device=sources.device).unsqueeze(1)
            by_row = statistics["losses"].view_as(targets).double().sum(1)
            self._parts["loss"] += by_row.where(is_source, 0).sum(1)
            self._parts["tokens"] += ((targets >= 0).sum(1) * is_source).sum(1)
            if "divergences" in statistics:
                self._parts["divergence"] += statistics["divergences"].double().sum()

    def add_squares(self, squares: Tensor) -> None:
        self._parts["squares"] += squares

    def reduce(self, everyone: Group) -> None:
        everyone.all_reduce(self._values[: self._sum_count]).wait()
        if self._sum_count < len(self._values):
            everyone.all_reduce(self._values[self._sum_count :], "max").wait()

    def total(self, name: str, layer: int) -> Tensor:
        return self._parts[name, layer]

    def read(self) -> StepResult:
        values = self._values
        if self._hosts:  # a GPU is still at work, so the host's part costs no time
            everyone, host_state = self._hosts
            largest = kernels.to_device(np.array(host_state()), values.device, values.dtype)
            everyone.all_reduce(largest, "max").wait()
            values = torch.cat([values, largest])
        sums, hosts = values.cpu().tensor_split([len(self._values)])
        parts = self._split(sums)
        statistics = {
            f"{name}/{layer}/{measure}": value
            for (name, layer), statistic in self._statistics.items()
            if statistic.summarise
            for measure, value in statistic.summarise(parts[name, layer].tolist()).items()
        }
        losses = parts["loss"].tolist()
        tokens = parts["tokens"].tolist()
        loss = sum(losses) / max(sum(tokens), 1)
        if "divergence" in parts and sum(tokens):
            statistics["distill_loss"] = parts["divergence"].item() / sum(tokens)
        norm = math.sqrt(parts["squares"])
        sent = [int(parts[key]) for key in self._statistics if key[0] == MOST_SENT]
        largest_state = HostState(*map(int, hosts.tolist()))
        result = StepResult(loss, norm, losses, tokens, statistics, largest_state, max(sent, default=0))
        return result._replace(teacher_most_sent=int(parts.get((TEACHER_SENT, -1), 0)))
