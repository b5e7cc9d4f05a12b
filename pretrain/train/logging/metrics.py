"""Each step's line in metrics.jsonl, and its way to the terminal, wandb and TensorBoard."""

import resource
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from pretrain.arch.fp8 import fp8_share
from pretrain.arch.model import parameter_count
from pretrain.data.length import global_batch, sequence_length, tokens_through
from pretrain.engine.metrics import StepResult
from pretrain.kernels.peak import peak_flops
from pretrain.run import records
from pretrain.train.callbacks import Callbacks
from pretrain.train.logging.display import Display
from pretrain.train.logging.stragglers import Stragglers, Work
from pretrain.train.logging.tensorboard import TensorBoardLogger
from pretrain.train.logging.wandb import WandbLogger
from pretrain.train.state import Run

TIMED_WHILE_REPLAYING = 10  # a timed step runs eagerly, at as little as half the speed


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would count the memory of the process that started this one
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Metrics:
    def __init__(self, run: Run) -> None:
        self.run = run
        config = run.config
        with run.engine.kernels.in_use():
            peak = sum(
                run.world.host.gather_json(peak_flops(run.world.device, run.engine.dtype, fp8_share(config)))
            )
        self._peak_flops = peak
        self._parameters = parameter_count(config.model)
        self._display = Display(run.total_steps, config.log.every)
        self._loggers: list[WandbLogger | TensorBoardLogger] = []
        if run.is_leader and config.wandb.mode != "disabled":
            with run.directory.writing():
                self._loggers.append(WandbLogger(config, run.history.id))
        if run.is_leader and config.log.tensorboard:
            self._loggers.append(TensorBoardLogger(run.directory.path / "tensorboard"))
        self._stragglers = Stragglers()
        self._hosts = run.world.host.gather_json(socket.gethostname(), to_all=False)
        self._ended = time.perf_counter()  # the last step
        self._seconds = self._pace = 0.0  # this step's; a running mean for each token
        self._steps_seen = self._step = 0
        self._since_last_line: dict[str, float] = {}

    def wants_rms(self, step: int) -> bool:
        every = self.run.config.log.rms_every
        return every > 0 and step % every == 0

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        """A step's time runs from the line before, so it counts a save's stall but no evaluation."""
        run = self.run
        timer = self.run.engine.timer
        every = self.run.config.log.ranks_every
        every *= TIMED_WHILE_REPLAYING if run.engine.graphs.replaying else 1
        timer.enabled = run.world.size > 1 and every > 0 and step % every == 0
        timer.seconds.clear()
        if step <= self._step:  # the time of a rollback is no step's
            self._ended = time.perf_counter()
            self._since_last_line.pop("save_seconds", None)
        self._step = step
        yield
        self._seconds = time.perf_counter() - self._ended
        if timer.enabled:
            timer.enabled = False
            self._compare_ranks(step, sum(timer.seconds.values()) - timer.seconds["communication"])

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._since_last_line["save_seconds"] = round(time.perf_counter() - began, 3)

    def record_initial(self, scores: dict[str, float]) -> None:
        """Scores from before the first step go in its line, so that the file has only lines of steps."""
        self._display.show_scores(0, scores)
        self._since_last_line = {
            key if key == "eval_seconds" else f"initial/{key}": value for key, value in scores.items()
        }
        self._ended = time.perf_counter()

    def record(
        self, step: int, lr: float, result: StepResult, extras: dict[str, float], callbacks: Callbacks
    ) -> None:
        run = self.run
        config = self.run.config
        self._ended = time.perf_counter()
        if run.is_leader:
            length = sequence_length(config, step)
            tokens = global_batch(config, step) * length
            self._steps_seen += 1  # the first step is slow, so the second starts the mean anew
            self._pace += (self._seconds / tokens - self._pace) / min(max(self._steps_seen - 1, 1), 100)
            left = tokens_through(config, run.total_steps) - tokens_through(config, step)
            mfu = tokens / self._seconds * run.flops_per_token(length, step) / self._peak_flops
            line = {
                "step": step,
                "loss": result.loss if any(result.source_tokens) else None,  # no token was scored
                "grad_norm": result.grad_norm,
                "lr": lr,
                "tokens": run.progress.tokens,
                "flops": float(run.progress.flops),  # many readers of JSON take integers of 64 bits only
                "parameters": self._parameters,
                "tokens_per_s": tokens / self._seconds,
                "mfu": mfu if mfu <= 1 else None,  # the measured peak was too low
                "peak_memory_bytes": result.hosts.peak_memory,
                "seconds_left": round(left * self._pace, 1),
                "time": round(time.time(), 3),
                **({"skipped": True} if step in run.history.skipped_updates else {}),
                **({"redone": True} if result.redone else {}),
                **self._by_source(result),
                **result.statistics,
                **extras,
            }
            for key, value in self._since_last_line.items():  # two evaluations' seconds add up
                line[key] = value + extras[key] if key in extras else value
            self._since_last_line = {}
            callbacks.step(line)
            with run.directory.writing():
                records.append(run.directory.metrics_file, line)
            self._display.show(line)
            for logger in self._loggers:
                logger.send(line)

    def close(self) -> None:
        self._display.close()
        for logger in self._loggers:
            logger.close()

    def _by_source(self, result: StepResult) -> dict[str, float]:
        entries: dict[str, float] = {}
        names = self.run.config.data.source_names
        for name, loss, tokens in zip(names, result.source_loss, result.source_tokens, strict=True):
            entries[f"tokens/{name}"] = round(tokens)
            if tokens:
                entries[f"loss/{name}"] = loss / tokens
        return entries if self.run.config.data.mix else {}

    def _compare_ranks(self, step: int, seconds: float) -> None:
        engine = self.run.engine
        world = self.run.world
        table = torch.zeros(world.size, 3, dtype=torch.float64, device="cpu")
        rows = len(engine.rows(global_batch(engine.config, step)))
        table[world.rank] = table.new_tensor([engine.place.pp, rows, seconds])
        table = table.to(world.device)
        engine.everyone.all_reduce(table).wait()  # a tree, where an all-gather may be a ring of all ranks
        if self.run.is_leader:
            by_rank = zip(self._hosts, table.tolist(), strict=True)
            work = [Work(host, (stage, count), took) for host, (stage, count, took) in by_rank]
            for message in self._stragglers.newly_slow(work):
                self.run.note("slow", step, message, warn=True)
